"""Compiling, caching and launching Numba kernels on torch's tensors and threads.

A kernel is a serial function that does one of several parts of its work. One small parallel loop serves all kernels,
by calling them through their addresses, since Numba takes seconds to compile each loop of that kind.
"""

import contextlib
import functools
import hashlib
import os
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
import numpy as np
import torch
from filelock import FileLock
from llvmlite import ir
from numba import types
from numba.core import cgutils, event
from numba.extending import intrinsic
from numpy.typing import NDArray
from torch import Tensor

from memopt_core._logs import announce_compiling

Array = NDArray[Any]

# Numba has no half types. These integer types tell `load` and `store` which format the bits are in.
_INTEGER_VIEWS = {torch.bfloat16: torch.uint16, torch.float16: torch.int16}
MIN_WORK_PER_THREAD = 8192
_LONGEST_WAIT = 120  # seconds, for another process to compile a kernel
_INTEGER = ir.IntType(64)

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
# A function inherits `forceinline` and `fastmath` from its first caller, unless it states them.
helper = functools.partial(
    numba.njit, error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True, forceinline=False, fastmath=False
)
inline = helper(forceinline=True)
fused = helper(forceinline=True, fastmath={"contract"})  # may use multiply-add
serial = helper()
spliced = helper(inline="always")  # copied into its caller, which saves compiling all that it calls once more
# For a function that allocates nothing. Counting references to its arrays costs an atomic operation for each.
uncounted = helper(_nrt=False)


