"""What a compact gradient holds."""

import weakref

import torch
from torch import Tensor

from memopt_core.distributed.shards import local
from memopt_core.gradients.compact.owners import owner_of
from memopt_core.gradients.selection import Selection
from memopt_core.kernels.interface import compute_dtype

_FIRST_CLEAR = "Call zero_grad() first."


class Entries:
    """The values of one gradient's selected entries."""

    def __init__(self, param: Tensor, selection: Selection) -> None:
        self.param, self.dtype, self.selection = weakref.ref(param), param.dtype, selection
        self.values = self._zeros(param)
        self.is_stale = False  # whether the selection may be an earlier step's
        self.lacks_earlier_passes = False  # whether it was not cleared before the selection moved

    def _zeros(self, param: Tensor) -> Tensor:
        return torch.zeros(self.selection.count, dtype=compute_dtype(param.dtype), device=param.device)

    @property
    def shape(self) -> torch.Size:
        return self.selection.shape

    @property
    def device(self) -> torch.device:
        return self.values.device

    def current(self) -> "Entries":
        """Return these entries after checking them, and moving them to the coming step's selection."""
        param = self.param()
        if param is None or (store := owner_of(param)) is None:
            return self
        now, then = (
            (local(param).shape, param.dtype, param.device),
            (self.selection.shape, self.dtype, self.values.device),
        )
        if now != then:
            raise ValueError(f"{store.label(param)} was {then} when it got its gradient, and is {now}. {_FIRST_CLEAR}")
        if self.is_stale:
            selection = store.choose(param)
            if not selection.is_same(self.selection):
                self._move_to(selection, param)
            self.selection, self.is_stale = selection, False
        elif not self.selection.is_intact():
            raise ValueError(f"The selection of {store.label(param)} was edited during a step. {_FIRST_CLEAR}")
        return self

    def _move_to(self, selection: Selection, param: Tensor) -> None:
        """Keep what both selections have. The rest was never computed, which matters only if a step uses it."""
        if not self.values.any():
            self.selection = selection
            self.values = self._zeros(param)
        elif not selection.equals(self.selection):
            earlier, self.selection = self.dense(), selection
            self.values = self._zeros(param)
            self.add_selected(earlier)
            self.lacks_earlier_passes = True

    def note_cleared(self) -> None:
        self.lacks_earlier_passes = False
        self.is_stale = True  # the weights may be replaced before the next pass

    def add_selected(self, dense: Tensor) -> None:
        self.selection.gather_add(self.values, dense)

    def add_dense(self, dense: Tensor) -> None:
        """Add a gradient that the backward pass has formed whole."""
        self.add_selected(dense)
        if (store := owner_of(param := self.param())) is not None and param is not None:
            store.note_dense(param)

    def gathered(self, dense: Tensor) -> Tensor:
        """Return the selected entries of any tensor that broadcasts to the parameter."""
        out, whole = torch.zeros_like(self.values), dense.to(self.values.device).expand(self.selection.shape)
        self.selection.gather_add(out, whole if whole.is_floating_point() else whole.to(out.dtype))
        return out

    def assign(self, dense: Tensor) -> None:
        self.values.copy_(self.gathered(dense))

    def dense(self) -> Tensor:
        """Return a new tensor, with zeros outside the selection."""
        dense = self.values.new_zeros(self.selection.shape, dtype=self.dtype)
        self.selection.scatter(self.values, dense)
        return dense
