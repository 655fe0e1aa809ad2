"""Compiling, caching and launching Numba kernels on torch's tensors and threads."""

import hashlib
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
import torch
from numpy.typing import NDArray
from torch import Tensor

Array = NDArray[Any]

# Numba has no half types. These stand-ins tell `load` and `store` which format the bits are in.
_STAND_INS = {torch.bfloat16: torch.uint16, torch.float16: torch.int16}
_MIN_WORK_PER_THREAD = 8192

_this_thread = threading.local()


def _source_digest() -> str:
    here = Path(__file__).parent
    sources = sorted([*here.glob("*.py"), *here.parent.glob("*.py")])
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()[:12]


_DIGEST = _source_digest()

inline = numba.njit(error_model="numpy", forceinline=True)
fused = numba.njit(error_model="numpy", forceinline=True, fastmath={"contract"})  # may use multiply-add
serial = numba.njit(error_model="numpy")


def parallel(function: Callable[..., None]) -> Any:
    """Compile a kernel whose first argument is the number of parts that its `prange` runs over."""
    # Numba's cache watches only the function's own file; the digest covers the helpers it inlines.
    function.__qualname__ += f"_{_DIGEST}"
    options = {"parallel": True, "nogil": True, "error_model": "numpy"}
    try:
        return numba.njit(cache=True, **options)(function)
    except RuntimeError:  # no folder is writable, so each process compiles for itself
        return numba.njit(**options)(function)


@inline
def part_range(part: int, parts: int, count: int) -> tuple[int, int]:
    index = numba.int64(part)  # prange counts in uint64, which would turn the arithmetic into floats
    return count * index // parts, count * (index + 1) // parts


def as_array(tensor: Tensor) -> Array:
    stand_in = _STAND_INS.get(tensor.dtype)
    return (tensor if stand_in is None else tensor.view(stand_in)).numpy()


def _follow_torch_threads() -> int:
    threads = torch.get_num_threads()
    if getattr(_this_thread, "threads", None) != threads:  # telling Numba costs as much as a small kernel
        numba.set_num_threads(min(threads, numba.config.NUMBA_NUM_THREADS))
        torch.set_num_threads(threads)  # starting Numba's pool resets the OpenMP setting that they share
        _this_thread.threads = threads
    return threads


def launch(kernel: Any, work: int, *arguments: Any, writes: tuple[Tensor, ...] = ()) -> None:
    """Run a kernel on as many of torch's threads as `work` entries can keep busy."""
    parts = max(1, min(_follow_torch_threads(), work // _MIN_WORK_PER_THREAD))
    kernel(parts, *[as_array(value) if type(value) is Tensor else value for value in arguments])
    torch.autograd.graph.increment_version(writes)
