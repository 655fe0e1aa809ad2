"""Compiling, caching and launching Numba kernels on torch's tensors and threads."""

import contextlib
import functools
import hashlib
import os
import threading
from collections.abc import Callable
from pathlib import Path
from types import FunctionType
from typing import Any

import numba
import torch
from numba.core import event
from numpy.typing import NDArray
from torch import Tensor

from memopt_core._logs import announce_compiling

Array = NDArray[Any]

# Numba has no half types. These integer types tell `load` and `store` which format the bits are in.
_INTEGER_VIEWS = {torch.bfloat16: torch.uint16, torch.float16: torch.int16}
MIN_WORK_PER_THREAD = 8192

_this_thread = threading.local()
_pool_is_inherited = False


def _after_fork() -> None:
    """Note whether a thread pool was inherited: GNU OpenMP kills a forked child that uses its parent's."""
    global _pool_is_inherited
    with contextlib.suppress(ValueError):  # no pool has started
        _pool_is_inherited = bool(numba.threading_layer())


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def _source_digest() -> str:
    here = Path(__file__).parent
    sources = sorted([*here.glob("*.py"), *here.parent.glob("*.py")])
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()[:12]


_DIGEST = _source_digest()

# Only kernels call these functions, so they need none of the wrappers that Numba would compile for Python and C.
helper = functools.partial(numba.njit, error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True)
inline = helper(forceinline=True)
fused = helper(forceinline=True, fastmath={"contract"})  # may use multiply-add
serial = helper()
spliced = helper(inline="always")  # copied into its caller, which saves compiling all that it calls once more
# For a function that allocates nothing. Counting references to its arrays costs an atomic operation for each.
uncounted = helper(_nrt=False)


class Kernel:
    """A function that is compiled on first use. Its first argument is the number of parts in its `prange`."""

    def __init__(self, function: Callable[..., None]) -> None:
        self._function = function

    def _compiled(self, threaded: bool) -> Any:
        source = self._function
        copy = FunctionType(source.__code__, source.__globals__, source.__name__)
        # Numba's cache goes by name, and watches only the function's own file; the digest covers its helpers.
        copy.__qualname__ = f"{source.__qualname__}_{'threaded' if threaded else 'plain'}_{_DIGEST}"
        options = {"parallel": threaded, "nogil": True, "no_cfunc_wrapper": True, "error_model": "numpy"}
        try:
            return numba.njit(cache=True, **options)(copy)
        except RuntimeError:  # no folder is writable, so each process compiles for itself
            return numba.njit(**options)(copy)

    @functools.cached_property
    def threaded(self) -> Any:
        return self._compiled(threaded=True)

    @functools.cached_property
    def plain(self) -> Any:
        """The build without Numba's thread pool, which gives the same results and compiles faster."""
        return self._compiled(threaded=False)


parallel = Kernel


class _CompileNotice(event.Listener):  # type: ignore[misc]
    def on_start(self, compiling: Any) -> None:
        if compiling.data["dispatcher"].py_func.__module__.startswith(__package__):
            announce_compiling("CPU")

    def on_end(self, compiling: Any) -> None:
        pass


event.register("numba:compile", _CompileNotice())


@inline
def part_range(part: int, parts: int, count: int) -> tuple[int, int]:
    index = numba.int64(part)  # prange counts in uint64, which would turn the arithmetic into floats
    return count * index // parts, count * (index + 1) // parts


def as_array(tensor: Tensor) -> Array:
    integer = _INTEGER_VIEWS.get(tensor.dtype)
    return (tensor if integer is None else tensor.view(integer)).numpy()


@functools.cache
def empty_array(dtype: torch.dtype) -> Array:
    return as_array(torch.empty(0, dtype=dtype, device="cpu"))


def _follow_torch_threads() -> int:
    threads = torch.get_num_threads()
    if threads == 1 or _pool_is_inherited:
        return 1
    if getattr(_this_thread, "threads", None) != threads:  # telling Numba costs as much as a small kernel
        numba.set_num_threads(min(threads, numba.config.NUMBA_NUM_THREADS))
        torch.set_num_threads(threads)  # starting Numba's pool resets the OpenMP setting that they share
        _this_thread.threads = threads
    return threads


def launch(kernel: Kernel, work: int, *arguments: Any, writes: tuple[Tensor, ...] = ()) -> None:
    """Run a kernel on as many of torch's threads as `work` entries can keep busy."""
    threads = _follow_torch_threads()
    parts = max(1, min(threads, work // MIN_WORK_PER_THREAD))
    compiled = kernel.threaded if threads > 1 else kernel.plain
    compiled(parts, *[as_array(value) if type(value) is Tensor else value for value in arguments])
    torch.autograd.graph.increment_version(writes)
