"""Peak memory and time of whole training steps on a Llama-shaped model: NanoAdam, AdamW and LoRA.

Memory is the peak above the imports, with each method in a new process. The floor is the same model
with its matrices frozen.
"""

import argparse
from collections.abc import Callable
from functools import partial

import torch
from peft import LoraConfig, get_peft_model
from transformers import LlamaConfig, LlamaForCausalLM

from memopt_core import create_optimizer
from memory import peak_bytes
from shapes import LLAMA
from timing import interleaved, machine, print_ratios

METHODS = ["adamw", "lora", "floor", "nanoadam-dense", "nanoadam", "nanoadam-4", "nanoadam-10"]
SEQUENCE = 128


def new_model(device: str, dtype: str) -> torch.nn.Module:
    with torch.device(device):
        return LlamaForCausalLM._from_config(LlamaConfig(**LLAMA), dtype=getattr(torch, dtype))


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
    ids = torch.randint(LLAMA["vocab_size"], shape, device=args.device)

    def step() -> None:
        model(input_ids=ids, labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def two_steps(method: str, args: argparse.Namespace) -> None:
    step = training_step(method, args)
    for _ in range(2):
        step()


def print_peaks(args: argparse.Namespace, weights: int) -> None:
    for method in args.methods:
        peak = peak_bytes(partial(two_steps, method, args), args.device)
        print(f"{method:15} {peak / 2**20:7.0f} MiB  {peak / weights:5.2f} bytes per weight", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measure", choices=["memory", "time"])
    parser.add_argument("--methods", nargs="+", default=METHODS, choices=METHODS)
    parser.add_argument("--tokens", type=int, default=SEQUENCE)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--dtype", default="float32", choices=["float32", "bfloat16"])
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    weights = sum(param.numel() for param in new_model("meta", args.dtype).parameters())
    print(f"{weights:,} {args.dtype} weights, {args.tokens} tokens; {machine(args.device)}")
    if args.measure == "memory":
        print_peaks(args, weights)
    else:
        steps = {method: training_step(method, args) for method in args.methods}
        print_ratios(interleaved(steps, args.rounds, args.device, warm_up=1), args.methods[0])


if __name__ == "__main__":
    main()
