"""Reading and writing some columns of a tensor, in the thin shape of a `ColumnLayout`."""

import torch
from torch import Tensor

from memopt_core.kernels.layout import ColumnLayout, LowBits, chunks
from memopt_core.kernels.reference.rounding import noise_bits, rounded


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


def _unpacked(low: LowBits) -> Tensor:
    """Return what each slot's low bits add to its weight's bits in fp32."""
    shifts = torch.arange(32 - low.bits, 23, -low.bits, dtype=torch.int32, device=low.packed.device)
    return (low.packed.view(-1, 1).int() << shifts >> (32 - low.bits) << (16 - low.bits)).view(-1)


def _pack_into(low: LowBits, fp32_bits: Tensor) -> None:
    shifts = torch.arange(0, 8, low.bits, dtype=torch.int32, device=low.packed.device)
    fields = (fp32_bits >> (16 - low.bits) & (2**low.bits - 1)).view(-1, len(shifts))
    low.packed.view(-1).copy_((fields << shifts).sum(1))


def add_to_columns(
    weights: Tensor,
    layout: ColumnLayout,
    update: Tensor,
    lr: float,
    decay: Tensor | float,
    key: int,
    low: LowBits | None = None,
) -> None:
    """`weights ← decay·weights - lr·update` in the selected columns of the flat `weights`.

    A tensor `decay` has an entry for each of the equal runs that the slots fall into.
    """
    changes, fine = update.reshape(-1), None if low is None else _unpacked(low)
    for part in chunks(layout.count if len(weights) else 0, beside=weights):
        positions, is_here = slot_positions(layout, part)
        safe, factor = positions.where(is_here, 0), decay
        if isinstance(decay, Tensor):
            factor = decay[torch.arange(part.start, part.stop, device=decay.device) // (layout.count // len(decay))]
        values = weights[safe].to(update.dtype)
        if fine is not None:
            values = (values.view(torch.int32) + fine[part].where(values != 0, 0)).view(torch.float32)
        values = values * factor - lr * changes[part]
        if fine is not None and low is not None:
            noise = (noise_bits(key, positions + layout.origin) & 0xFFFF).int() >> low.bits
            fine[part] = (values.view(torch.int32) + noise).masked_fill_(values.isnan(), 0x7FC00000)
            values = ((fine[part] + 0x8000) & -0x10000).view(torch.float32)  # the nearest bf16 value
        kept = is_here if layout.is_cut else slice(None)  # a mask waits for the device
        weights[safe[kept]] = rounded(values, weights.dtype, key, positions + layout.origin)[kept]
    if fine is not None and low is not None and len(weights):
        _pack_into(low, fine)
