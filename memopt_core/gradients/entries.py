"""A compact gradient: the values of the selected entries, and the `.grad` that shows them in the parameter's shape.

Clipping, loss scaling, clearing and accumulation run on those values. Any other operation runs on a temporary dense
copy with zeros outside the selection. If it changes the copy, the selected entries are read back.
"""

import weakref
from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor

from memopt_core import _compat
from memopt_core.distributed.shards import local
from memopt_core.gradients.owners import OWNERS, owner_of
from memopt_core.gradients.selection import SelectedGradient, Selection
from memopt_core.gradients.virtual import (
    Shortcuts,
    VirtualGradient,
    aten,
    foreach_norm_of,
    foreach_on_scalable,
    is_plain_addend,
    is_scalar,
    on_scalable,
)
from memopt_core.kernels.interface import compute_dtype
from memopt_core.state.member import Member

_FIRST_CLEAR = "Call zero_grad() first."


class Entries:
    """The values of one gradient's selected entries."""

    def __init__(self, param: Tensor, selection: Selection) -> None:
        self.param, self.dtype, self.selection = weakref.ref(param), param.dtype, selection
        self._allocate(param.device)
        self.is_stale = False  # whether the selection may be an earlier step's
        self.lacks_earlier_passes = False  # whether it was not cleared before the selection moved

    def _allocate(self, device: torch.device) -> None:
        self.values = torch.zeros(self.selection.count, dtype=compute_dtype(self.dtype), device=device)

    @property
    def scalable(self) -> Tensor:
        """The tensor to multiply in order to multiply the gradient."""
        return self.values

    def as_gradient(self, like: Tensor) -> Tensor:
        return cast(Tensor, CompactGradient(self, like))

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
        if not self.scalable.any():
            self.selection = selection
            self._allocate(param.device)
        elif not selection.equals(self.selection):
            earlier, self.selection = self.dense(), selection
            self._allocate(param.device)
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

    def for_pass(self) -> "Entries":
        """Return the entries that a backward pass adds its products to, until `end_pass()`."""
        return self

    def end_pass(self) -> None:
        pass

    def for_step(self) -> SelectedGradient[Any]:
        return SelectedGradient(self.values, self.selection, is_compact=True)

    def end_step(self, member: Member[Any]) -> None:
        self.is_stale = True


def entries_of(grad: Any) -> Entries | None:
    """Return the entries behind a whole compact or int8 gradient, or None for any other tensor."""
    contents = grad.contents_of(grad) if isinstance(grad, VirtualGradient) else None
    return contents if isinstance(contents, Entries) else None


def held_by(param: Tensor) -> Entries | None:
    if type(grad := param.grad) is CompactGradient and type(grad.contents) is Entries:  # the usual case, quickly
        return grad.contents if grad.is_whole else None
    return None if grad is None else entries_of(local(grad))


def _with_scalars(operation: Any, grad: Any, *args: Any) -> Any:
    if on_scalable(operation, grad, *args) is NotImplemented:
        return NotImplemented
    is_zero = operation.overloadpacket is aten.mul_ and not isinstance(args[0], Tensor) and args[0] == 0
    if is_zero or operation is aten.zero_.default:
        grad.contents.note_cleared()
    return grad


def _foreach_zero(operation: Any, grads: Sequence[Tensor]) -> Any:
    if (result := foreach_on_scalable(operation, grads)) is not NotImplemented:
        for entries in filter(None, map(CompactGradient.contents_of, grads)):
            entries.note_cleared()
    return result


def _add(operation: Any, grad: Any, other: Any, alpha: float = 1) -> Any:
    if (entries := CompactGradient.contents_of(grad)) is None or not is_plain_addend(grad, other):
        return NotImplemented
    entries.current()
    if alpha == 1:
        entries.add_dense(other)
    else:
        entries.values.add_(entries.gathered(other), alpha=alpha)
    return grad


def _copy(operation: Any, grad: Any, other: Any, non_blocking: bool = False) -> Any:
    if (
        (entries := CompactGradient.contents_of(grad)) is None
        or type(other) is not Tensor
        or other.layout != torch.strided
    ):
        return NotImplemented
    entries.values.zero_()
    entries.note_cleared()
    entries.current().values.copy_(entries.gathered(other))
    return grad


def _fill(operation: Any, grad: Any, value: Any) -> Any:
    if (entries := CompactGradient.contents_of(grad)) is None or not is_scalar(value):
        return NotImplemented
    grad.zero_()
    entries.current().values.fill_(value)
    return grad


def _norm(operation: Any, grad: Any, ord: float = 2, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Any:
    if (entries := CompactGradient.contents_of(grad)) is None or ord < 0 or dim or keepdim or not len(entries.values):
        return NotImplemented
    return torch.linalg.vector_norm(entries.values, ord).to(dtype or grad.dtype)


def _values_for_norm(grad: Tensor, ord: float) -> Tensor | None:
    entries = CompactGradient.contents_of(grad)
    return entries.values if entries and ord >= 0 and entries.values.numel() else None


_IN_PLACE = (
    *(aten.zero_.default, aten.mul_.Tensor, aten.mul_.Scalar, aten.div_.Tensor, aten.div_.Scalar),
    *(aten.clamp_.default, aten.clamp_min_.default, aten.clamp_max_.default, aten.nan_to_num_.default),
)
_SHORTCUTS: Shortcuts = {
    aten.add_.Tensor: _add,
    aten.copy_.default: _copy,
    **dict.fromkeys((aten.fill_.Scalar, aten.fill_.Tensor), _fill),
    aten.linalg_vector_norm.default: _norm,
    _compat.FOREACH_NORM: foreach_norm_of(_values_for_norm),
    **dict.fromkeys(_IN_PLACE, _with_scalars),
    **dict.fromkeys(_compat.FOREACH_IN_PLACE, foreach_on_scalable),
    _compat.FOREACH_ZERO: _foreach_zero,
}


class CompactGradient(VirtualGradient):
    kind = "a compact gradient"
    remedy = "Use a dense copy, such as grad.clone(), or set compact_grads=False."
    shortcuts = _SHORTCUTS
    stores = OWNERS
    takes_products = True  # routed layers add to it themselves

    contents: Entries

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        if (entries := CompactGradient.contents_of(self)) is None:
            return super().__repr__()
        return f"CompactGradient({self.clone()}, selected={entries.selection.count})"
