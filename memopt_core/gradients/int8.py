"""`grad_storage="int8"`: each gradient is added into int8 codes, with stochastic rounding, and freed."""

from collections.abc import Iterator, Sequence
from typing import Any, cast

import torch
from torch import Tensor

from memopt_core import _compat
from memopt_core.distributed.averaging import average_
from memopt_core.gradients.columns import Columns, ColumnsAndRows
from memopt_core.gradients.entries import Entries, held_by
from memopt_core.gradients.owners import OWNERS
from memopt_core.gradients.selected import SelectedStore
from memopt_core.gradients.selection import SelectedGradient
from memopt_core.gradients.store import NOT_UNDER_FSDP, Limits
from memopt_core.gradients.virtual import (
    VirtualGradient,
    aten,
    foreach_on_scalable,
    is_plain_addend,
    norm_of,
    on_scalable,
    one_by_one,
)
from memopt_core.kernels.adafactor import code_width
from memopt_core.kernels.matrices import MatrixSum, runs_in
from memopt_core.kernels.noise import GRADIENT_STREAM, noise_key
from memopt_core.kernels.reference.columns import selected_columns
from memopt_core.state.member import Member

_BAND_ENTRIES = 1 << 20


class Int8Entries(Entries):
    """Selected entries whose `values` are rows of int8 codes, with a scale for each run of a row.

    Scaling the gradient changes only the scales, and is exact.
    """

    selection: Columns

    def __init__(self, member: Member[Any], selection: Columns) -> None:
        self._kernels = member.kernels
        self._floor: float | None = None
        self._passing: Entries | None = None
        super().__init__(member.param, selection)
        self._key_noise(member)

    def _allocate(self, device: torch.device) -> None:
        width = code_width(*self.selection.layout.thin_shape[1:])
        self.values = torch.zeros(self.selection.count // width, width, dtype=torch.int8, device=device)
        self._scales = torch.zeros(len(self.values), runs_in(width), dtype=torch.float32, device=device)

    def _key_noise(self, member: Member[Any]) -> None:
        """Key the rounding noise by the step and the additions within it, so that a resumed run repeats it."""
        self._key, self._additions = noise_key(member.options.seed, member.steps_taken + 1, member.index), 0

    @property
    def scalable(self) -> Tensor:
        if self._floor is not None:
            self.clamp_above(torch.inf)
        return self._scales

    def as_gradient(self, like: Tensor) -> Tensor:
        return cast(Tensor, Int8Gradient(self, like))

    def as_matrix(self) -> MatrixSum:
        return MatrixSum(self.values, None, grad_scales=self.scalable, is_float64=self.dtype == torch.float64)

    def _bands(self) -> Iterator[slice]:
        rows = max(1, _BAND_ENTRIES * (1 if self.values.is_cpu else 16) // self.values.shape[1])
        return (slice(start, start + rows) for start in range(0, len(self.values), rows))

    def _read(self, rows: slice = slice(None)) -> Tensor:
        return self._kernels.read_sum(MatrixSum(None, self.values, self.scalable), rows, slice(None))

    def _add_rows(self, values: Tensor, rows: slice) -> None:
        matrix = MatrixSum(values, self.values[rows], self.scalable[rows], rows.start or 0)
        self._kernels.store_sums([matrix], [noise_key(self._key, self._additions, GRADIENT_STREAM)])

    def _add(self, thin: Tensor) -> None:
        self._add_rows(thin.detach().contiguous().view_as(self.values), slice(None))
        self._additions += 1

    def add_selected(self, dense: Tensor) -> None:
        layout = self.selection.layout
        self._add(
            dense if len(layout.columns) == layout.width and not layout.is_cut else selected_columns(dense, layout)
        )

    def assign(self, dense: Tensor) -> None:
        self.scalable.zero_()
        self.add_selected(dense)

    def dense(self) -> Tensor:
        dense = self.values.new_zeros(self.shape, dtype=self.dtype)
        self.selection.scatter(self._read(), dense)
        return dense

    def clear(self) -> None:
        self.scalable.zero_()
        self._additions, self._passing = 0, None
        self.note_cleared()

    def clamp_below(self, floor: float) -> None:
        """Defer a floor until torch sets the ceiling. Rounded against unclipped values, it would not hold."""
        self._floor = floor if self._floor is None else max(floor, self._floor)

    def clamp_above(self, ceiling: float) -> None:
        floor, self._floor = self._floor, None
        clamped = self._read().clamp_(floor, ceiling)
        self._scales.zero_()
        self._add(clamped)

    def norm(self, order: float) -> Any:
        norms = torch.stack([torch.linalg.vector_norm(self._read(rows), order) for rows in self._bands()])
        return norms.sum() if order == 0 else torch.linalg.vector_norm(norms, order)

    def average(self, group: Any) -> None:
        """Average over the ranks. Each rounds the mean with the same noise, however many additions it has made."""
        self._additions = -1
        for rows in self._bands():
            average_([band := self._read(rows)], group)
            self._scales[rows] = 0
            self._add_rows(band, rows)
        self._additions = 1 << 20

    def for_pass(self) -> Entries:
        """Return unrounded entries, so that all the products of one pass are rounded once."""
        param = self.param()
        assert param is not None
        self._passing = self._passing or Entries(param, self.selection)
        return self._passing

    def end_pass(self) -> None:
        if self._passing is not None:
            self._add(self._passing.values)
            self._passing = None

    def for_step(self) -> SelectedGradient[Any]:
        return SelectedGradient(self.values, self.selection, is_compact=True, scales=self.scalable)

    def end_step(self, member: Member[Any]) -> None:
        super().end_step(member)
        self._key_noise(member)


def _zero(operation: Any, grad: Any) -> Any:
    if (entries := Int8Gradient.contents_of(grad)) is None:
        return NotImplemented
    entries.clear()
    return grad


def _clamp(operation: Any, grad: Any, bound: float) -> Any:
    if (entries := Int8Gradient.contents_of(grad)) is None:
        return NotImplemented
    (entries.clamp_below if operation is aten.clamp_min_.default else entries.clamp_above)(bound)
    return grad


def _add(operation: Any, grad: Any, other: Any, alpha: float = 1) -> Any:
    if (entries := Int8Gradient.contents_of(grad)) is None or alpha != 1 or not is_plain_addend(grad, other):
        return NotImplemented
    entries.current().add_dense(other)
    return grad


def _norm(operation: Any, grad: Any, ord: float = 2, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Any:
    if (entries := Int8Gradient.contents_of(grad)) is None or ord < 0 or dim or keepdim or not len(entries.values):
        return NotImplemented
    return entries.norm(ord).to(dtype or grad.dtype)


class Int8Gradient(VirtualGradient):
    kind = "an int8 gradient"
    remedy = "Use a dense copy, such as grad.clone(), or set grad_storage='dense'."
    stores = OWNERS
    shortcuts = {  # noqa: RUF012
        **dict.fromkeys((aten.mul_.Tensor, aten.mul_.Scalar, aten.div_.Tensor, aten.div_.Scalar), on_scalable),
        aten.zero_.default: _zero,
        **dict.fromkeys((aten.clamp_min_.default, aten.clamp_max_.default), _clamp),
        aten.add_.Tensor: _add,
        aten.linalg_vector_norm.default: _norm,
        _compat.FOREACH_NORM: one_by_one(norm_of),
        **dict.fromkeys(_compat.FOREACH_IN_PLACE, foreach_on_scalable),
        _compat.FOREACH_ZERO: one_by_one(Tensor.zero_),
        _compat.FOREACH_CLAMP_MIN: one_by_one(Tensor.clamp_min_),
        _compat.FOREACH_CLAMP_MAX: one_by_one(Tensor.clamp_max_),
    }


class Int8Store(SelectedStore[Columns]):
    """Keeps the selected entries of each compressed parameter's gradient in int8."""

    storage, setting, frees = "int8", "grad_storage='int8'", True

    def watches(self, member: Member[Any]) -> bool:
        return member.compressed and member.param.numel() > 0

    @property
    def limits(self) -> Limits:
        return super().limits._replace(sharding=None if self.selector.spans_shards else NOT_UNDER_FSDP)

    def declared_gradient_bytes(self, member: Member[Any]) -> int:
        if not self.watches(member):
            return super().declared_gradient_bytes(member)
        count, width = self.selector.count(member), self.selector.row_length(member)
        return count + count // width * runs_in(width) * torch.float32.itemsize

    def _new_entries(self, param: Tensor) -> Entries:
        if isinstance(selection := self.choose(param), ColumnsAndRows):  # which make no rows of codes
            return Entries(param, selection)
        return Int8Entries(self.owner.checked_member(param), selection)

    def _average_entries(self, held: Sequence[Any], others: Sequence[Tensor]) -> None:
        super()._average_entries([each for each in held if not isinstance(each, Int8Entries)], others)
        for entries in (each for each in held if isinstance(each, Int8Entries)):
            entries.average(self.owner.process_group)

    def applied(self, member: Member[Any]) -> Tensor:
        return super().applied(member) if held_by(member.param) is None else member.grad
