"""A selection of single entries from each block, and the ways from a layer's activations to their gradients."""

from typing import Any

import torch
from torch import Tensor

from memopt_core._compat import version
from memopt_core.gradients.selection import add_each_expert
from memopt_core.kernels import Kernels, is_reference
from memopt_core.kernels.layout import BlockSelection
from memopt_core.state import flat

# The highest density at which the sampled product is used. On a CPU it takes 0.1 of the tiled product's time at 1%, and
# 0.8 at 20% (benchmarks/sampled_product.py). The GPU's is estimated; in half precision, tensor cores should always win.
_SAMPLED_UP_TO = {
    ("cpu", torch.float32): 0.2,
    ("cpu", torch.bfloat16): 0.2,
    ("cpu", torch.float16): 0.2,
    ("cuda", torch.float32): 0.02,
}
_CPU_TILE_ENTRIES = 1 << 21
_GPU_TILE_ENTRIES = 1 << 26
_TILE_ROWS = 64  # cuBLAS takes much slower kernels for a slice that starts or ends elsewhere


def _add_band(
    kernels: Kernels, out: Tensor, left: Tensor, right: Tensor, selection: BlockSelection, first_row: int
) -> None:
    """Form these rows of the product, and gather from the blocks that they touch."""
    size, start = selection.layout.block_size, first_row * right.shape[1]
    stop = start + left.shape[1] * right.shape[1]
    slots, entries, part = selection.of_blocks(slice(start // size, -(-stop // size)))
    band = (left.T @ right).view(-1)
    if (entries.start, entries.stop) != (start, stop):  # the rest of those blocks comes with other bands
        band = torch.constant_pad_nd(band, (start - entries.start, entries.stop - stop))
    kernels.gather_add(out[slots], band, part)


def add_tiled_product(
    kernels: Kernels, out: Tensor, left: Tensor, right: Tensor, selection: BlockSelection, first_row: int = 0
) -> None:
    """Form `leftᵀ·right` a band of rows at a time, and gather from each."""
    width = right.shape[1]
    rows = max(1, (_CPU_TILE_ENTRIES if out.is_cpu else _GPU_TILE_ENTRIES) // width // _TILE_ROWS) * _TILE_ROWS
    for start in range(0, left.shape[1], rows):
        _add_band(kernels, out, left[:, start : start + rows], right, selection, first_row + start)


def add_product(
    kernels: Kernels, out: Tensor, left: Tensor, right: Tensor, selection: BlockSelection, first_row: int = 0
) -> None:
    """Add the selected entries of `leftᵀ·right`, whose rows start at `first_row`. Both have one row per token."""
    layout, start = selection.layout, first_row * right.shape[1]
    stop = start + left.shape[1] * right.shape[1]
    limit = 0.0 if is_reference(kernels) else _SAMPLED_UP_TO.get((out.device.type, left.dtype), 0.0)
    if layout.density > limit or start % layout.block_size or (stop % layout.block_size and stop < layout.numel):
        add_tiled_product(kernels, out, left, right, selection, first_row)
        return
    slots, _, part = selection.of_blocks(slice(start // layout.block_size, -(-stop // layout.block_size)))
    kernels.sampled_product(out[slots], left.contiguous(), right.contiguous(), part)


def add_embedding(
    kernels: Kernels, out: Tensor, ids: Tensor, grads: Tensor, padding_idx: int | None, selection: BlockSelection
) -> None:
    """Add the selected entries of an embedding's gradient, given one id and one row of `grads` per token."""
    rows = selection.layout.numel // grads.shape[1]
    if padding_idx is not None:
        ids = ids.masked_fill(ids == padding_idx % rows, rows)
    sorted_ids, order = ids.sort(stable=True)
    starts = torch.searchsorted(sorted_ids, torch.arange(rows + 1, device=ids.device, dtype=ids.dtype))
    kernels.sampled_row_sums(out, grads.contiguous(), order, starts, selection)


class BlockEntries:
    """A `Selection` of single entries. `is_new` says whether it replaces the one that the state holds."""

    def __init__(self, kernels: Kernels, blocks: BlockSelection, shape: torch.Size, is_new: bool = False) -> None:
        self.kernels, self.blocks, self.shape, self.count = kernels, blocks, shape, blocks.layout.count
        self.is_new = is_new
        self._made_from = version(blocks.offsets), blocks.offsets.data_ptr()

    def fits(self, param: Tensor) -> bool:
        return param.shape == self.shape and param.device == self.blocks.offsets.device

    def is_same(self, other: Any) -> bool:
        return isinstance(other, BlockEntries) and other.blocks.offsets is self.blocks.offsets

    def equals(self, other: Any) -> bool:
        return self.blocks.layout == other.blocks.layout and torch.equal(self.blocks.offsets, other.blocks.offsets)

    def is_intact(self) -> bool:
        return self._made_from == (version(self.blocks.offsets), self.blocks.offsets.data_ptr())

    def gather_add(self, out: Tensor, dense: Tensor) -> None:
        self.kernels.gather_add(out, flat(dense), self.blocks)

    def scatter(self, values: Tensor, dense: Tensor) -> None:
        dense.view(-1)[self.blocks.positions()] = values.to(dense.dtype)

    def narrows(self, side: int) -> bool:
        return False

    def narrowed(self, factor: Tensor, side: int) -> Tensor:
        return factor

    def add_product(self, out: Tensor, left: Tensor, right: Tensor, first_row: int = 0) -> None:
        add_product(self.kernels, out, left, right, self.blocks, first_row)

    def add_grouped_product(self, out: Tensor, left: Tensor, right: Tensor, ends: Tensor) -> None:
        add_each_expert(self, out, left, right, ends)

    def add_embedding(self, out: Tensor, ids: Tensor, grads: Tensor, padding_idx: int | None) -> None:
        add_embedding(self.kernels, out, ids, grads, padding_idx, self.blocks)
