"""What an optimizer keeps for a parameter: declared once, then allocated, checked and counted from that."""

import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from memopt_core.distributed.shards import local

State = dict[str, Any]


class Buffer(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


Declaration = dict[str, Buffer]


def allocate(declaration: Declaration, device: torch.device) -> State:
    return {name: torch.zeros(shape, dtype=dtype, device=device) for name, (shape, dtype) in declaration.items()}


def declared_bytes(declaration: Declaration) -> int:
    return sum(buffer.nbytes for buffer in declaration.values())


def flat(tensor: Tensor) -> Tensor:
    """The entries in row-major order, for reading: a view where the strides allow, otherwise a copy."""
    return tensor.detach().ravel()


def write_back(tensor: Tensor, entries: Tensor) -> None:
    """Finish changing `entries = flat(tensor)`, which may have been a copy."""
    if not tensor.is_contiguous():
        tensor.detach().copy_(entries.view(tensor.shape))


def unwrap(optimizer: Any) -> Any:
    """The optimizer inside wrappers such as Accelerate's and fairseq's."""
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
    """The bytes of all tensors that any torch optimizer holds in this process, its parameters aside."""
    optimizer = unwrap(optimizer)
    parameters = {id(param) for group in optimizer.param_groups for param in group["params"]}
    storages = {}
    for tensor in _tensors(vars(optimizer), parameters):
        for part in (tensor._indices(), tensor._values()) if tensor.is_sparse else (tensor,):
            storage = part.untyped_storage()
            storages[part.device, storage.data_ptr()] = storage.nbytes()
    return sum(storages.values())
