"""A selection of whole columns, whose gradient is a thin ordinary product."""

import functools
import math
from bisect import bisect_left
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from memopt_core._compat import version
from memopt_core.distributed.shards import Shard, local
from memopt_core.gradients.selection import Gathered, Selector, add_each_expert
from memopt_core.kernels.layout import ColumnLayout
from memopt_core.kernels.reference.columns import selected_columns
from memopt_core.options import Group
from memopt_core.state.member import Member

_ALIGNMENT = 16  # tensor cores need rows of half-precision operands to be a multiple of this long


def padded_width(columns: int, dtype: torch.dtype) -> int:
    return columns if dtype.itemsize > 2 else -(-columns // _ALIGNMENT) * _ALIGNMENT


class Columns:
    """A `Selection` of columns along this axis of the weights. `round` numbers it among a run's selections."""

    def __init__(self, layout: ColumnLayout, shape: torch.Size, axis: int, round: int = 0) -> None:
        self.layout, self.shape, self.count, self.round = layout, shape, layout.count, round
        self._axis, self._device = axis, layout.columns.device
        self._side = axis - len(shape) + 2  # of the last two dimensions; negative for a convolution
        self._chosen = layout.columns.numel()
        self._padded: dict[torch.dtype, Tensor] = {}
        self._made_from = version(layout.columns), layout.columns.data_ptr()

    def fits(self, param: Tensor) -> bool:
        return local(param).shape == self.shape and param.device == self._device

    def is_same(self, other: Any) -> bool:
        return isinstance(other, Columns) and other.layout.columns is self.layout.columns

    def equals(self, other: Any) -> bool:
        return self._side == other._side and torch.equal(self.layout.columns, other.layout.columns)

    def is_intact(self) -> bool:
        return self._made_from == (version(self.layout.columns), self.layout.columns.data_ptr())

    def gathered(self, whole: Tensor, shard: Shard) -> Gathered:
        shape, axis, columns = whole.shape, self._axis, self.layout.columns.to(whole.device)
        layout = ColumnLayout(math.prod(shape[:axis]), shape[axis], self.layout.inner, columns)
        edges = [min(rank * shard.longest(shape[0]), shape[0]) for rank in range(shard.ranks + 1)]
        if self.layout.is_cut:  # this waits for the device, once in a round
            edges = torch.searchsorted(columns.cpu(), torch.tensor(edges, dtype=torch.int32, device="cpu")).tolist()
        bounds = [edge * layout.count // max(edges[-1], 1) for edge in edges]
        return Gathered(Columns(layout, shape, axis), bounds, bounds[shard.rank] if self.layout.is_cut else 0)

    def gather_add(self, out: Tensor, dense: Tensor) -> None:
        out.view(self.layout.thin_shape).add_(selected_columns(dense, self.layout))

    def scatter(self, values: Tensor, dense: Tensor) -> None:
        layout, columns, slots = self.layout, self.layout.columns, values.view(self.layout.thin_shape)
        if layout.is_cut:
            is_here = (columns >= layout.first_column) & (columns < layout.first_column + layout.width)
            columns, slots = columns[is_here] - layout.first_column, slots[:, is_here]
        dense.view(layout.outer, layout.width, layout.inner)[:, columns] = slots.to(dense.dtype)

    def narrows(self, side: int) -> bool:
        return side == self._side

    def narrowed(self, factor: Tensor, side: int) -> Tensor:
        if side != self._side:
            return factor
        if (padded := self._padded.get(factor.dtype)) is None:
            columns, padding = self.layout.columns, padded_width(self._chosen, factor.dtype) - self._chosen
            padded = self._padded[factor.dtype] = functional.pad(columns, (0, padding)) if padding else columns
        return factor.index_select(-1, padded)

    def add_product(self, out: Tensor, left: Tensor, right: Tensor, first_row: int = 0) -> None:
        if self._side:
            target, rows = out.view(-1, self._chosen), left.shape[1]
            target = target if target.shape[0] == rows else target[first_row : first_row + rows]
        else:
            target = out.view(-1, self._chosen, right.shape[1])[first_row // self.layout.width]
        if left.dtype is out.dtype:
            target.addmm_(left.t(), right)
        else:
            product, (rows, width) = left.t().mm(right), target.shape
            target.add_(product if product.shape == (rows, width) else product[:rows, :width])

    def add_grouped_product(self, out: Tensor, left: Tensor, right: Tensor, ends: Tensor) -> None:
        is_aligned = not any(factor.shape[1] * factor.itemsize % 16 for factor in (left, right))
        if not (is_aligned and hasattr(functional, "grouped_mm")):
            add_each_expert(self, out, left, right, ends)
            return
        target = out.view(len(ends), -1, self._chosen) if self._side else out.view(len(ends), self._chosen, -1)
        product = functional.grouped_mm(left.contiguous().T, right.contiguous(), offs=ends)
        is_used = (ends.diff(prepend=ends.new_zeros(1)) > 0)[:, None, None]  # an empty group's part may be unwritten
        target.add_(product[:, : target.shape[1], : target.shape[2]].where(is_used, 0))

    def add_embedding(self, out: Tensor, ids: Tensor, grads: Tensor, padding_idx: int | None) -> None:
        rows, columns = self.shape[0], self.layout.columns
        if padding_idx is not None:
            grads = grads.masked_fill((ids == padding_idx % rows)[:, None], 0)
        if self._side:
            out.view(rows, -1).index_add_(0, ids, grads.index_select(1, columns).to(out.dtype))
        else:  # tied to a layer that reads it the other way round
            places = torch.searchsorted(columns, ids.int()).clamp_(max=self._chosen - 1)
            chosen = grads.where((columns[places] == ids)[:, None], 0).to(out.dtype)
            out.view(self._chosen, -1).index_add_(0, places, chosen)


class ColumnsAndRows(Columns):
    """Columns of a matrix, and then whole `rows`, such as added tokens'. Where they cross, both have a slot."""

    def __init__(self, layout: ColumnLayout, shape: torch.Size, rows: Sequence[int], round: int = 0) -> None:
        super().__init__(layout, shape, 1, round)
        self._numbers, on_device = rows, torch.tensor(rows, dtype=torch.int32, device=self._device)
        self.rows = Columns(ColumnLayout(1, shape[0], shape[1], on_device), shape, 0)
        self.count += self.rows.count

    def gather_add(self, out: Tensor, dense: Tensor) -> None:
        super().gather_add(out[: self.layout.count], dense)
        self.rows.gather_add(out[self.layout.count :], dense)

    def scatter(self, values: Tensor, dense: Tensor) -> None:
        super().scatter(values[: self.layout.count], dense)
        self.rows.scatter(values[self.layout.count :], dense)

    def narrows(self, side: int) -> bool:
        return False

    def narrowed(self, factor: Tensor, side: int) -> Tensor:
        return factor

    def add_product(self, out: Tensor, left: Tensor, right: Tensor, first_row: int = 0) -> None:
        if self._chosen:
            super().add_product(out[: self.layout.count], left, super().narrowed(right, 1), first_row)
        here = slice(*(bisect_left(self._numbers, row) for row in (first_row, first_row + left.shape[1])))
        product = left.index_select(1, self.rows.layout.columns[here] - first_row).T @ right
        out[self.layout.count :].view(len(self._numbers), -1)[here].add_(product)

    def add_embedding(self, out: Tensor, ids: Tensor, grads: Tensor, padding_idx: int | None) -> None:
        if self._chosen:
            super().add_embedding(out[: self.layout.count], ids, grads, padding_idx)
        self.rows.add_embedding(out[self.layout.count :], ids, grads, padding_idx)


@functools.cache
def _all_columns(width: int, device: torch.device) -> Tensor:
    return torch.arange(width, dtype=torch.int32, device=device)


class EveryColumn(Selector[Columns]):
    """Selects everything, for a method that reads each gradient as rows of `width_of(member)` entries."""

    def __init__(self, width_of: Callable[[Member[Any]], int]) -> None:
        self._width_of = width_of

    def choose(self, member: Member[Any], step: int) -> Columns:
        weights, width = member.weights, self._width_of(member)
        layout = ColumnLayout(weights.numel() // width, width, 1, _all_columns(width, weights.device))
        return Columns(layout, weights.shape, weights.dim() - 1)

    def count(self, member: Member[Any]) -> int:
        return member.weights.numel()

    def row_length(self, member: Member[Any]) -> int:
        return self._width_of(member)

    def selects_all(self, member: Member[Any]) -> bool:
        return True

    def compact_obstacle(self, group: Group) -> str | None:
        return "it reads the whole gradient"
