"""Reading and writing some columns of a tensor, in the thin shape of a `ColumnLayout`."""

import torch
from torch import Tensor

from memopt_core.kernels.layout import ColumnLayout, chunks
from memopt_core.kernels.reference.rounding import rounded


def selected_columns(dense: Tensor, layout: ColumnLayout) -> Tensor:
    """Return a thin copy of the selected columns, with zeros for those of other shards."""
    if not layout.width:
        return dense.new_zeros(layout.thin_shape)
    whole, columns = dense.detach().reshape(layout.outer, layout.width, layout.inner), layout.columns
    if not layout.is_cut:
        return whole.index_select(1, columns)
    own = (columns - layout.first_column).clamp(0, layout.width - 1)
    return whole.index_select(1, own).masked_fill_((own + layout.first_column != columns)[:, None], 0)


def slot_positions(layout: ColumnLayout, part: slice) -> tuple[Tensor, Tensor]:
    """Return where these slots lie in the flat shard, and which of them it holds."""
    slots, chosen = torch.arange(part.start, part.stop, device=layout.columns.device), len(layout.columns)
    column = layout.columns[slots // layout.inner % chosen] - layout.first_column
    positions = (slots // (layout.inner * chosen) * layout.width + column) * layout.inner + slots % layout.inner
    return positions, (column >= 0) & (column < layout.width)


def store_slots(buffer: Tensor, values: Tensor, layout: ColumnLayout, key: int, high: bool) -> None:
    """Copy `values`. A half-precision buffer has an entry for each slot, which rounds by its weight's noise."""
    if buffer.itemsize > 2:
        buffer.copy_(values)
        return
    for part in chunks(layout.count, beside=buffer):
        where = slot_positions(layout, part)[0] + layout.origin
        buffer.view(-1)[part] = rounded(values.view(-1)[part], buffer.dtype, key, where, high)


def add_to_columns(weights: Tensor, layout: ColumnLayout, update: Tensor, lr: float, decay: float, key: int) -> None:
    """`weights ← decay·weights - lr·update` in the selected columns of the flat `weights`."""
    changes = update.reshape(-1)
    for part in chunks(layout.count if len(weights) else 0, beside=weights):
        positions, is_here = slot_positions(layout, part)
        safe = positions.where(is_here, 0)
        updated = weights[safe].to(update.dtype) * decay - lr * changes[part]
        kept = is_here if layout.is_cut else slice(None)  # a mask waits for the device
        weights[safe[kept]] = rounded(updated, weights.dtype, key, positions + layout.origin)[kept]
