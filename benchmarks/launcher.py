"""Runs a script in several processes on loopback, and counts the bytes that they send."""

import os
import subprocess
import sys
from pathlib import Path

EXAMPLES = Path(__file__).parent.parent / "examples"
sys.path.append(str(EXAMPLES))
from traffic import bytes_sent as bytes_sent  # noqa: E402


def torchrun(processes: int, *arguments: object, measures_memory: bool = False) -> str:
    """Run a script and its arguments with one thread in each process, and return what it prints."""
    launcher = ["-m", "torch.distributed.run", f"--nproc-per-node={processes}", "--master-addr=127.0.0.1"]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    if measures_memory:  # or glibc would keep freed tensors
        environment["MALLOC_MMAP_THRESHOLD_"] = "65536"
    return subprocess.check_output([sys.executable, *launcher, *map(str, arguments)], env=environment, text=True)
