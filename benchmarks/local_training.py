"""Accuracy and bytes sent for DDP, a constant H and the quadratic rule, at equal steps, on two workers."""

import argparse
import os
import re
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

EXAMPLE = Path(__file__).parent.parent / "examples" / "classify_images.py"
CASES = {
    "DDP": ["--optimizer", "adamw"],
    "H = 4": ["--optimizer", "local_adamw", "--alpha", "0"],
    "quadratic rule": ["--optimizer", "local_adamw"],
}


def run(flags: list[str]) -> tuple[float, int]:
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    with tempfile.TemporaryDirectory() as folder:
        command = [*launcher, EXAMPLE, "--output", folder, *flags]
        output = subprocess.run(command, env=environment, check=True, text=True, stdout=subprocess.PIPE).stdout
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
