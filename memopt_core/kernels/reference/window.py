"""Products with a window of sparse vectors, in float64."""

import torch
from torch import Tensor

from memopt_core.kernels.reference.chunks import chunks
from memopt_core.kernels.reference.rounding import rounded
from memopt_core.kernels.window import Window


def _row(window: Window, row: int) -> tuple[Tensor, Tensor]:
    """The positions and values of one row."""
    layout, device = window.layout, window.values.device
    if window.starts is None:
        slots = torch.arange(layout.count, device=device)
        blocks = slots // layout.per_block
        before = blocks * layout.per_block
        places = before * window.rows + row * (layout.count - before).clamp(max=layout.per_block) + slots - before
    else:
        starts = window.starts[row]
        blocks = torch.repeat_interleave(starts.diff())
        places = starts[0] + torch.arange(len(blocks), device=device)
    return blocks * layout.block_size + window.offsets[places], window.values[places].double()


def window_products(window: Window, row: int, used: int) -> Tensor:
    dense = window.values.new_zeros(window.layout.numel, dtype=torch.float64)
    positions, values = _row(window, row)
    dense[positions] = values
    return torch.stack([dense[positions] @ values for positions, values in (_row(window, r) for r in range(used))])


def add_combination(weights: Tensor, window: Window, first_row: int, factors: Tensor, decay: float, key: int) -> None:
    total = torch.zeros_like(weights, dtype=torch.float64)
    for row, factor in enumerate(factors, first_row):
        positions, values = _row(window, row)
        total[positions] += values * factor
    for part in chunks(len(weights)):
        weights[part] = rounded(weights[part].double() * decay + total[part], weights.dtype, key, part)


def add_rounded(total: Tensor, values: Tensor, key: int) -> None:
    for part in chunks(len(total)):
        total[part] = rounded(
            total[part].to(torch.promote_types(total.dtype, torch.float32)) + values[part], total.dtype, key, part
        )
