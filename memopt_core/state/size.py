"""Counting what any torch optimizer holds."""

from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor

from memopt_core._compat import sparse_parts
from memopt_core.distributed.shards import local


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
