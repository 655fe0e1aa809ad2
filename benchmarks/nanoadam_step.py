"""NanoAdam's step beside fused AdamW's, on distilgpt2's shapes."""

import argparse

import torch

from memopt_core import NanoAdam, state_bytes
from shapes import distilgpt2, random_parameters
from timing import interleaved, machine, print_ratios

CASES = {
    "ordinary step": {"mask_interval": 10**6},
    "step that selects anew": {"mask_interval": 1},
    "step with weight decay": {"mask_interval": 10**6, "weight_decay": 0.01},
    "ordinary step, bf16 state": {"mask_interval": 10**6, "state_dtype": "bfloat16"},
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--dtype", default="float32", choices=["float32", "bfloat16", "float16"])
    parser.add_argument("--backend", default="auto")
    parser.add_argument("--rounds", type=int, default=21)
    parser.add_argument("--scale", type=int, default=1, help="make every tensor this many times longer")
    args = parser.parse_args()

    shapes = {name: (shape[0] * args.scale, *shape[1:]) for name, shape in distilgpt2().items()}
    named = random_parameters(shapes, args.device, getattr(torch, args.dtype))
    print(f"{sum(param.numel() for _, param in named):,} {args.dtype} weights; {machine(args.device)}")
    ours = {case: NanoAdam(named, backend=args.backend, **options) for case, options in CASES.items()}
    adamw = torch.optim.AdamW(named, weight_decay=0, fused=True)
    steps = {"fused AdamW": adamw.step} | {case: optimizer.step for case, optimizer in ours.items()}
    print_ratios(interleaved(steps, args.rounds, args.device), "fused AdamW")

    for case in ("ordinary step", "ordinary step, bf16 state"):
        optimizer = ours[case]
        sparse_weights = sum(member.param.numel() for member in optimizer.members() if member.compressed)
        sparse_bytes = state_bytes(optimizer) - optimizer.declared_state_bytes()[False]
        print(f"{optimizer.defaults['state_dtype']} state: {sparse_bytes / sparse_weights:.4f} bytes per sparse weight")


if __name__ == "__main__":
    main()
