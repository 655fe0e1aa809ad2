"""Block selection, and the selected entries of a tensor or of a layer's weight gradient.

Each entry of a gradient is summed by one lane, so no kernel needs atomics.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from memopt_core.kernels.interface import SAME_SIZE_INTEGER
from memopt_core.kernels.layout import BlockLayout, BlockSelection
from memopt_core.kernels.triton.formats import load
from memopt_core.kernels.triton.runtime import launch, launch_tiles, slot_positions, tile_indices

_SLOTS = 64
_TOKENS = 64
_TRANSPOSED_ENTRIES = 1 << 23  # about what a GPU's L2 cache holds


@triton.jit
def _select(
    bits: tl.tensor, offsets: tl.tensor,
    numel: tl.tensor, total: tl.tensor, block_size: tl.tensor, per_block: tl.tensor,
    LARGEST: tl.constexpr, SKIP_ZEROS: tl.constexpr, KEY: tl.constexpr, KEY_BITS: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    """Select within one block, which a program holds in registers, by finding its threshold bit by bit."""
    block = tl.program_id(0).to(tl.int64)
    places = tl.arange(0, WIDTH)
    valid = places < tl.minimum(numel - block * block_size, block_size).to(tl.int32)
    count = tl.minimum(total - block * per_block, per_block).to(tl.int32)
    top = tl.full((), (1 << KEY_BITS) - 1, KEY)
    keys = tl.load(bits + block * block_size + places, mask=valid, other=0).to(KEY) & top
    if SKIP_ZEROS:
        keys = (keys - 1) & top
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


def select_blocks(values: Tensor, layout: BlockLayout, largest: bool, skip_zeros: bool = False) -> BlockSelection:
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
        SKIP_ZEROS=skip_zeros,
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


@triton.jit(do_not_specialize=["count", "per_block"])
def _sampled_product(
    out: tl.tensor, left: tl.tensor, right: tl.tensor, offsets: tl.tensor,
    tokens: tl.tensor, width: tl.tensor, count: tl.tensor, block_size: tl.tensor, per_block: tl.tensor,
    SLOTS: tl.constexpr, TOKENS: tl.constexpr,
) -> None:  # fmt: skip
    """Add a dot product to each slot. `left` and `right` are features by tokens, so that it reads whole lines."""
    slots = tile_indices(SLOTS)
    valid = slots < count
    positions = slot_positions(offsets, slots, valid, block_size, per_block)
    rows, columns = left + positions // width * tokens, right + positions % width * tokens
    products = tl.zeros((SLOTS, TOKENS), tl.float32)
    for start in range(0, tokens, TOKENS):
        token = start + tl.arange(0, TOKENS)[None, :]
        present = valid[:, None] & (token < tokens)
        products += load(rows[:, None] + token, present, tl.float32) * load(
            columns[:, None] + token, present, tl.float32
        )
    tl.store(out + slots, tl.load(out + slots, mask=valid) + tl.sum(products, 1), mask=valid)


def sampled_product(out: Tensor, left: Tensor, right: Tensor, selection: BlockSelection) -> None:
    layout, width = selection.layout, right.shape[1]
    tokens = max(1, _TRANSPOSED_ENTRIES // (left.shape[1] + width) // _TOKENS) * _TOKENS
    for left_part, right_part in zip(left.split(tokens), right.split(tokens), strict=True):
        inputs = (left_part.T.contiguous(), right_part.T.contiguous(), selection.offsets)
        sizes = (len(left_part), width, layout.count, layout.block_size, layout.per_block)
        programs = triton.cdiv(layout.count, _SLOTS)
        launch(_sampled_product, programs, out, *inputs, *sizes, SLOTS=_SLOTS, TOKENS=_TOKENS, writes=(out,))


@triton.jit(do_not_specialize=["count", "per_block"])
def _sampled_row_sums(
    out: tl.tensor, grads: tl.tensor, order: tl.tensor, starts: tl.tensor, offsets: tl.tensor,
    width: tl.tensor, count: tl.tensor, block_size: tl.tensor, per_block: tl.tensor,
    TILE: tl.constexpr,
) -> None:  # fmt: skip
    slots = tile_indices(TILE)
    valid = slots < count
    positions = slot_positions(offsets, slots, valid, block_size, per_block)
    start = tl.load(starts + positions // width, mask=valid, other=0)
    uses = tl.load(starts + positions // width + 1, mask=valid, other=0) - start
    total = tl.zeros((TILE,), out.dtype.element_ty)
    for use in range(tl.max(uses)):
        token = tl.load(order + start + use, mask=use < uses, other=0)
        total += load(grads + token * width + positions % width, use < uses, out.dtype.element_ty)
    tl.store(out + slots, tl.load(out + slots, mask=valid) + total, mask=valid)


def sampled_row_sums(out: Tensor, grads: Tensor, order: Tensor, starts: Tensor, selection: BlockSelection) -> None:
    layout = selection.layout
    sizes = (grads.shape[1], layout.count, layout.block_size, layout.per_block)
    launch_tiles(_sampled_row_sums, layout.count, out, grads, order, starts, selection.offsets, *sizes, writes=(out,))
