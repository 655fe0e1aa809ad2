"""Running a model on torch's fake tensors, and counting the memory that real ones would take."""

import copy
import logging
import warnings
import weakref
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from memopt_core._compat import DispatchMode, FakeTensor, FakeTensorMode, tree_leaves, writes_in_place
from memopt_integrations._meta.replay import replayed

_MOST_REAL_ENTRIES = 1 << 22


def _tensors(values: Any) -> list[Tensor]:
    return [value for value in tree_leaves(values) if isinstance(value, Tensor)]


def _is_cheap(tensor: Tensor) -> bool:
    return tensor.numel() <= (1 if tensor.is_floating_point() else _MOST_REAL_ENTRIES)


@contextmanager
def suppress_logs() -> Iterator[None]:
    """Silence logs and warnings, which during a trace are about a batch that is not the user's."""
    before = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(before)


class FakeMemoryMode(DispatchMode):
    """Runs operations on fake tensors, and counts the memory that real ones would take.

    Ids, positions and masks stay real, since a model reads them to choose its attention. `peaks` holds the most
    memory that was in use after each kind of operation, without what existed before.
    """

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._fake_mode = FakeTensorMode(allow_non_fake_inputs=True, allow_fallback_kernels=False)
        self._counted: dict[int, int] = {}
        self._in_use = self.operations = 0
        self.peaks: dict[Hashable, int] = {}

    def copy_of(self, model: nn.Module) -> nn.Module:
        """Copy a meta model to a fake one on the CPU, where autocast and the choice of attention work."""
        fakes: dict[int, Any] = {}
        with self._fake_mode:
            for tensor in (*model.parameters(), *model.buffers()):
                fake = torch.empty(tensor.shape, dtype=tensor.dtype)
                is_param = isinstance(tensor, nn.Parameter)
                fakes[id(tensor)] = nn.Parameter(fake, tensor.requires_grad) if is_param else fake
        return copy.deepcopy(model, fakes)

    def count_only(self, share: float, tensor: Tensor) -> None:
        """Count only this share of a tensor from now on, as when a gradient is scattered over shards."""
        storage = tensor.untyped_storage()
        if id(storage) in self._counted:
            self._count(id(storage), round(share * storage.nbytes()))

    def _count(self, key: int, size: int) -> None:
        self._in_use += size - self._counted.get(key, 0)
        self._counted[key] = size

    def _release(self, key: int) -> None:
        self._in_use -= self._counted.pop(key)

    def _run(self, operation: Any, inputs: list[Tensor], args: Any, kwargs: dict[str, Any]) -> Any:
        if any(type(tensor) is FakeTensor for tensor in inputs):
            return replayed(operation, inputs, args, kwargs)
        if operation.is_view or writes_in_place(operation):
            return operation(*args, **kwargs)
        try:
            with self._fake_mode:
                result = operation(*args, **kwargs)
        except RuntimeError:  # it needs values, and here they exist
            return operation(*args, **kwargs)
        is_mask = operation is torch.ops.aten.ones.default and result.numel() <= _MOST_REAL_ENTRIES  # some are floats
        return operation(*args, **kwargs) if is_mask or all(map(_is_cheap, _tensors(result))) else result

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if operation is torch.ops.prim.device.default and type(args[0]) is FakeTensor:  # two calls in three
            return args[0].fake_device
        if operation.namespace == "prim":
            return operation(*args, **kwargs)
        if any(kind is not FakeTensor for kind in types):
            return NotImplemented  # a wrapper, such as a compact gradient, unwraps itself first
        inputs, self.operations = _tensors((args, kwargs)), self.operations + 1
        result = self._run(operation, inputs, args, kwargs)
        known, outputs = {id(tensor.untyped_storage()) for tensor in inputs}, _tensors(result)
        for storage in (tensor.untyped_storage() for tensor in outputs):
            if (key := id(storage)) not in known and key not in self._counted:
                self._count(key, storage.nbytes())
                weakref.finalize(storage, self._release, key)
                kind = operation, *(tensor.shape for tensor in (*inputs, *outputs))
                self.peaks[kind] = max(self.peaks.get(kind, 0), self._in_use)
        return result


Faking = FakeMemoryMode  # its earlier name
