"""Declaring, allocating and counting state, and flat access to tensors."""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from memopt_core._compat import sparse_parts
from memopt_core.distributed.shards import local

State = dict[str, Any]


class Replicated(NamedTuple):
    """Marks a buffer that every rank holds whole, in place of a shard axis."""

    # If the ranks' copies differ: a mask of the entries that this rank alone keeps up to date.
    in_use: Callable[[], Tensor] | None = None


class Buffer(NamedTuple):
    """Declares a state tensor, which starts as zeros."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    # For indices that a kernel follows. It is asked after a load, and after anyone else has changed them.
    is_safe: Callable[[], bool] | None = None
    # The dimension along which FSDP2's ranks share it out, as `torch.chunk` would. Without one, a checkpoint of this
    # parameter loads only on as many ranks.
    shard_axis: int | Replicated | None = None
    run: int = 1  # how many consecutive entries along the shard axis always stay together

    @property
    def saved_shape(self) -> tuple[int, ...]:
        """The shape in a checkpoint. Each run becomes a dimension of its own, so that no shard ends within one."""
        if self.run <= 1 or not isinstance(axis := self.shard_axis, int):
            return self.shape
        return (*self.shape[:axis], self.shape[axis] // self.run, self.run, *self.shape[axis + 1 :])

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class Scalar(NamedTuple):
    """Declares a bounded Python number, which keeps the type of `start`."""

    start: float = 0
    at_least: float = 0
    at_most: float = math.inf


Declaration = dict[str, Buffer | Scalar]


def allocate(declaration: Declaration, device: torch.device) -> State:
    return {
        name: each.start if isinstance(each, Scalar) else torch.zeros(each.shape, dtype=each.dtype, device=device)
        for name, each in declaration.items()
    }


def buffers_in(declaration: Declaration) -> dict[str, Buffer]:
    return {name: each for name, each in declaration.items() if isinstance(each, Buffer)}


def declared_bytes(declaration: Declaration) -> int:
    return sum(buffer.nbytes for buffer in buffers_in(declaration).values())


def mismatch(state: State, declaration: Declaration) -> str | None:
    """Describe the first way in which a state's sizes and types differ from its declaration, or return None."""
    for name, declared in declaration.items():
        value = state.get(name)
        if isinstance(declared, Scalar):
            if not isinstance(value, int | type(declared.start)) or not declared.at_least <= value <= declared.at_most:
                return f"{name} is {value!r}, but should be from {declared.at_least:g} to {declared.at_most:g}"
        elif not isinstance(value, Tensor):
            return f"{name} is {value!r}, but should be a tensor"
        elif value.shape != declared.shape or value.dtype != declared.dtype:
            return f"{name} is {value.dtype} {tuple(value.shape)}, but should be {declared.dtype} {declared.shape}"
        elif not value.is_contiguous():
            return f"{name} is not contiguous"
    return None


def flat(tensor: Tensor) -> Tensor:
    """Flatten for reading, in row-major order: a view where the strides allow, otherwise a copy."""
    return tensor.detach().ravel()


def write_back(tensor: Tensor, entries: Tensor) -> None:
    """Copy `entries = flat(tensor)` back into `tensor`, if it was not a view."""
    if not tensor.is_contiguous():
        tensor.detach().copy_(entries.view(tensor.shape))


def unwrap(optimizer: Any) -> Any:
    """Return the optimizer inside wrappers such as Accelerate's and fairseq's."""
    while hasattr(optimizer, "optimizer"):
        optimizer = optimizer.optimizer
    return optimizer


def _tensors(value: Any, visited: set[int]) -> Iterator[Tensor]:
    if id(value) in visited:
        return
    visited.add(id(value))
    if isinstance(value, Tensor):
        yield local(value)
    elif isinstance(value, Mapping | list | tuple | set):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _tensors(item, visited)
    elif hasattr(value, "__dict__") and not callable(value) and getattr(value, "is_optimizer_state", True):
        yield from _tensors(vars(value), visited)


def state_bytes(optimizer: Any) -> int:
    """Count the bytes of all tensors that an optimizer holds in this process, its parameters aside.

    Args:
        optimizer: Any torch optimizer, or a wrapper such as Accelerate's.
    """
    optimizer = unwrap(optimizer)
    parameters = {id(param) for group in optimizer.param_groups for param in group["params"]}
    storages = {}
    for tensor in _tensors(vars(optimizer), parameters):
        for part in sparse_parts(tensor) if tensor.is_sparse else (tensor,):
            storage = part.untyped_storage()
            storages[part.device, storage.data_ptr()] = storage.nbytes()
    return sum(storages.values())
