"""Products with a window of sparse vectors, in float64."""

import torch
from torch import Tensor

from memopt_core.kernels.layout import Window, chunks
from memopt_core.kernels.reference.rounding import rounded


def _rows(window: Window, rows: slice) -> tuple[Tensor, Tensor]:
    """Return the positions and values of some rows, padded with zeros to one length."""
    layout, device = window.layout, window.values.device
    numbers = torch.arange(rows.start, rows.stop, device=device)[:, None]
    if window.starts is None:
        slots = torch.arange(layout.count, device=device)
        blocks = slots // layout.per_block
        before = blocks * layout.per_block
        places = before * window.rows + numbers * (layout.count - before).clamp(max=layout.per_block) + slots - before
        return blocks * layout.block_size + window.offsets[places], window.values[places].double()
    starts = window.starts[rows]
    places = starts[:, :1] + torch.arange(_longest(window), device=device)
    is_own = places < starts[:, -1:]
    blocks, places = torch.searchsorted(starts, places, right=True) - 1, places.where(is_own, 0)
    positions = blocks * layout.block_size + window.offsets[places]
    return positions.where(is_own, 0), window.values[places].double().where(is_own, 0)


def _longest(window: Window) -> int:
    return window.layout.count if window.starts is None else min(window.layout.numel, len(window.values) // window.rows)


def window_products(window: Window, row: int, used: int) -> Tensor:
    positions, values = _rows(window, slice(row, row + 1))
    dense = values.new_zeros(window.layout.numel).index_add_(0, positions[0], values[0])
    parts = (_rows(window, rows) for rows in chunks(used, _longest(window), beside=dense))
    return torch.cat([(dense[positions] * values).sum(1) for positions, values in parts])


def add_combination(weights: Tensor, window: Window, first_row: int, factors: Tensor, decay: float, key: int) -> None:
    total = torch.zeros_like(weights, dtype=torch.float64)
    for rows in chunks(len(factors), _longest(window), beside=total):
        positions, values = _rows(window, slice(first_row + rows.start, first_row + rows.stop))
        # Unlike `index_add_`, this sums in a fixed order on a GPU too.
        total.index_put_((positions.flatten(),), (values * factors[rows, None]).flatten(), accumulate=True)
    for part in chunks(len(weights), beside=weights):
        weights[part] = rounded(weights[part].double() * decay + total[part], weights.dtype, key, part)


def add_rounded(total: Tensor, values: Tensor, key: int) -> None:
    for part in chunks(len(total), beside=total):
        total[part] = rounded(
            total[part].to(torch.promote_types(total.dtype, torch.float32)) + values[part], total.dtype, key, part
        )
