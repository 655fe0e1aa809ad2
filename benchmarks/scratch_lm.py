"""A small Llama trained from scratch on WikiText-2, each method with the same learning-rate search.

It trains on `valid.txt`. The rate is chosen on the first half of the sampled `test.txt` sequences, and the loss
is reported on the second half. GaLore comes from `pip install galore-torch`.
"""

import argparse
from collections import Counter
from pathlib import Path

import torch
from galore_torch import GaLoreAdamW
from torch import Tensor
from transformers import LlamaConfig, LlamaForCausalLM, get_cosine_schedule_with_warmup

from memopt_core import create_optimizer, state_bytes
from timing import machine

WORDS, LENGTH, BATCH = 1000, 32, 16
CONFIG = {"hidden_size": 96, "intermediate_size": 256, "num_hidden_layers": 2, "num_attention_heads": 4}


def read_sequences(folder: Path) -> tuple[Tensor, Tensor]:
    texts = [(folder / name).read_text(encoding="utf-8").split() for name in ("valid.txt", "test.txt")]
    index = {word: place for place, (word, _) in enumerate(Counter(texts[0]).most_common(WORDS - 1), 1)}
    ids = [torch.tensor([index.get(word, 0) for word in text]) for text in texts]
    train, test = (each[: len(each) // LENGTH * LENGTH].view(-1, LENGTH) for each in ids)
    return train, test[::10]


def new_optimizer(method: str, model: torch.nn.Module, lr: float, rank: int) -> torch.optim.Optimizer:
    if method == "adamw":
        return torch.optim.AdamW(model.parameters(), lr, weight_decay=0, fused=True)
    if method != "galore":
        return create_optimizer(method, model, lr, rank=rank)
    matrices = [param for name, param in model.named_parameters() if "_proj" in name]
    others = [param for name, param in model.named_parameters() if "_proj" not in name]
    low_rank = {"params": matrices, "rank": rank, "update_proj_gap": 50, "scale": 0.25, "proj_type": "std"}
    return GaLoreAdamW([low_rank, {"params": others}], lr, no_deprecation_warning=True)


def run(method: str, lr: float, args: argparse.Namespace, train: Tensor, test: Tensor) -> tuple[float, float, int]:
    torch.manual_seed(0)
    model = LlamaForCausalLM(LlamaConfig(vocab_size=WORDS, tie_word_embeddings=True, **CONFIG))
    batches = torch.randint(len(train), (args.steps, BATCH))
    optimizer = new_optimizer(method, model, lr, args.rank)
    schedule = get_cosine_schedule_with_warmup(optimizer, args.steps // 10, args.steps)
    for batch in batches:
        model(input_ids=train[batch], labels=train[batch]).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    with torch.no_grad():
        choosing, held_out = (model(input_ids=half, labels=half).loss.item() for half in test.chunk(2))
    return choosing, held_out, state_bytes(optimizer)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("wikitext", type=Path, help="the folder with valid.txt and test.txt")
    parser.add_argument("--methods", nargs="+", default=["adamw", "galore", "ldadamw", "dct_adamw"])
    parser.add_argument("--rates", nargs="+", type=float, default=[1e-3, 3e-3, 1e-2, 3e-2])
    parser.add_argument("--rank", type=int, default=8)
    parser.add_argument("--steps", type=int, default=400)
    args = parser.parse_args()
    train, test = read_sequences(args.wikitext)
    print(machine("cpu"))
    for method in args.methods:
        results = {lr: run(method, lr, args, train, test) for lr in args.rates}
        best = min(results, key=lambda lr: results[lr][0])
        searched = ", ".join(f"{lr:g}: {result[0]:.3f}" for lr, result in results.items())
        _, loss, size = results[best]
        print(
            f"{method:10} held-out loss {loss:.3f} at lr {best:g}, state {size / 1024:.0f} KiB ({searched})", flush=True
        )


if __name__ == "__main__":
    main()
