"""A `.grad` with its parameter's shape and no dense memory.

A subclass has shortcuts for what clipping, loss scaling, clearing and accumulation do. Any other operation runs on a
short-lived dense copy, which is read back if it was changed.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, NoReturn, Protocol

import torch
from torch import Tensor

from memopt_core import _compat
from memopt_core.distributed.shards import local

aten = torch.ops.aten

# From the operation and its arguments. NotImplemented asks for the dense copy.
Shortcuts = dict[Any, Callable[..., Any]]


class Contents(Protocol):
    """What a virtual gradient really holds."""

    @property
    def shape(self) -> torch.Size: ...

    @property
    def device(self) -> torch.device: ...

    def param(self) -> Tensor | None: ...

    def current(self) -> "Contents":
        """Return the contents, ready to be changed."""

    def dense(self) -> Tensor: ...

    def assign(self, dense: Tensor) -> None: ...


class _Assigned:
    """The contents of a virtual gradient whose `.data` was assigned: as in torch, it shares that tensor's values."""

    def __init__(self, tensor: Tensor, param: Callable[[], Tensor | None]) -> None:
        self.tensor, self.param, self.shape, self.device = tensor, param, tensor.shape, tensor.device

    def current(self) -> "_Assigned":
        return self

    def dense(self) -> Tensor:
        return self.tensor.clone(memory_format=torch.contiguous_format)

    def assign(self, dense: Tensor) -> None:
        self.tensor.copy_(dense)


def assigned_tensor(grad: Any) -> Tensor | None:
    """Return the tensor that was assigned to this virtual gradient's `.data`, if any."""
    return grad.contents.tensor if grad.is_whole and type(grad.contents) is _Assigned else None


