"""Held-out loss of chosen runs on the comparison's language tasks, for any model, options and number of steps.

A run is written `METHOD:LR` or `METHOD:LR:OPTIONS`, such as `column_adam:1e-4:density=0.1`, and has that one learning
rate for the whole model. `lora` and `lora_equal` train adapters on the layers' matrices, and no embeddings.
`lora:1e-3:8` has rank 8, not 16. Runs that are already in --output are not made again.
"""

import argparse
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from torch import nn

from comparison.language import LANGUAGE_MODEL, FineTuning
from comparison.methods import METHODS, Optimizer
from comparison.records import Records
from comparison.splits import Splits
from comparison.tasks import TASKS
from comparison.training import Setting, train
from memopt_core import REGISTRY, create_optimizer
from memopt_core.binding import parse_options, roles_in


class InPieces(FineTuning):
    """Cuts each step's tokens into `accumulation` micro-batches of one row."""

    def splits(self, folder: Path, size: float, seed: int) -> Splits:
        splits = super().splits(folder, size, seed)
        rows = (row for batch in splits.train for row in batch["input_ids"].view(self.accumulation, 1, -1))
        return splits._replace(train=[{"input_ids": row, "labels": row} for row in rows])


def optimizers(run: str, seed: int, model: nn.Module) -> list[Optimizer]:
    method, lr, options = (*run.split(":"), "")[:3]
    if method.startswith("lora"):
        roles, named = roles_in(model), model.named_parameters()
        matrices = [(name, param) for name, param in named if roles[name] == "other" and param.dim() == 2]
        rank = {"rank": int(options)} if options else {}
        return [METHODS[method].build(model, matrices, float(lr), **rank)]
    if method not in REGISTRY:
        return [METHODS[method].by_name(model, float(lr))]
    entry = REGISTRY[method]
    compact = {"compact_grads": True} if entry.capabilities.compact else {}
    return [create_optimizer(method, model, float(lr), seed=seed, **compact | parse_options(entry.schema, options))]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with multi30k, wikitext2 and banking77")
    parser.add_argument("runs", nargs="+")
    parser.add_argument("--task", choices=["german", "english", "banking77", "scratch"], default="german")
    parser.add_argument("--model", default=LANGUAGE_MODEL, help="to fine-tune")
    parser.add_argument("--steps", type=int, default=48, help="of fine-tuning")
    parser.add_argument("--accumulation", type=int, default=1, help="passes that share a step's 256 tokens")
    parser.add_argument("--compute-in-fp32", action="store_true", help="even with bf16 weights")
    parser.add_argument("--autocast", action="store_true", help="compute in bf16")
    parser.add_argument("--dtype", default="float32", choices=["float32", "bfloat16"], help="of the weights")
    parser.add_argument("--whole-vocabulary", action="store_true", help="do not cut it to the tokens in use")
    parser.add_argument("--load-in-4bit", action="store_true", help="NF4, which makes `lora` QLoRA")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--output", type=Path, default=Path("runs/finetuning.jsonl"))
    args = parser.parse_args()
    task, keys, records = TASKS[args.task], {"task": args.task, "seed": args.seed}, Records(args.output)
    if isinstance(task, FineTuning):
        task = replace(task, name=args.model, steps=args.steps, load_in_4bit=args.load_in_4bit)
        keys |= {"model": args.model + " in NF4" * args.load_in_4bit, "steps": args.steps}
        if args.accumulation > 1:
            task = InPieces(**vars(task) | {"accumulation": args.accumulation})
            keys |= {"accumulation": args.accumulation}
    if args.compute_in_fp32:
        keys |= {"compute_in_fp32": True}
    if task.pretrained:
        task = replace(task, whole_vocabulary=args.whole_vocabulary)
        keys |= {"autocast": args.autocast, "dtype": args.dtype, "whole_vocabulary": args.whole_vocabulary}
    setting = Setting(args.data, args.device, 1.0, args.autocast, getattr(torch, args.dtype), args.compute_in_fp32)
    for run in args.runs:
        if records.find(run=run, **keys) is None:
            scores = train(task, partial(optimizers, run, args.seed), args.seed, setting)
            records.add(**keys, run=run, **scores._asdict())
        print(f"{run:50} {records.find(run=run, **keys)['test']}", flush=True)


if __name__ == "__main__":
    main()
