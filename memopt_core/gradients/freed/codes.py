"""A gradient in int8: what it holds, and the `.grad` that shows it."""

import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from memopt_core import _compat
from memopt_core.distributed.averaging import average_
from memopt_core.gradients.freed.hooked import FreeingStore
from memopt_core.gradients.virtual import (
    VirtualGradient,
    aten,
    foreach_on,
    is_plain_addend,
    is_scalar,
    norm_of,
    one_by_one,
)
from memopt_core.kernels.interface import compute_dtype
from memopt_core.kernels.matrices import MatrixSum, runs_in
from memopt_core.kernels.noise import GRADIENT_STREAM, noise_key
from memopt_core.state.member import Member

_BAND_ENTRIES = 1 << 20


def code_bytes(entries: int, width: int) -> int:
    return entries + entries // width * runs_in(width) * torch.float32.itemsize


class Codes:
    """Rows of `width` codes, with a scale for each run. Scaling the gradient changes only the scales, and is exact."""

    def __init__(self, member: Member[Any], width: int, like: Tensor) -> None:
        """`like` has the shape and dtype of what the codes stand for."""
        param = member.param
        self._param, self.shape, self.dtype, self.device = weakref.ref(param), like.shape, like.dtype, param.device
        self.codes = torch.zeros(like.numel() // width, width, dtype=torch.int8, device=param.device)
        self._floor: float | None = None
        self._scales = torch.zeros(len(self.codes), runs_in(width), dtype=torch.float32, device=param.device)
        self._kernels = member.kernels
        self.begin_step(member)

    def begin_step(self, member: Member[Any]) -> None:
        """Key the rounding noise by the step and the additions within it, so that a resumed run repeats it."""
        self._key, self._additions = noise_key(member.options.seed, member.steps_taken + 1, member.index), 0

    def param(self) -> Tensor | None:
        return self._param()

    def current(self) -> "Codes":
        return self

    @property
    def scales(self) -> Tensor:
        if self._floor is not None:
            self.clamp_above(torch.inf)
        return self._scales

    def clamp_below(self, floor: float) -> None:
        """Defer a floor until torch sets the ceiling. Rounded against unclipped values, it would not hold."""
        self._floor = floor if self._floor is None else max(floor, self._floor)

    def clamp_above(self, ceiling: float) -> None:
        floor, self._floor = self._floor, None
        self.assign(self.dense().clamp_(floor, ceiling))

    def _bands(self) -> Iterator[slice]:
        rows = max(1, _BAND_ENTRIES * (1 if self.codes.is_cpu else 16) // self.codes.shape[1])
        return (slice(start, start + rows) for start in range(0, len(self.codes), rows))

    def _read(self, rows: slice) -> Tensor:
        return self._kernels.read_sum(MatrixSum(None, self.codes, self.scales), rows, slice(None))

    def _write(self, values: Tensor, rows: slice, keep: bool) -> None:
        if not keep:
            self.scales[rows] = 0
        matrix = MatrixSum(values, self.codes[rows], self.scales[rows], rows.start or 0)
        self._kernels.store_sums([matrix], [noise_key(self._key, self._additions, GRADIENT_STREAM)])

    def add(self, dense: Tensor, keep: bool = True) -> None:
        self._write(dense.detach().contiguous().view_as(self.codes), slice(None), keep)
        self._additions += 1

    def clear(self) -> None:
        self.scales.zero_()
        self._additions = 0

    def assign(self, dense: Tensor) -> None:
        self.add(dense, keep=False)

    def dense(self) -> Tensor:
        return self._read(slice(None)).to(self.dtype).view(self.shape)

    def norm(self, order: float) -> Any:
        norms = torch.stack([torch.linalg.vector_norm(self._read(rows), order) for rows in self._bands()])
        return norms.sum() if order == 0 else torch.linalg.vector_norm(norms, order)

    def average(self, group: Any) -> None:
        """Average over the ranks. Each rounds the mean with the same noise, however many additions it has made."""
        self._additions = -1
        for rows in self._bands():
            average_([band := self._read(rows)], group)
            self._write(band, rows, keep=False)
        self._additions = 1 << 20

    def as_matrix(self) -> MatrixSum:
        is_float64 = compute_dtype(self.dtype) == torch.float64
        return MatrixSum(self.codes, None, grad_scales=self.scales, is_float64=is_float64)


def _on_scales(operation: Any, grad: Any, *args: Any) -> Any:
    if (codes := QuantisedGradient.contents_of(grad)) is None or not all(map(is_scalar, args)):
        return NotImplemented
    operation(codes.scales, *args)
    return grad


def _zero(operation: Any, grad: Any) -> Any:
    if (codes := QuantisedGradient.contents_of(grad)) is None:
        return NotImplemented
    codes.clear()
    return grad


def _clamp(operation: Any, grad: Any, bound: float) -> Any:
    if (codes := QuantisedGradient.contents_of(grad)) is None:
        return NotImplemented
    (codes.clamp_below if operation is aten.clamp_min_.default else codes.clamp_above)(bound)
    return grad


def _add(operation: Any, grad: Any, other: Any, alpha: float = 1) -> Any:
    if (codes := QuantisedGradient.contents_of(grad)) is None or alpha != 1 or not is_plain_addend(grad, other):
        return NotImplemented
    codes.add(other)
    return grad


def _norm(operation: Any, grad: Any, ord: float = 2, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Any:
    if (codes := QuantisedGradient.contents_of(grad)) is None or dim or keepdim:
        return NotImplemented
    return codes.norm(ord).to(dtype or grad.dtype)


class QuantisedGradient(VirtualGradient):
    kind = "an int8 gradient"
    remedy = "Use a dense copy, such as grad.clone(), or set grad_storage='dense'."
    stores = FreeingStore.by_parameter
    shortcuts = {  # noqa: RUF012
        **dict.fromkeys((aten.mul_.Tensor, aten.mul_.Scalar, aten.div_.Tensor, aten.div_.Scalar), _on_scales),
        aten.zero_.default: _zero,
        **dict.fromkeys((aten.clamp_min_.default, aten.clamp_max_.default), _clamp),
        aten.add_.Tensor: _add,
        aten.linalg_vector_norm.default: _norm,
        _compat.FOREACH_NORM: one_by_one(norm_of),
        **dict.fromkeys(_compat.FOREACH_IN_PLACE, foreach_on("scales")),
        _compat.FOREACH_ZERO: one_by_one(Tensor.zero_),
        _compat.FOREACH_CLAMP_MIN: one_by_one(Tensor.clamp_min_),
        _compat.FOREACH_CLAMP_MAX: one_by_one(Tensor.clamp_max_),
    }
