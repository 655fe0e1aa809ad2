"""From a layer's input and output gradient to the selected entries of its weight gradient."""

import torch
from torch import Tensor

from memopt_core.kernels import Kernels, reference
from memopt_core.kernels.layout import Selection

# The highest density at which the sampled product is used. docs/compact-gradients.md gives the grounds.
_SAMPLED_UP_TO = {
    ("cpu", torch.float32): 0.2,
    ("cpu", torch.bfloat16): 0.2,
    ("cpu", torch.float16): 0.2,
    ("cuda", torch.float32): 0.02,
}
_CPU_TILE_ENTRIES = 1 << 21
_GPU_TILE_ENTRIES = 1 << 24


def add_tiled_product(kernels: Kernels, out: Tensor, left: Tensor, right: Tensor, selection: Selection) -> None:
    """Form `leftᵀ·right` a band of rows at a time, and gather from each."""
    layout, width = selection.layout, right.shape[1]
    blocks = (_CPU_TILE_ENTRIES if out.is_cpu else _GPU_TILE_ENTRIES) // layout.block_size
    for first in range(0, layout.blocks, blocks):
        slots, entries, part = selection.of_blocks(slice(first, first + blocks))
        first_row, skipped = divmod(entries.start, width)
        tile = left[:, first_row : -(-entries.stop // width)].T @ right
        kernels.gather_add(out[slots], tile.view(-1)[skipped : skipped + part.layout.numel], part)


def add_product(kernels: Kernels, out: Tensor, left: Tensor, right: Tensor, selection: Selection) -> None:
    """Add the selected entries of `leftᵀ·right`. Both have one row per token."""
    limit = 0.0 if kernels is reference else _SAMPLED_UP_TO.get((out.device.type, left.dtype), 0.0)
    if selection.layout.density <= limit:
        kernels.sampled_product(out, left.contiguous(), right.contiguous(), selection)
    else:
        add_tiled_product(kernels, out, left, right, selection)


def add_embedding(
    kernels: Kernels, out: Tensor, ids: Tensor, grads: Tensor, padding_idx: int | None, selection: Selection
) -> None:
    """Add the selected entries of an embedding's gradient, given one id and one row of `grads` per token."""
    rows = selection.layout.numel // grads.shape[1]
    if padding_idx is not None:
        ids = ids.masked_fill(ids == padding_idx % rows, rows)
    sorted_ids, order = ids.sort(stable=True)
    starts = torch.searchsorted(sorted_ids, torch.arange(rows + 1, device=ids.device, dtype=ids.dtype))
    kernels.sampled_row_sums(out, grads.contiguous(), order, starts, selection)