@intrinsic
def _call(typing_context: Any, address: Any, arguments: Any) -> Any:
    """Call the C function at this address, which takes integers and returns one."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        pointer = ir.FunctionType(_INTEGER, [_INTEGER] * len(arguments)).as_pointer()
        return builder.call(builder.inttoptr(values[0], pointer), cgutils.unpack_tuple(builder, values[1]))

    return types.int64(types.int64, types.UniTuple(types.int64, len(arguments))), generate


def _borrowed(context: Any, builder: Any, kind: Any, value: Any) -> Any:
    """Return an array without its reference count, which all threads would otherwise keep writing."""
    if not isinstance(kind, types.Array):
        return value
    place = context.data_model_manager[kind].get_field_position("meminfo")
    return builder.insert_value(value, cgutils.get_null_value(value.type.elements[place]), place)


@intrinsic
def _as_task(typing_context: Any, address: Any, arguments: Any) -> Any:
    """Return the addresses of a C function `task(part, parts, data)`, and of the `data` that it takes.

    The task calls the kernel at `address` with its part and these arguments, and returns 1 if that raised.
    """
    kinds = types.int64, types.int64, *arguments

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        data = cgutils.alloca_once_value(builder, cgutils.make_anonymous_struct(builder, values))
        task = ir.Function(builder.module, ir.FunctionType(_INTEGER, [_INTEGER] * 3), "task")
        task.linkage = "internal"
        inside = ir.IRBuilder(task.append_basic_block())
        target, rest = cgutils.unpack_tuple(inside, inside.load(inside.inttoptr(task.args[2], data.type)))
        kernel = inside.inttoptr(target, context.call_conv.get_function_type(types.none, kinds).as_pointer())
        pairs = zip(arguments, cgutils.unpack_tuple(inside, rest), strict=True)
        everything = *task.args[:2], *(_borrowed(context, inside, *pair) for pair in pairs)
        status, _ = context.call_conv.call_function(inside, kernel, types.none, kinds, everything)
        inside.ret(inside.zext(status.is_error, _INTEGER))
        return cgutils.pack_array(builder, [builder.ptrtoint(each, _INTEGER) for each in (task, data)])

    return types.UniTuple(types.int64, 2)(types.int64, arguments), generate


def _hand_over(pool: int, kernel: int, parts: int, rounds: int, arguments: Any) -> Any:
    """Have the function at the address `pool` run the one at `kernel`, and return how many parts failed."""
    task, data = _as_task(kernel, arguments)
    return _call(pool, (task, data, parts, rounds))


def _run_on_threads(task: int, data: int, parts: int, rounds: int) -> Any:
    failures = 0
    for first in range(0, rounds * parts, parts):
        for part in numba.prange(parts):
            failures += _call(task, (first + numba.int64(part), parts, data))
    return failures


def _dispatcher(function: Callable[..., Any], **options: Any) -> Any:
    """Return a Numba dispatcher that caches its builds on disk, if any folder is writable."""
    # Numba's cache goes by name, and watches only the function's own file; the digest covers all that it calls.
    function.__qualname__ = f"{function.__name__}_{_DIGEST}"
    try:
        return numba.njit(cache=True, nogil=True, error_model="numpy", **options)(function)
    except RuntimeError:
        return numba.njit(nogil=True, error_model="numpy", **options)(function)


def _build(dispatcher: Any, *arguments: Any) -> Any:
    """Compile for these arguments, or load the build. Processes take turns, so only the first one compiles."""
    signature, folder = tuple(map(numba.typeof, arguments)), dispatcher.stats.cache_path
    if signature not in dispatcher.overloads:
        with contextlib.ExitStack() as stack:
            if folder is not None:
                with contextlib.suppress(OSError, NotImplementedError):  # a timeout, or a file system without locks
                    stack.enter_context(FileLock(Path(folder, f"{dispatcher.__name__}.lock"), _LONGEST_WAIT))
            dispatcher.compile(signature)
    return dispatcher.overloads[signature]


@functools.cache
def _pool() -> tuple[Any, Any]:
    """Return the compiled parallel loop, and the dispatcher that hands it a kernel."""
    loop = _build(_dispatcher(_run_on_threads, parallel=True), 0, 0, 0, 0)
    return types.CompileResultWAP(loop), _dispatcher(_hand_over, no_cfunc_wrapper=True)


class Kernel:
    """A function `(part, parts, *arguments)` of arrays and numbers, compiled on first use for their types."""

    def __init__(self, function: Callable[..., None]) -> None:
        self._function = function
        self._addresses: dict[tuple[Any, ...], int] = {}

    @functools.cached_property
    def dispatcher(self) -> Any:
        return _dispatcher(self._function, no_cfunc_wrapper=True)

    def run(self, parts: int, rounds: int, arguments: tuple[Any, ...]) -> None:
        # All that Numba's types depend on, which takes much less time to collect than they do.
        kinds = [(one.dtype, one.ndim, one.flags.num) if type(one) is np.ndarray else type(one) for one in arguments]
        if (key := (parts > 1, *kinds)) not in self._addresses:
            build = _build(self.dispatcher, 0, 0, *arguments)
            if parts > 1:
                _build(_pool()[1], 0, 0, 0, 0, arguments)
            self._addresses[key] = build.library.get_pointer_to_function(build.fndesc.llvm_func_name)
        if parts == 1:
            for part in range(rounds):
                self.dispatcher(part, 1, *arguments)
            return
        pool, hand_over = _pool()
        if hand_over(pool.address, self._addresses[key], parts, rounds, arguments):
            raise MemoryError(f"The CPU kernel {self._function.__name__} could not allocate its scratch space.")


class _CompileNotice(event.Listener):  # type: ignore[misc]
    def on_start(self, compiling: Any) -> None:
        if compiling.data["dispatcher"].py_func.__module__.startswith(__package__):
            announce_compiling("CPU")

    def on_end(self, compiling: Any) -> None:
        pass


event.register("numba:compile", _CompileNotice())


@inline
def part_range(part: int, parts: int, count: int) -> tuple[int, int]:
    return count * part // parts, count * (part + 1) // parts


@inline
def ceil(size: int, unit: int) -> int:
    """Return how many units it takes to hold `size`."""
    return (size + unit - 1) // unit


def as_array(tensor: Tensor) -> Array:
    integer = _INTEGER_VIEWS.get(tensor.dtype)
    return (tensor if integer is None else tensor.view(integer)).numpy()


@functools.cache
def empty_array(dtype: torch.dtype) -> Array:
    return as_array(torch.empty(0, dtype=dtype, device="cpu"))


def thread_scratch(size: int, dtype: torch.dtype) -> Tensor:
    """Return a row for each thread that starts with `size` zeros.

    The rest is never touched. It keeps a core from prefetching the next thread's memory, which slows both.
    """
    scratch = torch.empty(torch.get_num_threads(), 3 * size, dtype=dtype, device="cpu")
    scratch[:, :size] = 0
    return scratch


def _follow_torch_threads() -> int:
    threads = torch.get_num_threads()
    if threads == 1 or _pool_is_inherited:
        return 1
    if getattr(_this_thread, "threads", None) != threads:  # telling Numba costs as much as a small kernel
        numba.set_num_threads(min(threads, numba.config.NUMBA_NUM_THREADS))
        torch.set_num_threads(threads)  # starting Numba's pool resets the OpenMP setting that they share
        _this_thread.threads = threads
    return threads


def launch(kernel: Kernel, work: int, *arguments: Any, rounds: int = 1, writes: tuple[Tensor, ...] = ()) -> None:
    """Run a kernel on as many of torch's threads as `work` entries can keep busy.

    With several `rounds`, each waits for the one before, and `part` counts on through them.
    """
    most_parts = work // MIN_WORK_PER_THREAD
    parts = min(_follow_torch_threads(), most_parts) if most_parts > 1 else 1
    kernel.run(parts, rounds, tuple(as_array(value) if type(value) is Tensor else value for value in arguments))
    torch.autograd.graph.increment_version(writes)
