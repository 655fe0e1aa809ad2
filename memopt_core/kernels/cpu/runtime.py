"""Compiling, caching and launching Numba kernels on torch's tensors and threads."""

import hashlib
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


def _source_digest() -> str:
    here = Path(__file__).parent
    sources = sorted([*here.glob("*.py"), *here.parent.glob("*.py")])
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()[:12]


_DIGEST = _source_digest()

inline = numba.njit(error_model="numpy", forceinline=True)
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


def launch(kernel: Any, work: int, *arguments: Any, writes: tuple[Tensor, ...] = ()) -> None:
    """Run a kernel on as many of torch's threads as `work` entries can keep busy."""
    torch_threads = torch.get_num_threads()
    threads = min(torch_threads, numba.config.NUMBA_NUM_THREADS)
    numba.set_num_threads(threads)
    if torch.get_num_threads() != torch_threads:  # starting Numba's pool resets OpenMP's shared setting
        torch.set_num_threads(torch_threads)
    parts = max(1, min(threads, work // _MIN_WORK_PER_THREAD))
    kernel(parts, *(as_array(value) if isinstance(value, Tensor) else value for value in arguments))
    torch.autograd.graph.increment_version(writes)
