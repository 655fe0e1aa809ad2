"""Averaging the gradients that DDP does not: compact ones, and those of parameters that were frozen when it began.

As with DDP's own, that happens when a backward pass ends, so whatever reads or clips them afterwards is local.
"""

import weakref
from collections.abc import Sequence
from dataclasses import is_dataclass
from itertools import compress
from typing import Any, Protocol

import torch
from torch import Tensor

from memopt_core._compat import accumulates_into_all, after_backward, tree_leaves


def _tensors_in(output: Any) -> list[Tensor]:
    leaves = tree_leaves(output)
    nested = [tensor for leaf in leaves if is_dataclass(leaf) for tensor in _tensors_in(vars(leaf))]
    return [leaf for leaf in leaves if isinstance(leaf, Tensor)] + nested


def gradient_to_reduce(param: Tensor) -> Tensor:
    """Return a parameter's gradient, after making it zeros if this rank has none."""
    if param.grad is None:
        param.grad = torch.zeros_like(param)
    return param.grad


class _Store(Protocol):
    @property
    def owner_is_alive(self) -> bool: ...

    def average(self, flags: Tensor, params: Sequence[Tensor]) -> None: ...


class Replicas:
    """Decides when a store averages the gradients of `params`, which must be in the same order on every rank."""

    def __init__(self, store: _Store, params: Sequence[Tensor]) -> None:
        self.params, self._store = params, weakref.ref(store)
        self._is_averaged = self.is_wanted = self._is_queued = False

    def trainable(self) -> list[Tensor]:
        return [param for param in self.params if param.requires_grad]

    def after_forward(self, output: Any, synchronises: bool) -> None:
        self._is_averaged, self.is_wanted, self._is_queued = False, synchronises, False
        # From the outputs, because a rank may use none of the parameters, and checkpointing may nest passes.
        for tensor in _tensors_in(output) if synchronises and self.trainable() else ():
            if tensor.grad_fn is not None:
                tensor.register_hook(lambda _: self.during_backward() if accumulates_into_all() else None)

    def during_backward(self) -> None:
        self._is_averaged = False
        if self.is_wanted and not self._is_queued:
            self._is_queued = True
            after_backward(self.average)

    def complete(self) -> None:
        """Average now, if the backward pass has not, as when no DDP wrapper announced it."""
        if not self._is_averaged:
            self.average()

    def after_step(self) -> None:
        self._is_averaged = self.is_wanted = False

    @torch.no_grad()
    def average(self) -> None:
        """Average the gradients, and drop those that no rank had. Averaging twice changes nothing."""
        store, params = self._store(), self.trainable()
        if store is not None and store.owner_is_alive and params:
            missing = [param.grad is None for param in params]
            unused = params[0].new_zeros(len(params), dtype=torch.float32)
            for place in compress(range(len(params)), missing):
                unused[place] = 1
            store.average(unused, params)
            if any(missing):  # only then does the host need the answer
                for param in compress(params, (unused == 1).tolist()):
                    param.grad = None
        self._is_averaged, self._is_queued = True, False
