"""Peak memory of a job, in a process of its own. On a CPU it needs Linux."""

import gc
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


def resident_bytes(field: str) -> int:
    return 1024 * int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1])


def forget_peak(device: str) -> None:
    """Reset the peak, for a job whose set-up holds more than it keeps."""
    if device == "cpu":
        Path("/proc/self/clear_refs").write_text("5")
    else:
        torch.cuda.reset_peak_memory_stats(device)


def _measured_here(loading: Callable[[], object], job: Callable[[], object], device: str) -> tuple[int, int]:
    if device != "cpu":
        job()
        return 0, torch.cuda.max_memory_allocated(device)
    baseline = resident_bytes("VmRSS")
    loading()
    gc.collect()
    fixed = resident_bytes("VmRSS") - baseline
    job()
    return fixed, resident_bytes("VmHWM") - baseline


def fixed_and_peak_bytes(loading: Callable[[], object], job: Callable[[], object], device: str) -> tuple[int, int]:
    """Return the bytes that `loading` leaves in memory, and the peak of it and `job`.

    On a CPU they are resident memory above what importing the job's module took; on a GPU, allocated memory.
    """
    # Without this, glibc keeps freed tensors, and the peak says more about it than about the method.
    with mock.patch.dict(os.environ, MALLOC_MMAP_THRESHOLD_="65536"):
        return in_new_process(partial(_measured_here, loading, job, device))


def peak_bytes(job: Callable[[], object], device: str) -> int:
    return fixed_and_peak_bytes(tuple, job, device)[1]