class VirtualGradient(Tensor):
    """A tensor with its parameter's shape, whose values are computed from `contents` when they are needed."""

    kind: ClassVar[str]  # as in "a compact gradient"
    remedy: ClassVar[str]
    shortcuts: ClassVar[Shortcuts] = {}
    stores: ClassVar[Mapping[int, Any]] = {}  # by a parameter's id

    contents: Any
    is_whole: bool  # otherwise it is a view, such as one row

    __torch_function__ = _compat.NO_TORCH_FUNCTION  # type: ignore[assignment]

    def __init_subclass__(cls) -> None:
        _compat.allow_in_foreach(cls)

    def __new__(cls, contents: Contents, like: Tensor, is_view: bool = False) -> Any:
        _guard_data_assignment()
        gradient = _compat.tensor_without_storage(cls, like, contents.device, is_view)
        gradient.contents = contents
        gradient.is_whole = not is_view or (
            like.shape == contents.shape and like.is_contiguous() and not like.storage_offset()
        )
        return gradient

    @classmethod
    def contents_of(cls, grad: Any) -> Any:
        return grad.contents if type(grad) is cls and grad.is_whole and type(grad.contents) is not _Assigned else None

    @classmethod
    def refusal(cls, predicate: str) -> RuntimeError:
        return RuntimeError(f"{cls.kind.capitalize()} {predicate}. {cls.remedy}")

    @classmethod
    def __torch_dispatch__(cls, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if operation.namespace != "aten":  # a collective, or another library's kernel, may write unannounced
            raise RuntimeError(
                f"{operation} cannot take {cls.kind}. Between processes, wrap_ddp() sends it. {cls.remedy}"
            )
        shortcut = cls.shortcuts.get(operation)
        result = NotImplemented if shortcut is None else shortcut(operation, *args, **kwargs or {})
        if result is not NotImplemented:
            return result
        if operation.is_view and isinstance(args[0], VirtualGradient):
            return args[0]._viewed(operation, args[1:], kwargs or {})
        return cls._on_dense_copies(operation, args, kwargs or {})

    def _view_of(self, dense: Tensor) -> Tensor:
        return dense.as_strided(self.shape, self.stride(), self.storage_offset())

    def _viewed(self, operation: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        outline = self._view_of(torch.empty(self.contents.shape, dtype=self.dtype, device="meta"))

        def wrap(view: Tensor) -> Any:
            if view.dtype != self.dtype or not view.is_meta:
                raise self.refusal(f"cannot be viewed by {operation}")
            return type(self)(self.contents, view, is_view=True)

        return _compat.tree_map(wrap, operation(outline, *args, **kwargs))

    @classmethod
    def _on_dense_copies(cls, operation: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        targets = _compat.tree_leaves(_compat.written_arguments(operation, args, kwargs))
        written = {target.contents.current() for target in targets if isinstance(target, VirtualGradient)}
        reshapes = torch.Tag.inplace_view in operation.tags or operation.overloadpacket in (aten.set_, aten.resize_)
        if reshapes and (written or operation.overloadpacket is aten.set_):
            raise cls.refusal("cannot be reshaped in place, or lend its memory")
        copies: dict[Contents, Tensor] = {}
        originals: dict[int, VirtualGradient] = {}

        def unwrap(value: Any) -> Any:
            if not isinstance(value, VirtualGradient):
                return value
            if value.contents not in copies:
                copies[value.contents] = value.contents.dense()
            view = value._view_of(copies[value.contents])
            originals[id(view)] = value
            return view

        plain_args, plain_kwargs = _compat.tree_map(unwrap, (args, kwargs))
        result = operation(*plain_args, **plain_kwargs)
        for contents in written:
            contents.assign(copies[contents])
        return _compat.tree_map(lambda value: originals.get(id(value), value), result)

    # These would bypass the dispatcher, and find no memory.

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        if self.is_whole and type(value) is type(self) and value.is_whole and value.contents is self.contents:
            return
        param, new = self.contents.param(), value.detach()
        is_gradient = param is not None and param.grad is not None
        is_gradient = is_gradient and (param.grad is self or param.grad is assigned_tensor(self))
        fits = self.is_whole and (new.shape, new.dtype, new.device) == (self.shape, self.dtype, self.device)
        if is_gradient:  # even if it does not fit, as in `model.to()`
            param.grad = new
        elif not fits:
            raise self.refusal("cannot change its shape, dtype or device, and a view of one takes no `.data`")
        if fits:
            self.contents = _Assigned(new, self.contents.param)
            if is_gradient and (store := self.stores.get(id(param))) is not None and store.owner_is_alive:
                store.note_assignment(param)

    def _refuse_memory(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise self.refusal("has no dense memory to point to or to share")

    const_data_ptr = storage = share_memory_ = __dlpack__ = apply_ = map_ = map2_ = _refuse_memory

    def data_ptr(self) -> int:
        return 0 if _compat.is_asked_by_tracer() else self._refuse_memory()

    def untyped_storage(self) -> torch.UntypedStorage:
        return super().untyped_storage() if _compat.is_asked_by_tracer() else self._refuse_memory()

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
        return f"{type(self).__name__}({self.clone()})"


def has_virtual_gradient(param: Tensor) -> bool:
    return param.grad is not None and isinstance(local(param.grad), VirtualGradient)


@functools.cache
def _guard_data_assignment() -> Any:
    """Refuse `tensor.data = virtual`, which would leave an ordinary tensor without memory."""

    def check(target: Tensor, source: Tensor) -> None:
        if isinstance(source, VirtualGradient) and not isinstance(target, VirtualGradient):
            raise source.refusal("has no dense memory for another tensor's `.data` to share")

    return _compat.before_data_assignment(check)


def is_scalar(value: Any) -> bool:
    return not isinstance(value, Tensor) or (
        value.numel() == 1 and value.dim() < 2 and not isinstance(value, VirtualGradient)
    )


def is_plain_addend(grad: Tensor, other: Any) -> bool:
    plain = type(other) is Tensor and other.layout == torch.strided and other.is_floating_point()
    return plain and (other.shape, other.device) == (grad.shape, grad.device)


def on_scalable(operation: Any, grad: Any, *args: Any) -> Any:
    """Run an in-place operation with scalars on what a virtual gradient's contents let it scale."""
    if (contents := grad.contents_of(grad) if isinstance(grad, VirtualGradient) else None) is None:
        return NotImplemented
    if not all(map(is_scalar, args)):
        return NotImplemented
    operation(contents.scalable, *args)
    return grad


def foreach_on_scalable(operation: Any, grads: Sequence[Tensor], *args: Any) -> Any:
    """Run an in-place foreach operation on what each virtual gradient's contents let it scale."""
    own = [getattr(grad.contents_of(grad), "scalable", None) for grad in grads if isinstance(grad, VirtualGradient)]
    if any(each is None for each in own) or not all(map(is_scalar, args)):
        return NotImplemented
    # Apart, because a list of one dtype takes the fused way, and ours may be wider than their neighbours.
    for alike in (own, [grad for grad in grads if not isinstance(grad, VirtualGradient)]):
        if alike:
            operation(alike, *args)
    return None


def one_by_one(single: Callable[..., Any]) -> Callable[..., Any]:
    """Return a shortcut that runs a foreach operation on each gradient in turn, with one dense copy at a time."""

    def shortcut(operation: Any, grads: Sequence[Tensor], *args: Any, **kwargs: Any) -> Any:
        plain = [grad for grad in grads if not isinstance(grad, VirtualGradient)]
        others = iter((operation(plain, *args, **kwargs) if plain else None) or [None] * len(plain))
        results = [
            single(grad, *args, **kwargs) if isinstance(grad, VirtualGradient) else next(others) for grad in grads
        ]
        return results if operation is _compat.FOREACH_NORM else None

    return shortcut


def norm_of(grad: Tensor, ord: float = 2, dtype: torch.dtype | None = None) -> Any:
    return torch.linalg.vector_norm(grad, ord, dtype=dtype)


def foreach_norm_of(values_of: Callable[[Tensor, float], Tensor | None]) -> Callable[..., Any]:
    """Return a shortcut for `_foreach_norm`. `values_of(grad, ord)` may give a tensor with that gradient's norm."""

    def shortcut(operation: Any, grads: Sequence[Tensor], ord: float = 2, dtype: Any = None) -> Any:
        own = {place: values for place, grad in enumerate(grads) if (values := values_of(grad, ord)) is not None}
        norms: dict[int, Tensor] = {}
        if len(kinds := {(values.device, grads[place].dtype) for place, values in own.items()}) == 1:
            stacked = torch.stack(operation(list(own.values()), ord)).to(dtype or kinds.pop()[1])
            norms = dict(zip(own, stacked.unbind(), strict=True))
        rest = [grad for place, grad in enumerate(grads) if place not in norms]
        others = iter(one_by_one(norm_of)(operation, rest, ord, dtype))
        return [norms[place] if place in norms else next(others) for place in range(len(grads))]

    return shortcut
