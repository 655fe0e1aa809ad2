"""The `.grad` of a parameter with a compact gradient: the whole shape, and only the selected values.

What clipping, loss scaling, clearing and accumulation do runs on those values. Any other operation runs on a
short-lived dense copy with zeros outside the selection, whose selected entries are read back if it was changed.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from memopt_core import _compat
from memopt_core.gradients.compact.entries import Entries

aten = torch.ops.aten

_REMEDY = "Use a dense copy, such as grad.clone(), or set compact_grads=False."


class CompactGradient(Tensor):
    entries: Entries
    is_whole: bool  # otherwise it is a view, such as one row

    __torch_function__ = _compat.NO_TORCH_FUNCTION  # type: ignore[assignment]

    def __new__(cls, entries: Entries, like: Tensor, is_view: bool = False) -> "CompactGradient":
        gradient: CompactGradient = _compat.tensor_without_storage(cls, like, entries.values.device, is_view)
        gradient.entries = entries
        gradient.is_whole = not is_view or (
            like.shape == entries.selection.shape and like.is_contiguous() and not like.storage_offset()
        )
        return gradient

    @classmethod
    def __torch_dispatch__(cls, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if operation.namespace != "aten":  # a collective, or another library's kernel, may write unannounced
            raise RuntimeError(
                f"{operation} cannot take a compact gradient. Between processes, wrap_ddp() sends it. {_REMEDY}"
            )
        shortcut = _SHORTCUTS.get(operation)
        result = NotImplemented if shortcut is None else shortcut(operation, *args, **kwargs or {})
        if result is not NotImplemented:
            return result
        if operation.is_view:
            return _view(operation, args, kwargs or {})
        return _on_dense_copies(operation, args, kwargs or {})

    def _view_of(self, dense: Tensor) -> Tensor:
        return dense.as_strided(self.shape, self.stride(), self.storage_offset())

    # These would bypass the dispatcher, and find no memory.

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        if type(value) is CompactGradient and value.entries is self.entries and value.is_whole and self.is_whole:
            return
        if (value.shape, value.dtype, value.device) == (self.shape, self.dtype, self.device):
            self.copy_(value)
        elif (param := self.entries.param()) is not None and param.grad is self:  # as `model.to()` does
            param.grad = value
        else:
            raise RuntimeError(f"A compact gradient cannot change its shape, dtype or device. {_REMEDY}")

    def data_ptr(self) -> int:
        raise RuntimeError(f"A compact gradient has no dense memory to point to. {_REMEDY}")

    def numpy(self, *, force: bool = False) -> Any:
        array = self.clone().numpy(force=force)
        array.flags.writeable = False  # a change could not reach the gradient
        return array

    def tolist(self) -> Any:
        return self.clone().tolist()

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.clone().__reduce_ex__(protocol)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"CompactGradient({self.clone()}, selected={self.entries.selection.count})"


_compat.allow_in_foreach(CompactGradient)


def entries_of(grad: Any) -> Entries | None:
    return grad.entries if type(grad) is CompactGradient and grad.is_whole else None


def _view(operation: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    source, *rest = args
    if type(source) is not CompactGradient:
        return _on_dense_copies(operation, args, kwargs)
    outline = source._view_of(torch.empty(source.entries.selection.shape, dtype=source.dtype, device="meta"))

    def wrap(view: Tensor) -> Tensor:
        if view.dtype != source.dtype or not view.is_meta:
            raise RuntimeError(f"A compact gradient cannot be viewed by {operation}. {_REMEDY}")
        return CompactGradient(source.entries, view, is_view=True)

    return _compat.tree_map(wrap, operation(outline, *rest, **kwargs))


def _on_dense_copies(operation: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    targets = _compat.tree_leaves(_compat.written_arguments(operation, args, kwargs))
    written = {target.entries.current() for target in targets if type(target) is CompactGradient}
    if written and (torch.Tag.inplace_view in operation.tags or operation.overloadpacket in (aten.set_, aten.resize_)):
        raise RuntimeError(f"A compact gradient cannot be reshaped in place. {_REMEDY}")
    copies: dict[Entries, Tensor] = {}
    originals: dict[int, CompactGradient] = {}

    def unwrap(value: Any) -> Any:
        if type(value) is not CompactGradient:
            return value
        if value.entries not in copies:
            copies[value.entries] = value.entries.dense()
        view = value._view_of(copies[value.entries])
        originals[id(view)] = value
        return view

    plain_args, plain_kwargs = _compat.tree_map(unwrap, (args, kwargs))
    result = operation(*plain_args, **plain_kwargs)
    for entries in written:
        entries.values.copy_(entries.gathered(copies[entries]))
    return _compat.tree_map(lambda value: originals.get(id(value), value), result)


# Shortcuts. Each may return NotImplemented, for a case that needs the dense copy.


def _is_scalar(value: Any) -> bool:
    return not isinstance(value, Tensor) or (
        value.numel() == 1 and value.dim() < 2 and type(value) is not CompactGradient
    )


def _with_scalars(operation: Any, grad: Any, *args: Any, **kwargs: Any) -> Any:
    if (entries := entries_of(grad)) is None or not all(map(_is_scalar, args)):
        return NotImplemented
    operation(entries.values, *args, **kwargs)
    entries.is_stale |= operation is aten.zero_.default  # the weights may be replaced before the next pass
    return grad


def _add(operation: Any, grad: Any, other: Any, alpha: float = 1) -> Any:
    plain = type(other) is Tensor and other.layout == torch.strided and other.is_floating_point()
    if (entries := entries_of(grad)) is None or not plain or (other.shape, other.device) != (grad.shape, grad.device):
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
    entries.current().values.copy_(entries.gathered(other))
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


def _foreach_with_scalars(operation: Any, grads: Sequence[Tensor], *args: Any) -> Any:
    compact = [entries_of(grad) for grad in grads if type(grad) is CompactGradient]
    if None in compact or not all(map(_is_scalar, args)):
        return NotImplemented
    # Apart, because a list of one dtype takes the fused way, and the values may be wider than their neighbours.
    for alike in ([entries.values for entries in compact if entries], [each for each in grads if not entries_of(each)]):
        if alike:
            operation(alike, *args)
    return None


_IN_PLACE = (
    *(aten.zero_.default, aten.mul_.Tensor, aten.mul_.Scalar, aten.div_.Tensor, aten.div_.Scalar),
    *(aten.clamp_.default, aten.clamp_min_.default, aten.clamp_max_.default, aten.nan_to_num_.default),
    *(aten.fill_.Scalar, aten.fill_.Tensor),
)
_SHORTCUTS: dict[Any, Callable[..., Any]] = {
    aten.add_.Tensor: _add,
    aten.copy_.default: _copy,
    aten.linalg_vector_norm.default: _norm,
    _compat.FOREACH_NORM: _foreach_norm,
    **dict.fromkeys(_IN_PLACE, _with_scalars),
    **dict.fromkeys(_compat.FOREACH_IN_PLACE, _foreach_with_scalars),
}
