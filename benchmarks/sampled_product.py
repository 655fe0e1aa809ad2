"""The sampled product beside the dense one in tiles: the measurement behind the rule that picks one."""

import argparse
import functools
import statistics

import torch

from memopt_core.gradients.block_entries import add_tiled_product
from memopt_core.kernels import kernels_for
from memopt_core.kernels.layout import BlockLayout
from timing import interleaved, machine

DENSITIES = (0.003, 0.01, 0.04, 0.1, 0.15, 0.2, 0.3, 0.5)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--dtype", default="float32", choices=["float32", "bfloat16", "float16"])
    parser.add_argument("--tokens", type=int, nargs="+", default=[128, 512, 2048])
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    kernels = kernels_for("auto", torch.device(args.device))
    random = functools.partial(torch.randn, device=args.device, dtype=getattr(torch, args.dtype))

    print(f"Sampled over tiled time, {args.dtype}; {machine(args.device)}")
    print(f"{'shape':>12} {'tokens':>6}" + "".join(f"{density:7.1%}" for density in DENSITIES))
    for rows, columns in ((1024, 1024), (2816, 1024), (1024, 2816)):
        for tokens in args.tokens:
            left, right, ratios = random(tokens, rows), random(tokens, columns), []
            for density in DENSITIES:
                layout = BlockLayout(rows * columns, 4096, density)
                selection = kernels.select_blocks(random(layout.numel), layout, False)
                inputs = (torch.zeros(layout.count, device=args.device), left, right, selection)
                ways = {
                    "sampled": functools.partial(kernels.sampled_product, *inputs),
                    "tiled": functools.partial(add_tiled_product, kernels, *inputs),
                }
                sampled, tiled = map(statistics.median, interleaved(ways, args.rounds, args.device, 1).values())
                ratios.append(sampled / tiled)
            print(
                f"{rows:>5} x {columns:<4} {tokens:>6}" + "".join(f"{ratio:7.2f}" for ratio in ratios),
                flush=True,
            )


if __name__ == "__main__":
    main()
