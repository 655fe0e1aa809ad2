"""Block selection, and reading the selected entries."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from memopt_core.kernels.interface import SAME_SIZE_INTEGER
from memopt_core.kernels.layout import BlockLayout, BlockSelection
from memopt_core.kernels.triton.formats import load
from memopt_core.kernels.triton.runtime import launch, launch_tiles, slot_positions, tile_indices


@triton.jit
def _select(
    bits: tl.tensor, offsets: tl.tensor,
    numel: tl.tensor, total: tl.tensor, block_size: tl.tensor, per_block: tl.tensor,
    LARGEST: tl.constexpr, KEY: tl.constexpr, KEY_BITS: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    """Select within one block, which a program holds in registers, by finding its threshold bit by bit."""
    block = tl.program_id(0).to(tl.int64)
    places = tl.arange(0, WIDTH)
    valid = places < tl.minimum(numel - block * block_size, block_size).to(tl.int32)
    count = tl.minimum(total - block * per_block, per_block).to(tl.int32)
    top = tl.full((), (1 << KEY_BITS) - 1, KEY)
    keys = tl.load(bits + block * block_size + places, mask=valid, other=0).to(KEY) & top
    if LARGEST:
        keys = top - keys
    keys = tl.where(valid, keys, top)  # padding comes last, so it loses every tie

    threshold = tl.full((), 0, KEY)
    bit = tl.full((), 1 << (KEY_BITS - 1), KEY)
    for _ in range(KEY_BITS):
        trial = threshold | bit
        threshold = tl.where(tl.sum((keys < trial).to(tl.int32)) < count, trial, threshold)
        bit = bit >> 1

    below, tied = keys < threshold, keys == threshold
    taken = below | (tied & (tl.cumsum(tied.to(tl.int32), 0) <= count - tl.sum(below.to(tl.int32))))
    ranks = tl.cumsum(taken.to(tl.int32), 0) - 1
    tl.store(offsets + block * per_block + ranks, places.to(tl.int16), mask=taken)


def select_blocks(values: Tensor, layout: BlockLayout, largest: bool) -> BlockSelection:
    offsets = torch.empty(layout.count, dtype=torch.int16, device=values.device)
    size = values.element_size()
    width = max(32, triton.next_power_of_2(min(layout.block_size, layout.numel)))
    launch(
        _select,
        layout.blocks,
        values.view(SAME_SIZE_INTEGER[size]),
        offsets,
        layout.numel,
        layout.count,
        layout.block_size,
        layout.per_block,
        LARGEST=largest,
        KEY=tl.int64 if size == 8 else tl.int32,
        KEY_BITS=8 * size - 1,
        WIDTH=width,
        num_warps=min(16, max(1, width // 1024)),
    )
    return BlockSelection(layout, offsets)


@triton.jit
def _gather_add(
    out: tl.tensor, values: tl.tensor, offsets: tl.tensor,
    count: tl.tensor, block_size: tl.tensor, per_block: tl.tensor,
    TILE: tl.constexpr,
) -> None:  # fmt: skip
    slots = tile_indices(TILE)
    valid = slots < count
    positions = slot_positions(offsets, slots, valid, block_size, per_block)
    total = tl.load(out + slots, mask=valid) + load(values + positions, valid, out.dtype.element_ty)
    tl.store(out + slots, total, mask=valid)


def gather_add(out: Tensor, values: Tensor, selection: BlockSelection) -> None:
    layout = selection.layout
    arguments = (out, values, selection.offsets, layout.count, layout.block_size, layout.per_block)
    launch_tiles(_gather_add, layout.count, *arguments, writes=(out,))
