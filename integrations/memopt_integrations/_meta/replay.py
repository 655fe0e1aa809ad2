"""Repeats an operation's result on fake tensors from the first time, several times as fast as torch's own cache."""

from collections.abc import Hashable
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor

from memopt_core._compat import FakeTensor, fake_like

_PLAIN = (bool, int, float, str, type(None), torch.dtype, torch.device, torch.layout, torch.memory_format)


class _Unrepeatable(Exception):
    """The result may depend on more than shapes."""


class _Output(NamedTuple):
    shape: torch.Size
    stride: tuple[int, ...]
    offset: int
    dtype: torch.dtype
    storage: int  # its size in bytes
    view_of: int | None  # the place of the input whose storage it shares

    def remade(self, inputs: list[Tensor]) -> Tensor:
        if self.view_of is None:
            storage = torch.UntypedStorage(self.storage, device="meta")
        else:
            storage = inputs[self.view_of].untyped_storage()
        meta = torch.empty(0, dtype=self.dtype, device="meta").set_(storage, self.offset, self.shape, self.stride)
        return fake_like(inputs[0], meta)


_RESULTS: dict[Hashable, Any] = {}


def _layout(tensor: Tensor) -> tuple[torch.Size, tuple[int, ...], Any, torch.dtype]:
    if type(tensor) is not FakeTensor or tensor.constant is not None or tensor.is_complex():
        raise _Unrepeatable
    return tensor.shape, tensor.stride(), tensor.storage_offset(), tensor.dtype


def _key(value: Any) -> tuple[Any, ...]:
    if isinstance(value, Tensor):
        return _layout(value)
    if isinstance(value, list | tuple):
        return tuple(map(_key, value))
    if not isinstance(value, _PLAIN):
        raise _Unrepeatable
    return type(value), value


def _described(result: Any, inputs: list[Tensor]) -> Any:
    """Return `result` with each tensor replaced by its description, or by its place if it is an input."""
    if isinstance(result, list | tuple):
        return type(result)(_described(each, inputs) for each in result)
    if result is None:
        return None
    layout, storage = _layout(result), result.untyped_storage()
    if same := [place for place, each in enumerate(inputs) if each is result]:
        return same[0]
    shared = (place for place, each in enumerate(inputs) if each.untyped_storage() is storage)
    return _Output(*layout, storage.nbytes(), next(shared, None))


def _remade(described: Any, inputs: list[Tensor]) -> Any:
    if isinstance(described, _Output):
        return described.remade(inputs)
    if isinstance(described, int):
        return inputs[described]
    return described and type(described)(_remade(each, inputs) for each in described)


def replayed(operation: Any, inputs: list[Tensor], args: Any, kwargs: dict[str, Any]) -> Any:
    """Return `operation(*args, **kwargs)`, whose tensors are `inputs`."""
    try:
        key = operation, _key(args), _key(tuple(kwargs.items()))
    except _Unrepeatable:
        return operation(*args, **kwargs)
    if key in _RESULTS:
        return _remade(_RESULTS[key], inputs)
    layouts, result = list(map(_layout, inputs)), operation(*args, **kwargs)
    with suppress(_Unrepeatable):
        if layouts == list(map(_layout, inputs)) and operation.namespace == "aten":  # ours have effects
            _RESULTS[key] = _described(result, inputs)
    return result
