"""Block selection, and the selected entries of a tensor or of a layer's weight gradient.

To select, a block is dealt into at least `count` lanes. The `count`-th smallest of the lanes' minima bounds the
block's `count`-th smallest key, and hardly more than `count` keys pass that bound. So the block is read
twice with vector instructions, and the exact search runs on a few candidates.

An entry of a gradient is a scalar product over tokens, but activations are stored token by token. So a few tokens at a
time are transposed into panels that stay in cache, and no transposed copy of either input ever exists.
"""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from memopt_core.kernels.cpu.formats import load
from memopt_core.kernels.cpu.intrinsics import (
    DOT_LENGTH,
    MASK_LANES,
    SIDE,
    at,
    count_bits,
    dot,
    lowest_bit,
    mask_at_most,
    transpose_square,
)
from memopt_core.kernels.cpu.runtime import Array, Kernel, ceil, inline, launch, part_range, serial
from memopt_core.kernels.interface import SAME_SIZE_INTEGER
from memopt_core.kernels.layout import BlockLayout, BlockSelection

_LANES_PER_SELECTED = 2
_PANEL = 256  # features
_STAGED_TOKENS = 16  # a cache line of the panel


@inline
def _whole_masks(size: int) -> Any:
    return ceil(size, MASK_LANES) * MASK_LANES


@inline
def _count_at_most(keys: Array, size: int, bound: int) -> int:
    total = 0
    for start in range(0, size, MASK_LANES):
        total += count_bits(mask_at_most(at(keys, start), bound))
    return total


@serial
def _threshold(keys: Array, size: int, count: int) -> int:
    """Find a bound that exactly `count` keys meet or, where ties forbid that, the least that more keys meet."""
    padded = _whole_masks(size)
    low = high = int(keys[0])
    for index in range(size):
        low, high = min(low, keys[index]), max(high, keys[index])
    for index in range(size, padded):
        keys[index] = high  # never counted, since every bound tried is below it
    while low < high:
        middle = low + (high - low) // 2
        found = _count_at_most(keys, padded, middle)
        if found == count:
            return middle
        low, high = (low, middle) if found > count else (middle + 1, high)
    return high


@serial
def _select_block(bits: Array, out: Array, flip: Any, shift: Any, keys: Array, short: Array, places: Array) -> None:
    size, count = len(bits), len(out)
    magnitude = bits.dtype.type(np.iinfo(bits.dtype).max)
    for index in range(size):
        keys[index] = (bits.dtype.type((bits[index] & magnitude) - shift) & magnitude) ^ flip
    lanes = min(size, _whole_masks(_LANES_PER_SELECTED * count))
    for lane in range(lanes):
        short[lane] = keys[lane]
    for start in range(lanes, size - lanes + 1, lanes):
        for lane in range(lanes):
            short[lane] = min(short[lane], keys[np.uintp(start + lane)])
    bound = _threshold(short, lanes, count)

    candidates = 0
    for start in range(0, size, 2 * MASK_LANES):
        mask = mask_at_most(at(keys, start), bound) | mask_at_most(at(keys, start + MASK_LANES), bound) << MASK_LANES
        if size - start < 2 * MASK_LANES:
            mask &= (1 << (size - start)) - 1
        while mask:
            place = np.uintp(start + lowest_bit(mask))
            places[np.uintp(candidates)], short[np.uintp(candidates)] = place, keys[place]
            candidates += 1
            mask &= mask - 1

    threshold = _threshold(short, candidates, count)
    ties_wanted = count
    for index in range(candidates):
        ties_wanted -= short[index] < threshold
    taken = 0
    for index in range(candidates):
        tie_taken = (short[index] == threshold) & (ties_wanted > 0)
        places[np.uintp(taken)] = places[index]
        taken += (short[index] < threshold) | tie_taken
        ties_wanted -= tie_taken
    for index in range(count):
        out[index] = places[index]


@Kernel
def _select(
    part: int,
    parts: int,
    blocks: int,
    bits: Array,
    offsets: Array,
    block_size: int,
    per_block: int,
    largest: bool,
    skip_zeros: bool,
) -> None:
    room = block_size + 2 * MASK_LANES
    keys, short, places = np.empty(room, bits.dtype), np.empty(room, bits.dtype), np.empty(room, np.int16)
    flip = bits.dtype.type(np.iinfo(bits.dtype).max if largest else 0)
    for block in range(*part_range(part, parts, blocks)):
        values = bits[block * block_size : (block + 1) * block_size]
        _select_block(
            values,
            offsets[block * per_block : (block + 1) * per_block],
            flip,
            bits.dtype.type(skip_zeros),
            keys,
            short,
            places,
        )


def select_blocks(values: Tensor, layout: BlockLayout, largest: bool, skip_zeros: bool = False) -> BlockSelection:
    offsets = torch.empty(layout.count, dtype=torch.int16, device=values.device)
    bits = values.view(SAME_SIZE_INTEGER[values.element_size()])
    launch(
        _select, layout.numel, layout.blocks, bits, offsets, layout.block_size, layout.per_block, largest, skip_zeros
    )
    return BlockSelection(layout, offsets)


@Kernel
def _gather_add(
    part: int, parts: int, blocks: int, out: Array, values: Array, offsets: Array, block_size: int, per_block: int
) -> None:
    for block in range(*part_range(part, parts, blocks)):
        for slot in range(block * per_block, min((block + 1) * per_block, len(out))):
            out[slot] += load(values, block * block_size + offsets[slot])


def gather_add(out: Tensor, values: Tensor, selection: BlockSelection) -> None:
    layout = selection.layout
    arguments = (layout.blocks, out, values, selection.offsets, layout.block_size, layout.per_block)
    launch(_gather_add, layout.count, *arguments, writes=(out,))


