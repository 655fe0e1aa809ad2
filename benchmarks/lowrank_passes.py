"""Where a low-rank step's time goes on a CPU: each kernel, beside what this machine can do.

A kernel's limit is the longer of its FLOPs at a large matrix product's rate, and its bytes at a large sum's.
"""

import argparse
import statistics
import time
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch

from memopt_core import REGISTRY
from memopt_core.kernels import cpu
from shapes import llama_matrices, random_parameters
from timing import interleaved, machine

# For each weight, over all of a kernel's passes in a step: the FLOPs for each unit of rank, and the bytes that are read
# and written. An int8 error takes one.
PASSES = {
    "apollo": {"project": (2, 4), "store_sums": (0, 12)},
    "ldadamw": {"project": (6, 15), "store_sums": (6, 14)},
    "dct_adamw": {"dct_l1_norms": (0, 5), "project": (2, 5), "store_sums": (4, 14)},
}
FFT_FLOPS = 25  # for each weight, of a real transform of length 1,024


def peaks() -> tuple[float, float]:
    """Return the FLOPs and the bytes in a second."""
    square, out, (first, second) = torch.randn(2048, 2048), torch.empty(2048, 2048), torch.zeros(2, 2**26)
    seconds = interleaved(
        {"mm": lambda: torch.mm(square, square, out=out), "add": lambda: first.add_(second)}, 9, "cpu"
    )
    return 2 * 2048**3 / min(seconds["mm"]), 3 * first.nbytes / min(seconds["add"])


def timed(name: str, spent: dict[str, float]) -> Callable[..., Any]:
    kernel = getattr(cpu, name)

    def run(*arguments: Any, **keywords: Any) -> Any:
        started, result = time.perf_counter(), kernel(*arguments, **keywords)
        spent[name] += time.perf_counter() - started
        return result

    return run


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rank", type=int, default=16)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--cases", nargs="+", default=list(PASSES), choices=list(PASSES))
    args = parser.parse_args()
    named, spent, (flop_rate, byte_rate) = random_parameters(llama_matrices(), "cpu"), defaultdict(float), peaks()
    weights, adamw = sum(param.numel() for _, param in named), torch.optim.AdamW(named, fused=True)
    print(f"{machine('cpu')}: {flop_rate / 1e9:.0f} GFLOP/s, {byte_rate / 1e9:.0f} GB/s")
    for name in {name for passes in PASSES.values() for name in passes}:
        setattr(cpu, name, timed(name, spent))
    for case in args.cases:
        optimizer, rounds = REGISTRY[case].optimizer(named, rank=args.rank, compress_heads=True), []
        for _ in range(2 + args.rounds):
            spent.clear()
            whole = interleaved({"fused AdamW": adamw.step, "step": optimizer.step}, 1, "cpu", warm_up=0)
            rounds.append(
                spent | {"outside": whole["step"][0] - sum(spent.values())} | {k: v[0] for k, v in whole.items()}
            )
        for name in rounds[-1]:
            line = f"{case:10} {name:18} {statistics.median(each[name] for each in rounds[2:]) * 1e3:6.0f} ms"
            if name in PASSES[case]:
                flops, size = PASSES[case][name][0] * args.rank + FFT_FLOPS * ("dct" in name), PASSES[case][name][1]
                limit = weights * max(flops / flop_rate, size / byte_rate)
                line += f", {flops} FLOPs and {size} bytes for each weight, limit {limit * 1e3:.0f} ms"
            print(line)


if __name__ == "__main__":
    main()
