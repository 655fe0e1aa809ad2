"""Peak memory and time of whole training steps on a Llama-shaped model: NanoAdam, AdamW and LoRA.

Memory is the peak above the imports, with each method in a new process. The floor is the same model
with its matrices frozen.
"""

import argparse
import os
import re
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from transformers import LlamaConfig, LlamaForCausalLM

from memopt_core import create_optimizer
from timing import interleaved, machine, print_ratios

CONFIG = {
    "hidden_size": 1024,
    "intermediate_size": 2816,
    "num_hidden_layers": 10,
    "num_attention_heads": 16,
    "vocab_size": 8192,
    "tie_word_embeddings": True,
    "use_cache": False,
}
METHODS = ["adamw", "lora", "floor", "nanoadam-dense", "nanoadam", "nanoadam-4", "nanoadam-10"]
SEQUENCE = 128


def new_model(device: str, dtype: str) -> torch.nn.Module:
    with torch.device(device):
        return LlamaForCausalLM._from_config(LlamaConfig(**CONFIG), dtype=getattr(torch, dtype))


def training_step(method: str, args: argparse.Namespace) -> Callable[[], None]:
    model = new_model(args.device, args.dtype)
    if method.startswith("nanoadam"):
        variant = method.partition("-")[2]
        density = int(variant) / 100 if variant.isdigit() else 0.01
        optimizer = create_optimizer("nanoadam", model, lr=1e-4, k_init=density, compact_grads=variant != "dense")
    else:
        if method == "lora":
            model = get_peft_model(model, LoraConfig(r=16, target_modules="all-linear"))
        if method == "floor":
            for param in model.parameters():
                param.requires_grad_(param.dim() < 2)
        trainable = [param for param in model.parameters() if param.requires_grad]
        optimizer = torch.optim.AdamW(trainable, lr=1e-4, weight_decay=0, fused=True)
    shape = max(1, args.tokens // SEQUENCE), min(args.tokens, SEQUENCE)
    ids = torch.randint(CONFIG["vocab_size"], shape, device=args.device)

    def step() -> None:
        model(input_ids=ids, labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def resident_bytes(field: str) -> int:
    return 1024 * int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1])


def peak_in_this_process(args: argparse.Namespace) -> int:
    baseline = resident_bytes("VmRSS")
    step = training_step(args.methods[0], args)
    for _ in range(args.rounds):
        step()
    return resident_bytes("VmHWM") - baseline if args.device == "cpu" else torch.cuda.max_memory_allocated()


def print_peaks(args: argparse.Namespace, weights: int) -> None:
    # Without this, glibc keeps freed tensors, and the peak says more about it than about the method.
    environment = os.environ | {"MALLOC_MMAP_THRESHOLD_": "65536"}
    settings = [f"--{name}={getattr(args, name)}" for name in ("device", "dtype", "tokens")]
    for method in args.methods:
        command = [sys.executable, __file__, "peak", *settings, "--rounds=2", "--methods", method]
        peak = int(subprocess.run(command, env=environment, check=True, stdout=subprocess.PIPE).stdout)
        print(f"{method:15} {peak / 2**20:7.0f} MiB  {peak / weights:5.2f} bytes per weight", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measure", choices=["memory", "time", "peak"], help="peak: one method's, in bytes")
    parser.add_argument("--methods", nargs="+", default=METHODS, choices=METHODS)
    parser.add_argument("--tokens", type=int, default=SEQUENCE)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--dtype", default="float32", choices=["float32", "bfloat16"])
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    if args.measure == "peak":
        print(peak_in_this_process(args))
        return
    weights = sum(param.numel() for param in new_model("meta", args.dtype).parameters())
    print(f"{weights:,} {args.dtype} weights, {args.tokens} tokens; {machine(args.device)}")
    if args.measure == "memory":
        print_peaks(args, weights)
    else:
        steps = {method: training_step(method, args) for method in args.methods}
        print_ratios(interleaved(steps, args.rounds, args.device, warm_up=1), args.methods[0])


if __name__ == "__main__":
    main()
