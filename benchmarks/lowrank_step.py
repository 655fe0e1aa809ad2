"""The low-rank steps beside fused AdamW's and GaLore's, on distilgpt2's block matrices.

GaLore comes from `pip install galore-torch`. Its SVD, once in `--galore-gap` steps, is spread over them.
"""

import argparse
import statistics
from collections.abc import Callable

import torch
from galore_torch import GaLoreAdamW

from memopt_core import DCTAdamW, LDAdamW, state_bytes
from shapes import Named, block_matrices, random_parameters
from timing import interleaved, machine, print_ratios

CASES = {
    "ldadamw": (LDAdamW, {}),
    "ldadamw, full": (LDAdamW, {"error_storage": "full"}),
    "ldadamw, no feedback": (LDAdamW, {"error_feedback": False}),
    "dct_adamw": (DCTAdamW, {}),
    "dct_adamw, matmul": (DCTAdamW, {"sim_type": "matmul"}),
    "dct_adamw, hadamard": (DCTAdamW, {"proj": "hadamard"}),
    "dct_adamw, gap 200": (DCTAdamW, {"update_proj_gap": 200}),
}


def five_thin_products(named: Named, rank: int) -> Callable[[], None]:
    """The products that LDAdamW needs, by torch's BLAS, with no error buffer and nothing else."""
    thin = {side: param.new_zeros(rank, side) for _, param in named for side in param.shape}

    @torch.no_grad()
    def run() -> None:
        for _, param in named:
            left, right = (thin[side] for side in param.shape)
            for factor, matrix in ((left, param.grad), (right, param.grad.T), (left, param.grad)):
                torch.mm(factor, matrix)
            for target in (param.grad, param):
                target.addmm_(left.T, right)

    return run


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--rank", type=int, default=16)
    parser.add_argument("--rounds", type=int, default=11)
    parser.add_argument("--galore-gap", type=int, default=200)
    parser.add_argument("--cases", nargs="+", default=list(CASES), choices=list(CASES))
    args = parser.parse_args()

    named = random_parameters(block_matrices(), args.device)
    weights = sum(param.numel() for _, param in named)
    print(f"{weights:,} weights, rank {args.rank}; {machine(args.device)}")
    galore_group = {"rank": args.rank, "update_proj_gap": 10**9, "scale": 0.25, "proj_type": "std"}
    optimizers = {
        "fused AdamW": torch.optim.AdamW(named, weight_decay=0, fused=True),
        "galore": GaLoreAdamW([{"params": [param for _, param in named], **galore_group}], no_deprecation_warning=True),
    } | {case: CASES[case][0](named, rank=args.rank, **CASES[case][1]) for case in args.cases}
    steps = {name: optimizer.step for name, optimizer in optimizers.items()}
    steps["five bare products"] = five_thin_products(named, args.rank)
    first = {name: times[0] for name, times in interleaved(steps, 1, args.device, warm_up=0).items()}
    seconds = interleaved(steps, args.rounds, args.device, warm_up=1)
    svd = first["galore"] - statistics.median(seconds["galore"])
    seconds["galore with its SVD"] = [time + svd / args.galore_gap for time in seconds["galore"]]
    print_ratios(seconds, "fused AdamW")
    for name, optimizer in optimizers.items():
        print(
            f"{name:22} first step {first[name]:6.2f} s, state {state_bytes(optimizer) / weights:.2f} bytes per weight"
        )


if __name__ == "__main__":
    main()
