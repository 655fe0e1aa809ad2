"""A selection of single entries from each block, and the ways from a layer's activations to their gradients."""

from typing import Any

import torch
from torch import Tensor

from memopt_core._compat import version
from memopt_core.kernels import Kernels, reference
from memopt_core.kernels.interface import AdamStep, SparseMoments
from memopt_core.kernels.layout import Selection
from memopt_core.state import flat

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


class BlockEntries:
    def __init__(self, kernels: Kernels, blocks: Selection, shape: torch.Size) -> None:
        self.kernels, self.blocks, self.shape, self.count = kernels, blocks, shape, blocks.layout.count
        self._made_from = version(blocks.offsets), blocks.offsets.data_ptr()

    def is_same(self, other: Any) -> bool:
        return isinstance(other, BlockEntries) and other.blocks.offsets is self.blocks.offsets

    def is_intact(self) -> bool:
        return self._made_from == (version(self.blocks.offsets), self.blocks.offsets.data_ptr())

    def gather_add(self, out: Tensor, dense: Tensor) -> None:
        self.kernels.gather_add(out, flat(dense), self.blocks)

    def scatter(self, values: Tensor, dense: Tensor) -> None:
        dense.view(-1)[self.blocks.positions()] = values.to(dense.dtype)

    def add_product(self, out: Tensor, left: Tensor, right: Tensor) -> None:
        add_product(self.kernels, out, left, right, self.blocks)

    def add_embedding(self, out: Tensor, ids: Tensor, grads: Tensor, padding_idx: int | None) -> None:
        add_embedding(self.kernels, out, ids, grads, padding_idx, self.blocks)

    def adamw(self, weights: Tensor, grad: Tensor, moments: SparseMoments, elapsed: int, step: AdamStep) -> None:
        self.kernels.sparse_adamw(weights, grad, self.blocks, moments, elapsed, step)
