"""Peak memory of a job, in a process of its own. On a CPU it needs Linux."""

import os
import re
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from typing import TypeVar
from unittest import mock

import torch

T = TypeVar("T")


def in_new_process(job: Callable[[], T]) -> T:
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(job).result()


def _resident_bytes(field: str) -> int:
    return 1024 * int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1])


def forget_peak(device: str) -> None:
    """For a job whose set-up holds more than it keeps."""
    if device == "cpu":
        Path("/proc/self/clear_refs").write_text("5")
    else:
        torch.cuda.reset_peak_memory_stats(device)


def _peak_here(job: Callable[[], object], device: str) -> int:
    if device != "cpu":
        job()
        return torch.cuda.max_memory_allocated(device)
    baseline = _resident_bytes("VmRSS")
    job()
    return _resident_bytes("VmHWM") - baseline


def peak_bytes(job: Callable[[], object], device: str) -> int:
    """On a CPU, resident memory above what importing the job's module took; on a GPU, allocated memory."""
    # Without this, glibc keeps freed tensors, and the peak says more about it than about the method.
    with mock.patch.dict(os.environ, MALLOC_MMAP_THRESHOLD_="65536"):
        return in_new_process(partial(_peak_here, job, device))
