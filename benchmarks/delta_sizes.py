"""The size of a short fine-tune's delta and adapter, the cost of making them, and whether they give it back."""

import argparse
import filecmp
import tempfile
import time
from functools import partial
from pathlib import Path

import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig

from memopt_core import create_optimizer
from memopt_integrations import deltas
from memory import in_new_process, resident_bytes
from timing import machine

TEXT = "A fine-tune that changes one weight in a hundred should not need a whole model's worth of bytes to share it."
RATES = {"nanoadam": 1e-3, "column_adam": 2e-5}


def fine_tune(args: argparse.Namespace, method: str, folder: Path) -> tuple[torch.Tensor, torch.Tensor]:
    """Train for ten steps, which lie within one selection. Return ids, and the tuned logits for them."""
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=getattr(torch, args.dtype))
    optimizer = create_optimizer(method, model, lr=RATES[method], weight_decay=0, compact_grads=True)
    ids = tokenizer(TEXT, return_tensors="pt").input_ids
    for _ in range(10):
        model(ids, labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    with torch.no_grad():
        return ids, model(ids).logits


def cost(function, *arguments) -> str:
    baseline, start = resident_bytes("VmRSS"), time.perf_counter()
    result = function(*arguments)
    seconds, peak = time.perf_counter() - start, resident_bytes("VmHWM") - baseline
    return f"{result}\n{function.__name__}: {seconds:.1f} s, and {peak / 2**20:.0f} MiB above the imports"


@torch.no_grad()
def check_adapter(args: argparse.Namespace, adapter: Path, ids: torch.Tensor, expected: torch.Tensor) -> None:
    base = AutoModelForCausalLM.from_pretrained(args.model, dtype=getattr(torch, args.dtype))
    before = (base(ids).logits - expected).abs().max()
    after = (PeftModel.from_pretrained(base, adapter)(ids).logits - expected).abs().max()
    print(f"Largest difference from the tuned logits: {before:.2g} without the adapter, {after:.2g} with it")


def merging(args: argparse.Namespace, scratch: Path) -> None:
    """Merge an adapter into the base, stored in shards of 60 MB."""
    AutoModelForCausalLM.from_pretrained(args.model).save_pretrained(base := scratch / "base", max_shard_size="60MB")
    nf4 = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    model = AutoModelForCausalLM.from_pretrained(base, quantization_config=nf4, device_map="cpu", dtype=torch.float32)
    create_optimizer("column_adafactor", model)
    model.save_pretrained(adapter := scratch / "adapter")
    print(in_new_process(partial(cost, deltas.merge, base, adapter, scratch / "merged")))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--dtype", default="float32", choices=["float32", "bfloat16"])
    parser.add_argument("--methods", nargs="*", default=list(RATES), choices=RATES)
    args = parser.parse_args()
    print(machine("cpu"))
    with tempfile.TemporaryDirectory() as scratch:
        merging(args, Path(scratch))
    for method in args.methods:
        with tempfile.TemporaryDirectory() as scratch:
            tuned, delta, rebuilt = (Path(scratch, name) for name in ("tuned", "delta", "rebuilt"))
            ids, logits = fine_tune(args, method, tuned)
            print(f"\n{method}\n{in_new_process(partial(cost, deltas.diff, args.model, tuned, delta))}")
            print(in_new_process(partial(cost, deltas.apply, args.model, delta, rebuilt)))
            print("Same bytes:", all(filecmp.cmp(path, rebuilt / path.name, shallow=False) for path in tuned.iterdir()))
            for merges in (True, False):
                print(deltas.export_peft(args.model, tuned, adapter := Path(scratch, f"{merges=}"), merges=merges))
                check_adapter(args, adapter, ids, logits)


if __name__ == "__main__":
    main()
