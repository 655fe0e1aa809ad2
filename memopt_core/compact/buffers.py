"""The compact buffers of one optimizer, and the hooks that fill them.

The hooks are plain functions that look their parameter up here. So a model refers to no optimizer,
and a copy of the model is an ordinary one.
"""

import threading
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from memopt_core.hooks import HookSet, never_compiled
from memopt_core.kernels import Kernels
from memopt_core.kernels.interface import compute_dtype
from memopt_core.kernels.layout import Selection
from memopt_core.state import flat

Chooser = Callable[[Tensor], tuple[Selection, Kernels]]

_OWNERS: "weakref.WeakValueDictionary[int, CompactGradients]" = weakref.WeakValueDictionary()


class CompactGradient(NamedTuple):
    values: Tensor
    selection: Selection
    kernels: Kernels


def owner_of(param: Any) -> "CompactGradients | None":
    return _OWNERS.get(id(param))


def any_owner() -> bool:
    return bool(_OWNERS)


def _after_accumulation(param: Tensor) -> None:
    if (owner := owner_of(param)) is not None:
        owner.absorb(param)


class CompactGradients:
    def __init__(self, choose: Chooser) -> None:
        """`choose` is the optimizer's method that gives a parameter's selection for the coming step."""
        self._choose = weakref.WeakMethod(choose)
        self._lock = threading.Lock()  # autograd runs one thread per device
        self._spent = False
        self.is_replicated = False  # whether the buffers are averaged over replicas
        self.is_averaged = False
        self.params: set[Tensor] = set()
        self.pending: dict[Tensor, CompactGradient] = {}
        self.hooks, self.layer_hooks = HookSet(), HookSet()

    def watch(self, param: Tensor) -> None:
        if (previous := owner_of(param)) is not None and previous is not self:
            previous.release()
        _OWNERS[id(param)] = self
        self.params.add(param)
        self.hooks.after_accumulation(param, _after_accumulation)

    def unwatch(self, param: Tensor) -> None:
        if param in self.params:
            self.params.remove(param)
            del _OWNERS[id(param)]

    def release(self) -> None:
        self.hooks.remove()
        self.layer_hooks.remove()
        self.is_replicated = False
        for param in list(self.params):
            self.unwatch(param)

    def clear(self) -> None:
        self.pending.clear()
        self._spent = self.is_averaged = False

    def mark_spent(self) -> None:
        """Let the next backward pass start afresh, even if the step is skipped and nothing clears us."""
        self._spent = True

    def buffer(self, param: Tensor) -> CompactGradient:
        """This step's buffer. The first call selects, so it sees the weights that the step will see."""
        with self._lock:
            if self._spent:
                self.clear()
        self.is_averaged = False
        if param not in self.pending:
            choose = self._choose()
            assert choose is not None
            selection, kernels = choose(param)
            values = param.new_zeros(selection.layout.count, dtype=compute_dtype(param.dtype))
            self.pending[param] = CompactGradient(values, selection, kernels)
        return self.pending[param]

    @never_compiled
    def absorb(self, param: Tensor) -> None:
        """Move the selected entries of `param.grad` into the buffer, and free it."""
        if param.grad is not None and param.grad.layout == torch.strided:  # the step refuses a sparse one
            values, selection, kernels = self.buffer(param)
            kernels.gather_add(values, flat(param.grad), selection)
            param.grad = None
