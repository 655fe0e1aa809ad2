"""The `.grad` of a parameter with a compact gradient: the whole shape, and only the selected values.

What clipping, loss scaling, clearing and accumulation do runs on those values. Any other operation runs on a
short-lived dense copy with zeros outside the selection, whose selected entries are read back if it was changed.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from memopt_core import _compat
from memopt_core.gradients.compact.entries import Entries
from memopt_core.gradients.compact.owners import OWNERS
from memopt_core.gradients.virtual import Shortcuts, VirtualGradient, aten, foreach_on, is_plain_addend, is_scalar


def entries_of(grad: Any) -> Entries | None:
    entries: Entries | None = CompactGradient.contents_of(grad)
    return entries


def _with_scalars(operation: Any, grad: Any, *args: Any, **kwargs: Any) -> Any:
    if (entries := entries_of(grad)) is None or not all(map(is_scalar, args)):
        return NotImplemented
    operation(entries.values, *args, **kwargs)
    is_zero = operation.overloadpacket is aten.mul_ and not isinstance(args[0], Tensor) and args[0] == 0
    if is_zero or operation is aten.zero_.default:
        entries.note_cleared()
    return grad


def _foreach_zero(operation: Any, grads: Sequence[Tensor]) -> Any:
    if (result := foreach_on("values")(operation, grads)) is not NotImplemented:
        for entries in filter(None, map(entries_of, grads)):
            entries.note_cleared()
    return result


def _add(operation: Any, grad: Any, other: Any, alpha: float = 1) -> Any:
    if (entries := entries_of(grad)) is None or not is_plain_addend(grad, other):
        return NotImplemented
    entries.current()
    if alpha == 1:
        entries.add_dense(other)
    else:
        entries.values.add_(entries.gathered(other), alpha=alpha)
    return grad


def _copy(operation: Any, grad: Any, other: Any, non_blocking: bool = False) -> Any:
    if (entries := entries_of(grad)) is None or type(other) is not Tensor or other.layout != torch.strided:
        return NotImplemented
    entries.values.zero_()
    entries.note_cleared()
    entries.current().values.copy_(entries.gathered(other))
    return grad


def _fill(operation: Any, grad: Any, value: Any) -> Any:
    if (entries := entries_of(grad)) is None or not is_scalar(value):
        return NotImplemented
    grad.zero_()
    entries.current().values.fill_(value)
    return grad


def _norm(operation: Any, grad: Any, ord: float = 2, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Any:
    if (entries := entries_of(grad)) is None or ord < 0 or dim or keepdim or not len(entries.values):
        return NotImplemented
    return torch.linalg.vector_norm(entries.values, ord).to(dtype or grad.dtype)


def _foreach_norm(operation: Any, grads: Sequence[Tensor], ord: float = 2, dtype: Any = None) -> Any:
    compact = [entries for grad in grads if (entries := entries_of(grad)) and len(entries.values)] if ord >= 0 else []
    own: dict[Entries | None, Tensor] = {}
    if compact and len({(entries.values.device, entries.dtype) for entries in compact}) == 1:
        norms = torch.stack(operation([entries.values for entries in compact], ord)).to(dtype or compact[0].dtype)
        own = dict(zip(compact, norms.unbind(), strict=True))
    plain = [grad for grad in grads if type(grad) is not CompactGradient]
    others = iter(operation(plain, ord, dtype) if plain else ())

    def norm_of(grad: Tensor) -> Any:
        if type(grad) is not CompactGradient:
            return next(others)
        return (
            own[entries] if (entries := entries_of(grad)) in own else torch.linalg.vector_norm(grad, ord, dtype=dtype)
        )

    return list(map(norm_of, grads))


_IN_PLACE = (
    *(aten.zero_.default, aten.mul_.Tensor, aten.mul_.Scalar, aten.div_.Tensor, aten.div_.Scalar),
    *(aten.clamp_.default, aten.clamp_min_.default, aten.clamp_max_.default, aten.nan_to_num_.default),
)
_SHORTCUTS: Shortcuts = {
    aten.add_.Tensor: _add,
    aten.copy_.default: _copy,
    **dict.fromkeys((aten.fill_.Scalar, aten.fill_.Tensor), _fill),
    aten.linalg_vector_norm.default: _norm,
    _compat.FOREACH_NORM: _foreach_norm,
    **dict.fromkeys(_IN_PLACE, _with_scalars),
    **dict.fromkeys(_compat.FOREACH_IN_PLACE, foreach_on("values")),
    _compat.FOREACH_ZERO: _foreach_zero,
}


class CompactGradient(VirtualGradient):
    kind = "a compact gradient"
    remedy = "Use a dense copy, such as grad.clone(), or set compact_grads=False."
    shortcuts = _SHORTCUTS
    stores = OWNERS

    contents: Entries

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        if (entries := entries_of(self)) is None:
            return super().__repr__()
        return f"CompactGradient({self.clone()}, selected={entries.selection.count})"
