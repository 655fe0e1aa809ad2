"""A small real GRPO run through TRL: reward, distance from the reference and peak memory, beside AdamW and LoRA.

distilgpt2 goes on from the first words of WikiText-2's paragraphs, and a sentiment classifier rewards positive text.
Results go into --output as they come, and running the command again goes on from there.
"""

import argparse
import statistics
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import peft
import torch
import transformers
from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer

import memopt_integrations.hf  # noqa: F401
from comparison import search
from comparison.records import Records
from memory import peak_bytes

MODEL, JUDGE = "distilbert/distilgpt2", "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
STEPS, SCORED_STEPS, BETA = 24, 8, 0.04
# Each with its label, and the learning rate at which its search starts.
METHODS = {
    "adamw_torch": ("AdamW", 3e-4),
    "lora": ("LoRA, rank 16", 1e-3),
    "column_adafactor": ("ColumnAdafactor", 3e-4),
    "stream_adafactor": ("StreamAdafactor", 3e-4),
}


def _trainer(data: Path, method: str, lr: float, seed: int, reward: Any, **more: Any) -> GRPOTrainer:
    transformers.logging.set_verbosity_error()
    lines = (data / "wikitext2" / "valid.txt").read_text(encoding="utf-8-sig").splitlines()
    starts = [words[:4] for words in map(str.split, lines) if len(words) > 20]
    prompts = Dataset.from_dict({"prompt": [" ".join(words) for words in starts if all(map(str.isalpha, words))]})
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL)
    for param in model.parameters():
        param.data = param.data.clone()  # out of the mapped file, whose pages would count or not by chance
    settings = {"max_steps": STEPS, "per_device_train_batch_size": 4, "gradient_accumulation_steps": 4} | more
    args = GRPOConfig(
        tempfile.mkdtemp(), optim="adamw_torch" if method == "lora" else method, learning_rate=lr, seed=seed, beta=BETA,
        num_generations=4, max_completion_length=10, warmup_steps=2, bf16=False, gradient_checkpointing=False,
        disable_dropout=True, logging_steps=1, save_strategy="no", report_to=[], disable_tqdm=True, **settings,
    )  # fmt: skip
    lora = peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", fan_in_fan_out=True, task_type="CAUSAL_LM")
    trainer = GRPOTrainer(model, reward, args, prompts, peft_config=lora if method == "lora" else None)
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer


def scores(data: Path, method: str, lr: float, seed: int) -> dict[str, float]:
    """Each step samples new prompts before it trains on them, so the last steps' means are scores on unseen text."""
    judge = transformers.pipeline("text-classification", JUDGE, top_k=None)

    def positive(completions: list[str], **_: Any) -> list[float]:
        judged = judge(completions, batch_size=len(completions))
        return [next(each["score"] for each in labels if each["label"] == "POSITIVE") for labels in judged]

    (trainer := _trainer(data, method, lr, seed, positive)).train()
    logs = [entry for entry in trainer.state.log_history if "kl" in entry]
    rewards, divergences = ([entry[key] for entry in logs] for key in ("reward", "kl"))
    return {
        "first_reward": round(rewards[0], 4),
        "reward": round(statistics.mean(rewards[-SCORED_STEPS:]), 4),
        "kl": round(statistics.median(divergences[-SCORED_STEPS:]), 4),  # one rare token can make TRL's estimate huge
    }


def _length(completions: list[str], **_: Any) -> list[float]:
    return [float(len(text)) for text in completions]


def _two_steps(data: Path, method: str) -> None:
    _trainer(data, method, 1e-6, 0, _length, max_steps=2).train()


def _by_seed(rows: list[dict[str, Any]], key: str) -> str:
    return "; ".join(f"{row[key]:,.{2 if row[key] < 10 else 0}f}" for row in rows)


def table_row(records: Records, data: Path, method: str) -> str:
    """Search for the learning rate with the best objective, which is the reward less `BETA` times the divergence."""

    def run(lr: float, seed: int) -> dict[str, Any]:
        trial = {"method": method, "lr": lr, "seed": seed}
        if records.find(**trial) is None:
            records.add(**trial, **scores(data, method, lr, seed))
        return records.find(**trial)

    merits: dict[float, float] = {}
    while lr := search.next_rate(merits, METHODS[method][1]):
        merits[lr] = (row := run(lr, 0))["reward"] - BETA * row["kl"]
    rows = [run(lr := search.best_rate(merits), seed) for seed in range(2)]
    if records.find(peak_of=method) is None:
        records.add(
            peak_of=method,
            bytes=peak_bytes(partial(_two_steps, data, method), "cuda" if torch.cuda.is_available() else "cpu"),
        )
    peak = records.find(peak_of=method)["bytes"] / 2**20
    return f"| {METHODS[method][0]} | {lr:g} | {_by_seed(rows, 'reward')} | {_by_seed(rows, 'kl')} | {peak:,.0f} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, metavar="DATA", help="a folder with wikitext2/valid.txt")
    parser.add_argument("--output", type=Path, default=Path("runs/grpo.jsonl"))
    parser.add_argument("--methods", nargs="+", default=list(METHODS), choices=list(METHODS))
    args = parser.parse_args()
    rows = [table_row(Records(args.output), args.data, method) for method in args.methods]
    print("| Method | Learning rate | Reward | KL divergence | Peak, MiB |", "|---" * 5 + "|", *rows, sep="\n")


if __name__ == "__main__":
    main()
