"""Peak memory, time, a profile or matrix-product FLOPs of whole training steps on a Llama of 137M weights.

A method is `frozen` (only its norms train), `adamw`, `lora` (rank 16), `apollo_torch`, or one of memopt's with any
options, such as `apollo:grad_storage=int8`. Compact gradients are on where a method has them.
"""

import argparse
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.utils.flop_counter import FlopCounterMode
from transformers import LlamaConfig, LlamaForCausalLM

from memopt_core import REGISTRY, create_optimizer
from memopt_core.options.text import parse_options
from memory import fixed_and_peak_bytes
from packing import in_nf4
from shapes import LLAMA
from timing import interleaved, machine, print_ratios

METHODS = ["frozen", "adamw", "lora", "stream_adafactor", "column_adafactor", "column_adam", "nanoadam"]
SEQUENCE = 128
TINY = LLAMA | {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 1, "vocab_size": 256}


def new_model(device: str, dtype: str, sizes: dict[str, Any] = LLAMA) -> torch.nn.Module:
    with torch.device(device):
        return LlamaForCausalLM._from_config(LlamaConfig(**sizes), dtype=getattr(torch, dtype))


def optimizer_for(method: str, model: torch.nn.Module) -> torch.optim.Optimizer:
    name, _, options = method.partition(":")
    if name in REGISTRY:
        compact = {"compact_grads": True} if REGISTRY[name].capabilities.compact else {}
        return create_optimizer(name, model, 1e-4, **compact | parse_options(REGISTRY[name].schema, options))
    if name == "apollo_torch":
        from apollo_torch import APOLLOAdamW

        matrices, vectors = ([param for param in model.parameters() if param.dim() == dim] for dim in (2, 1))
        group = {"rank": 16, "update_proj_gap": 200, "scale": 1, "proj_type": "std", "proj": "random"}
        return APOLLOAdamW([{"params": matrices, "scale_type": "channel", **group}, {"params": vectors}], 1e-4)
    if name == "lora":
        from peft import LoraConfig, inject_adapter_in_model

        layers = [name for name, _ in model.named_modules() if name.endswith("_proj")]
        inject_adapter_in_model(LoraConfig(r=16, target_modules=layers), model)
    elif name == "frozen":
        for param in model.parameters():
            param.requires_grad_(param.dim() < 2)
    elif name != "adamw":
        raise SystemExit(f"error: there is no method {name!r}")
    trainable = [param for param in model.parameters() if param.requires_grad]
    return torch.optim.AdamW(trainable, lr=1e-4, weight_decay=0, fused=True)


def training_step(method: str, args: argparse.Namespace, sizes: dict[str, Any] = LLAMA) -> Callable[[], None]:
    make = partial(new_model, "meta" if args.load_in_4bit else args.device, args.dtype, sizes)
    model = in_nf4(make, args.device) if args.load_in_4bit else make()
    if args.checkpointing:
        enable = getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable
        enable({"use_reentrant": False})
    optimizer = optimizer_for(method, model)
    if "accumulation_steps" in optimizer.defaults:
        optimizer.set_options(accumulation_steps=args.accumulation)
    tokens = args.tokens if sizes is LLAMA else 16
    ids = torch.randint(sizes["vocab_size"], (max(1, tokens // SEQUENCE), min(tokens, SEQUENCE)), device=args.device)

    def step() -> None:
        for _ in range(args.accumulation):
            model(input_ids=ids, labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def two_steps(method: str, args: argparse.Namespace, sizes: dict[str, Any] = LLAMA) -> None:
    step = training_step(method, args, sizes)
    for _ in range(2):
        step()


def print_peaks(args: argparse.Namespace, weights: int) -> None:
    """The fixed cost is what stays loaded after training a tiny model: libraries, such as Numba or peft."""
    for method in args.methods:
        loading = partial(two_steps, method, args, TINY)
        loading()  # so that no compiling is measured
        fixed, peak = fixed_and_peak_bytes(loading, partial(two_steps, method, args), args.device)
        print(
            f"{method:60} peak {peak / 2**20:5.0f} MiB, of which fixed {fixed / 2**20:3.0f}; bytes per weight "
            f"{peak / weights:5.2f}, or {(peak - fixed) / weights:5.2f} without the fixed cost",
            flush=True,
        )


def print_flops(args: argparse.Namespace) -> None:
    """Only torch's products are seen, so this leaves out those in NanoAdam's and the low-rank kernels."""
    in_place = {torch.ops.aten.addmm_: lambda _, left, right, **__: 2 * left[0] * left[1] * right[1]}
    totals = []
    for method in args.methods:
        step = training_step(method, args)
        with FlopCounterMode(display=False, custom_mapping=in_place) as counter:
            step()
        totals.append(counter.get_total_flops())
        print(f"{method:15} {totals[-1] / 1e9:8.1f} GFLOP  {totals[-1] / totals[0]:.3f} x {args.methods[0]}")


def print_profiles(args: argparse.Namespace) -> None:
    """On a CPU. The unit is the same steps' `mm`, which a frozen model and the column methods have in common."""
    for method in args.methods:
        step, times = training_step(method, args), Counter[str]()
        step()
        for _ in range(args.rounds):
            with torch.profiler.profile() as profile, torch.profiler.record_function("Python"):
                step()
            times.update({event.key: event.self_cpu_time_total for event in profile.key_averages()})
        print(f"{method}: {times.total() / times['aten::mm']:.3f} in all")
        for name, microseconds in times.most_common(20):
            print(f"  {microseconds / times['aten::mm']:.3f}  {name}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("measure", choices=["memory", "time", "profile", "flops"])
    parser.add_argument("--methods", nargs="+", default=METHODS)
    parser.add_argument("--tokens", type=int, default=SEQUENCE)
    parser.add_argument("--accumulation", type=int, default=1, help="passes of --tokens in a step")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--dtype", default="float32", choices=["float32", "bfloat16"])
    parser.add_argument("--checkpointing", action="store_true", help="recompute each layer's activations")
    parser.add_argument("--load-in-4bit", action="store_true", help="NF4 weights, which make `lora` QLoRA")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    weights = sum(param.numel() for param in new_model("meta", args.dtype).parameters())
    print(f"{weights:,} {args.dtype} weights, {args.tokens} tokens; {machine(args.device)}")
    if args.measure == "memory":
        print_peaks(args, weights)
    elif args.measure == "profile":
        print_profiles(args)
    elif args.measure == "flops":
        print_flops(args)
    else:
        steps = {method: training_step(method, args) for method in args.methods}
        print_ratios(interleaved(steps, args.rounds, args.device, warm_up=1), args.methods[0])


if __name__ == "__main__":
    main()
