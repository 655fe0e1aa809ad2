"""The steps that train every weight, beside fused AdamW's and their own peers', on all matrices of the 137M Llama.

The peers are galore-torch, apollo-torch, and Transformers' and torch's Adafactor. GaLore's SVD, once in `--galore-gap`
steps, is shown both left out and spread over them.
"""

import argparse
import statistics

import torch
from apollo_torch import APOLLOAdamW
from galore_torch import GaLoreAdamW
from transformers import Adafactor

from memopt_core import Apollo, ColumnAdafactor, DCTAdamW, LDAdamW, state_bytes
from shapes import block_matrices, llama_matrices, random_parameters
from timing import interleaved, machine, print_ratios

CASES = {
    "apollo": (Apollo, {}),
    "ldadamw": (LDAdamW, {}),
    "ldadamw, no feedback": (LDAdamW, {"error_feedback": False}),
    "dct_adamw": (DCTAdamW, {}),
    "dct_adamw, hadamard": (DCTAdamW, {"proj": "hadamard"}),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--rank", type=int, default=16)
    parser.add_argument("--rounds", type=int, default=11)
    parser.add_argument("--galore-gap", type=int, default=200)
    parser.add_argument("--cases", nargs="+", default=list(CASES), choices=list(CASES))
    parser.add_argument("--shapes", choices=["llama", "distilgpt2"], default="llama")
    args = parser.parse_args()

    named = random_parameters(llama_matrices() if args.shapes == "llama" else block_matrices(), args.device)
    weights = sum(param.numel() for _, param in named)
    print(f"{weights:,} weights, rank {args.rank}; {machine(args.device)}")
    params = [param for _, param in named]
    group = {"params": params, "rank": args.rank, "update_proj_gap": 10**9, "scale": 0.25, "proj_type": "std"}
    optimizers = {
        "fused AdamW": torch.optim.AdamW(named, weight_decay=0, fused=True),
        "galore": GaLoreAdamW([dict(group)], no_deprecation_warning=True),
        "apollo-torch": APOLLOAdamW([group | {"proj": "random", "scale_type": "channel"}]),
        "Transformers' Adafactor": Adafactor(params, 1e-3, scale_parameter=False, relative_step=False),
        "torch's Adafactor": torch.optim.Adafactor(params),
        "column_adafactor": ColumnAdafactor(named, density=1),
    } | {case: CASES[case][0](named, rank=args.rank, compress_heads=True, **CASES[case][1]) for case in args.cases}
    steps = {name: optimizer.step for name, optimizer in optimizers.items()}
    first = {name: times[0] for name, times in interleaved(steps, 1, args.device, warm_up=0).items()}
    seconds = interleaved(steps, args.rounds, args.device, warm_up=1)
    svd = first["galore"] - statistics.median(seconds["galore"])
    seconds["galore with its SVD"] = [time + svd / args.galore_gap for time in seconds["galore"]]
    print_ratios(seconds, "fused AdamW")
    for name, optimizer in optimizers.items():
        print(
            f"{name:24} first step {first[name]:6.2f} s, state {state_bytes(optimizer) / weights:.2f} bytes per weight"
        )


if __name__ == "__main__":
    main()
