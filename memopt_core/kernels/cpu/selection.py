"""Block selection, and reading the selected entries.

A block is dealt into at least `count` lanes. The `count`-th smallest of the lanes' minima bounds the
block's `count`-th smallest key, and hardly more than `count` keys pass that bound. So the block is read
twice with vector instructions, and the exact search runs on a few candidates.
"""

from typing import Any

import numpy as np
import torch
from numba import prange
from torch import Tensor

from memopt_core.kernels.cpu.formats import load
from memopt_core.kernels.cpu.intrinsics import MASK_LANES, count_bits, lowest_bit, mask_at_most
from memopt_core.kernels.cpu.runtime import Array, inline, launch, parallel, part_range, serial
from memopt_core.kernels.interface import SAME_SIZE_INTEGER
from memopt_core.kernels.layout import BlockLayout, BlockSelection

_LANES_PER_SELECTED = 2


@inline
def _whole_masks(size: int) -> int:
    return (size + MASK_LANES - 1) // MASK_LANES * MASK_LANES


@inline
def _count_at_most(keys: Array, size: int, bound: int) -> int:
    total = 0
    for start in range(0, size, MASK_LANES):
        total += count_bits(mask_at_most(keys, start, bound))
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
def _select_block(bits: Array, out: Array, flip: Any, keys: Array, short: Array, places: Array) -> None:
    size, count = len(bits), len(out)
    magnitude = bits.dtype.type(np.iinfo(bits.dtype).max)
    for index in range(size):
        keys[index] = (bits[index] & magnitude) ^ flip
    lanes = min(size, _whole_masks(_LANES_PER_SELECTED * count))
    for lane in range(lanes):
        short[lane] = keys[lane]
    for start in range(lanes, size - lanes + 1, lanes):
        for lane in range(lanes):
            short[lane] = min(short[lane], keys[np.uintp(start + lane)])
    bound = _threshold(short, lanes, count)

    candidates = 0
    for start in range(0, size, 2 * MASK_LANES):
        mask = mask_at_most(keys, start, bound) | mask_at_most(keys, start + MASK_LANES, bound) << MASK_LANES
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


@serial
def _select_range(
    first: int, last: int, bits: Array, offsets: Array, block_size: int, per_block: int, largest: bool
) -> None:
    room = block_size + 2 * MASK_LANES
    keys, short, places = np.empty(room, bits.dtype), np.empty(room, bits.dtype), np.empty(room, np.int16)
    flip = bits.dtype.type(np.iinfo(bits.dtype).max if largest else 0)
    for block in range(first, last):
        values = bits[block * block_size : (block + 1) * block_size]
        _select_block(values, offsets[block * per_block : (block + 1) * per_block], flip, keys, short, places)


@parallel
def _select(
    parts: int, blocks: int, bits: Array, offsets: Array, block_size: int, per_block: int, largest: bool
) -> None:
    for part in prange(parts):
        first, last = part_range(part, parts, blocks)
        _select_range(first, last, bits, offsets, block_size, per_block, largest)


def select_blocks(values: Tensor, layout: BlockLayout, largest: bool) -> BlockSelection:
    offsets = torch.empty(layout.count, dtype=torch.int16, device=values.device)
    bits = values.view(SAME_SIZE_INTEGER[values.element_size()])
    launch(_select, layout.numel, layout.blocks, bits, offsets, layout.block_size, layout.per_block, largest)
    return BlockSelection(layout, offsets)


@parallel
def _gather_add(
    parts: int, blocks: int, out: Array, values: Array, offsets: Array, block_size: int, per_block: int
) -> None:
    for part in prange(parts):
        first, last = part_range(part, parts, blocks)
        for block in range(first, last):
            for slot in range(block * per_block, min((block + 1) * per_block, len(out))):
                out[slot] += load(values, block * block_size + offsets[slot])


def gather_add(out: Tensor, values: Tensor, selection: BlockSelection) -> None:
    layout = selection.layout
    arguments = (layout.blocks, out, values, selection.offsets, layout.block_size, layout.per_block)
    launch(_gather_add, layout.count, *arguments, writes=(out,))
