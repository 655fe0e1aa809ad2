"""Held-out loss after fine-tuning a pretrained language model, for each of some methods and learning rates.

A run is written `METHOD:LR` or `METHOD:LR:OPTIONS`, such as `column_adam:1e-4:density=0.1`. Results go to a JSON Lines
file, and those already there are not run again. The vocabulary is cut to the tokens in use, which saves most of the
head's time.
"""

import argparse
import json
import time
from pathlib import Path

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer, get_linear_schedule_with_warmup

from memopt_core import REGISTRY, create_optimizer
from memopt_core.options.text import parse_options

TEXTS = {
    "german": ("multi30k/train.de", "multi30k/valid.de"),
    "wikitext": ("wikitext2/valid.txt", "wikitext2/test.txt"),
}
BATCH, LENGTH, HELD_OUT_BATCHES = 4, 64, 16


def batches_of(args: argparse.Namespace) -> tuple[Tensor, Tensor, Tensor]:
    """Training and held-out batches, numbered within the vocabulary that they use, and that vocabulary."""
    tokenizer, parts = AutoTokenizer.from_pretrained(args.model), []
    for name, count, seed in zip(TEXTS[args.text], (args.steps, HELD_OUT_BATCHES), (args.seed, 0), strict=True):
        ids = torch.tensor(tokenizer((args.data / name).read_text(encoding="utf-8")[:600_000], verbose=False).input_ids)
        rows = ids[: len(ids) // LENGTH * LENGTH].view(-1, LENGTH)
        order = torch.randperm(len(rows), generator=torch.Generator().manual_seed(seed))
        parts.append(rows[order[: count * BATCH]].view(count, BATCH, LENGTH))
    vocabulary, numbered = torch.cat(parts).unique(return_inverse=True)
    return numbered[: args.steps], numbered[args.steps :], vocabulary


def cut_model(name: str, vocabulary: Tensor) -> nn.Module:
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, use_cache=False)
    rows = model.get_input_embeddings().weight[vocabulary].detach()
    model.get_input_embeddings().padding_idx = None
    model.resize_token_embeddings(len(rows), mean_resizing=False).weight.data.copy_(rows)
    assert model.get_output_embeddings().weight is model.get_input_embeddings().weight, "the head must be tied"
    return model


def optimizer_for(model: nn.Module, method: str, lr: float, options: str) -> torch.optim.Optimizer:
    if method == "adamw":
        return torch.optim.AdamW(model.parameters(), lr, weight_decay=0, fused=True)
    compact = {"compact_grads": True} if REGISTRY[method].capabilities.compact else {}
    return create_optimizer(method, model, lr, **compact | parse_options(REGISTRY[method].schema, options))


def held_out_loss(run: str, args: argparse.Namespace, train: Tensor, held_out: Tensor, vocabulary: Tensor) -> float:
    method, lr, options = (*run.split(":"), "")[:3]
    model = cut_model(args.model, vocabulary).to(args.device).train()
    optimizer = optimizer_for(model, method, float(lr), options)
    schedule = get_linear_schedule_with_warmup(optimizer, args.steps // 10, args.steps)
    torch.manual_seed(args.seed)

    def loss_of(ids: Tensor) -> Tensor:
        with torch.autocast(torch.device(args.device).type, torch.bfloat16, enabled=args.autocast):
            return model(input_ids=ids.to(args.device), labels=ids.to(args.device)).loss

    for ids in train:
        loss_of(ids).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    model.eval()
    with torch.no_grad():
        return sum(loss_of(ids).item() for ids in held_out) / len(held_out)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with multi30k and wikitext2")
    parser.add_argument("runs", nargs="+")
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--text", choices=TEXTS, default="german")
    parser.add_argument("--steps", type=int, default=120)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--autocast", action="store_true", help="compute in bf16")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--output", type=Path, default=Path(__file__).parent / "results" / "finetuning.jsonl")
    args = parser.parse_args()
    setting = {name: getattr(args, name) for name in ("model", "text", "steps", "seed", "autocast")}
    data = batches_of(args)
    args.output.touch()
    for run in args.runs:
        earlier = [json.loads(line) for line in args.output.read_text().splitlines()]
        result = next((each for each in earlier if each.items() >= (setting | {"run": run}).items()), None)
        started = time.perf_counter()
        if result is None:
            result = setting | {"run": run, "loss": round(held_out_loss(run, args, *data), 4)}
            with args.output.open("a") as file:
                print(json.dumps(result), file=file)
        print(f"{run:50} {result['loss']:.4f}  ({time.perf_counter() - started:.0f} s)", flush=True)


if __name__ == "__main__":
    main()
