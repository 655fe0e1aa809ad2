"""Accuracy and bytes sent for DDP, a constant H and the quadratic rule, at equal steps, on two workers."""

import argparse
import re
import statistics
import tempfile

from launcher import EXAMPLES, torchrun

CASES = {
    "DDP": ["--optimizer", "adamw"],
    "H = 4": ["--optimizer", "local_adamw", "--alpha", "0"],
    "quadratic rule": ["--optimizer", "local_adamw"],
}


def run(flags: list[str]) -> tuple[float, int]:
    with tempfile.TemporaryDirectory() as folder:
        output = torchrun(2, EXAMPLES / "classify_images.py", "--output", folder, *flags)
    accuracy, sent = re.findall(r"top-1 ([\d.]+)%.* sent (\d+) bytes", output)[-1]
    return float(accuracy), int(sent)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    args = parser.parse_args()
    for name, flags in CASES.items():
        accuracies, sent = zip(*(run([*flags, "--seed", str(seed)]) for seed in range(args.seeds)), strict=True)
        print(f"{name:15} top-1 {statistics.mean(accuracies):.2f}% {accuracies}, {sent[0]:,} bytes sent", flush=True)


if __name__ == "__main__":
    main()