@inline
def _first_slot(position: int, offsets: Array, block_size: int, per_block: int) -> int:
    """Return the first slot at or after `position`."""
    block = position // block_size
    low, high = min(block * per_block, len(offsets)), min((block + 1) * per_block, len(offsets))
    while low < high:
        middle = (low + high) >> 1
        low, high = (middle + 1, high) if offsets[middle] < position - block * block_size else (low, middle)
    return low


@serial
def _index_rows(
    first: int, last: int, width: int, offsets: Array, block_size: int, per_block: int, ends: Array, columns: Array
) -> None:
    slot = _first_slot(first * width, offsets, block_size, per_block)
    for row in range(first, last):
        end = _first_slot((row + 1) * width, offsets, block_size, per_block)
        for index in range(slot, end):
            columns[index] = index // per_block * block_size + offsets[index] - row * width
        ends[row + 1] = slot = end


@serial
def _pack(source: Array, width: int, token: int, feature: int, stage: Array, panel: Array, start: int) -> None:
    """Transpose `DOT_LENGTH` tokens of up to `_PANEL` features into fp32, with zeros past the last token."""
    features = min(_PANEL, width - feature)
    staged = len(stage) // _PANEL  # not a constant, or LLVM would unroll this into megabytes
    for first in range(0, DOT_LENGTH, staged):
        for row in range(staged):
            origin = (token + first + row) * width + feature
            if origin < len(source):
                for index in range(features):
                    stage[np.uintp(row * _PANEL + index)] = load(source, origin + index)
            else:
                for index in range(features):
                    stage[np.uintp(row * _PANEL + index)] = 0
        for column in range(0, features, SIDE):
            for row in range(0, staged, SIDE):
                target = start + column * DOT_LENGTH + first + row
                transpose_square(at(stage, row * _PANEL + column), _PANEL, at(panel, target), DOT_LENGTH)


@serial
def _add_rows(
    first: int, last: int,
    out: Array, left: Array, token: int, packed: Array,
    ends: Array, columns: Array, stage: Array, panel: Array,
) -> None:  # fmt: skip
    for first_row in range(first, last, _PANEL):
        _pack(left, len(ends) - 1, token, first_row, stage, panel, np.intp(0))
        for row in range(first_row, min(first_row + _PANEL, last)):
            for slot in range(ends[row], ends[row + 1]):
                column = np.int64(columns[np.uintp(slot)])
                out[np.uintp(slot)] += dot(at(panel, (row - first_row) * DOT_LENGTH), at(packed, column * DOT_LENGTH))


@Kernel
def _sampled_product(
    number: int, parts: int,
    out: Array, left: Array, right: Array, width: int,
    offsets: Array, block_size: int, per_block: int,
    ends: Array, columns: Array, packed: Array, stages: Array, panels: Array,
) -> None:  # fmt: skip
    """The first round finds each slot's row and column. Then, for each few tokens, one packs and one multiplies."""
    phase, part = number // parts - 1, number % parts
    (first, last), token = part_range(part, parts, len(ends) - 1), phase // 2 * DOT_LENGTH
    if phase < 0:
        _index_rows(first, last, width, offsets, block_size, per_block, ends, columns)
    elif phase % 2 == 0:
        for panel in range(*part_range(part, parts, ceil(width, _PANEL))):
            _pack(right, width, token, panel * _PANEL, stages[part], packed, panel * _PANEL * DOT_LENGTH)
    else:
        _add_rows(first, last, out, left, token, packed, ends, columns, stages[part], panels[part])


def sampled_product(out: Tensor, left: Tensor, right: Tensor, selection: BlockSelection) -> None:
    layout, height, width, threads = selection.layout, left.shape[1], right.shape[1], torch.get_num_threads()
    # torch aligns these to cache lines, which NumPy does not.
    index = (out.new_zeros(height + 1, dtype=torch.int64), out.new_empty(layout.count, dtype=torch.int32))
    packed = out.new_empty((width + SIDE) * DOT_LENGTH)
    scratch = (out.new_empty(threads, _STAGED_TOKENS * _PANEL), out.new_empty(threads, _PANEL * DOT_LENGTH))
    inputs = (left.view(-1), right.view(-1), width, selection.offsets, layout.block_size, layout.per_block)
    rounds = 1 + 2 * math.ceil(len(left) / DOT_LENGTH)
    launch(_sampled_product, layout.numel, out, *inputs, *index, packed, *scratch, rounds=rounds, writes=(out,))


@Kernel
def _sampled_row_sums(
    part: int, parts: int,
    out: Array, grads: Array, width: int, order: Array, starts: Array,
    offsets: Array, block_size: int, per_block: int,
) -> None:  # fmt: skip
    for row in range(*part_range(part, parts, len(starts) - 1)):
        if starts[row] == starts[row + 1]:
            continue
        first_slot = _first_slot(row * width, offsets, block_size, per_block)
        for slot in range(first_slot, _first_slot((row + 1) * width, offsets, block_size, per_block)):
            column = slot // per_block * block_size + offsets[slot] - row * width
            total = out.dtype.type(0)
            for place in range(starts[row], starts[row + 1]):
                total += load(grads, order[place] * width + column)
            out[slot] += total


def sampled_row_sums(out: Tensor, grads: Tensor, order: Tensor, starts: Tensor, selection: BlockSelection) -> None:
    layout = selection.layout
    inputs = (grads.view(-1), grads.shape[1], order, starts, selection.offsets, layout.block_size, layout.per_block)
    launch(_sampled_row_sums, grads.numel(), out, *inputs, writes=(out,))
