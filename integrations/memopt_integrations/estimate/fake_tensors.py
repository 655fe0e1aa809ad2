"""Running a model on torch's fake tensors, and counting the memory that real ones would take."""

import weakref
from collections.abc import Callable, Hashable
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from memopt_core._compat import DispatchMode, FakeTensor, FakeTensorMode, fake_like, tree_leaves, writes_in_place
from memopt_core.binding import Overrides
from memopt_integrations.base.model import copy_with_tensors

_MOST_REAL_ENTRIES = 1 << 22
_MOST_COUNTER_BYTES = 4096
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


def _replayed(operation: Any, inputs: list[Tensor], args: Any, kwargs: dict[str, Any]) -> Any:
    """Run an operation on the fake `inputs`, or copy the layout of its result from the last call like this one.

    That is several times as fast as torch's own cache.
    """
    try:
        key = operation, _key(args), _key(tuple(kwargs.items()))
    except _Unrepeatable:
        return operation(*args, **kwargs)
    if key in _RESULTS:
        return _remade(_RESULTS[key], inputs)
    layouts, result = list(map(_layout, inputs)), operation(*args, **kwargs)
    with suppress(_Unrepeatable):
        if layouts == list(map(_layout, inputs)) and operation.namespace == "aten":  # memopt's own have side effects
            _RESULTS[key] = _described(result, inputs)
    return result


def _tensors(values: Any) -> list[Tensor]:
    return [value for value in tree_leaves(values) if isinstance(value, Tensor)]


def _is_cheap(tensor: Tensor) -> bool:
    return tensor.numel() <= (1 if tensor.is_floating_point() else _MOST_REAL_ENTRIES)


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

    def copy_of(self, model: nn.Module) -> Any:
        """Copy a meta model to a fake one on the CPU, where autocast and the choice of attention work."""
        return copy_with_tensors(model, self._fake_like)

    def _fake_like(self, tensor: Tensor) -> Tensor:
        with self._fake_mode:
            return torch.empty(tensor.shape, dtype=tensor.dtype)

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
            return _replayed(operation, inputs, args, kwargs)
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
                # A method makes its counters at other moments in a deeper model, which would look like growth.
                if storage.nbytes() > _MOST_COUNTER_BYTES or any(tensor.dim() > 1 for tensor in outputs):
                    kind = operation, *(tensor.shape for tensor in (*inputs, *outputs))
                    self.peaks[kind] = max(self.peaks.get(kind, 0), self._in_use)
        return result


def _attention(plain: Callable[..., Tensor], query: Tensor, key: Tensor, *args: Any, **options: Any) -> Tensor:
    """CUDA's fused kernels do dropout themselves, but share key heads only in half precision."""
    is_half = query.element_size() == 2 or torch.is_autocast_enabled("cpu")
    if options.get("enable_gqa") and query.shape[-3] != key.shape[-3] and not is_half:
        with sdpa_kernel(SDPBackend.MATH):
            return plain(query, key, *args, **options)
    if torch.backends.cuda.flash_sdp_enabled():  # a method that needs second derivatives turns it off
        options.pop("dropout_p", None)
    return plain(query, key, *args, **options)


def _dropout(
    plain: Callable[..., Tensor], input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False
) -> Tensor:
    """CUDA keeps a mask of bytes, and a CPU one of floats."""
    is_fused = training and 0 < p < 1 and not inplace
    return torch.native_dropout(input, p, True)[0] if is_fused else plain(input, p, training, inplace)


def _widened(plain: Callable[..., Tensor], input: Any, *args: Any, **options: Any) -> Tensor:
    """CUDA's autocast runs these in fp32."""
    if not torch.is_autocast_enabled("cpu"):
        return plain(input, *args, **options)
    wide = [each.float() if torch.is_tensor(each) and each.is_floating_point() else each for each in (input, *args)]
    return plain(*wide, **options)


def like_cuda() -> Overrides:
    """Patch torch to keep the tensors that CUDA would, since a CPU build cannot trace fake CUDA tensors.

    A torch function mode would not do: it is off while checkpointing recomputes.
    """
    overrides = Overrides().add(functional, "scaled_dot_product_attention", _attention)
    overrides.add(functional, "dropout", _dropout)
    for home, name in ((functional, "layer_norm"), (functional, "softmax"), (torch, "pow")):
        overrides.add(home, name, _widened)
    return overrides


def _groups_in_the_batch(
    plain: Callable[..., Tensor], input: Tensor, weight: Tensor, bias: Tensor | None = None,
    stride: Any = 1, padding: Any = 0, dilation: Any = 1, groups: int = 1,
) -> Tensor:  # fmt: skip
    if groups == 1 or input.dim() != weight.dim():
        return plain(input, weight, bias, stride, padding, dilation, groups)
    outputs, rows = len(weight) // groups, input.unflatten(1, (groups, -1)).flatten(0, 1)
    result = plain(rows, weight[:outputs], None if bias is None else bias[:outputs], stride, padding, dilation)
    return result.view(len(input), -1, *result.shape[2:])


def without_groups() -> Overrides:
    """Patch torch to run a convolution's groups as one, which gives tensors of the same sizes.

    torch takes the second derivative one group at a time, which would take minutes to trace.
    """
    return Overrides().add(functional, "conv1d", _groups_in_the_batch).add(functional, "conv2d", _groups_in_the_batch)
