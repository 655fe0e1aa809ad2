"""DCT-AdamW's step by the FFT over its step by a matrix: the measurement behind `sim_type="auto"`."""

import argparse
import statistics

from memopt_core import DCTAdamW
from shapes import random_parameters
from timing import interleaved, machine


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()
    print(machine(args.device))
    for side in (32, 64, 128, 256, 512, 1024):
        named = random_parameters({"wide": (side, 4 * side), "tall": (4 * side, side)}, args.device)
        steps = {way: DCTAdamW(named, sim_type=way).step for way in ("makhoul", "matmul")}
        by_fft, by_matrix = map(statistics.median, interleaved(steps, 9, args.device).values())
        print(f"side {side:4}: {by_fft / by_matrix:.2f}")


if __name__ == "__main__":
    main()
