"""Products with a window of sparse vectors, in float64. One block at a time is dense, in the L1 cache."""

from typing import Any

import numpy as np
import torch
from numba import float64
from torch import Tensor

from memopt_core.kernels.cpu.formats import load, noise_bits, store
from memopt_core.kernels.cpu.runtime import Array, Kernel, fused, inline, launch, part_range, serial
from memopt_core.kernels.layout import Window

_PARTIAL_SUMS = 64  # fixed, so that the order of summation does not depend on the number of threads


@inline
def _span(window: Any, block: int, row: int) -> tuple[int, int]:
    values, _, starts, rows, per_block = window
    if len(starts):
        return starts[row, block], starts[row, block + 1]
    first = block * per_block * rows
    count = per_block if first + per_block * rows <= len(values) else (len(values) - first) // rows
    return first + row * count, first + (row + 1) * count


@fused
def _plus_product(total: Any, first: Any, second: Any) -> Any:
    return total + float64(first) * second


@inline
def _offset(offsets: Array, place: int) -> Any:
    return np.uintp(np.uint16(offsets[np.uintp(place)]))


@serial
def _block_products(out: Array, window: Any, block: int, row: int, dense: Array) -> None:
    values, offsets = window[0], window[1]
    first, last = _span(window, block, row)
    for place in range(first, last):
        dense[_offset(offsets, place)] = load(values, place)
    for other in range(len(out) if last > first else 0):
        place, stop = _span(window, block, other)
        even = odd = 0.0  # two chains, since one would wait on each addition
        while place + 1 < stop:
            even = _plus_product(even, load(values, place), dense[_offset(offsets, place)])
            odd = _plus_product(odd, load(values, place + 1), dense[_offset(offsets, place + 1)])
            place += 2
        if place < stop:
            even = _plus_product(even, load(values, place), dense[_offset(offsets, place)])
        out[other] += even + odd
    for place in range(first, last):
        dense[_offset(offsets, place)] = 0


@Kernel
def _products(
    part: int, parts: int,
    out: Array,
    values: Array, offsets: Array, starts: Array, rows: int, per_block: int, blocks: int,
    row: int, scratch: Array,
) -> None:  # fmt: skip
    for index in range(*part_range(part, parts, len(out))):
        for block in range(*part_range(index, len(out), blocks)):
            _block_products(out[index], (values, offsets, starts, rows, per_block), block, row, scratch[part])


def _arguments(window: Window) -> tuple[Any, ...]:
    starts = torch.empty(0, 0, dtype=torch.int64) if window.starts is None else window.starts
    return window.values, window.offsets, starts, window.rows, window.layout.per_block, window.layout.blocks


def _scratch(window: Window) -> Tensor:
    return torch.zeros(torch.get_num_threads(), min(window.layout.block_size, window.layout.numel), dtype=torch.float64)


def window_products(window: Window, row: int, used: int) -> Tensor:
    out = torch.zeros(min(_PARTIAL_SUMS, window.layout.blocks), used, dtype=torch.float64)
    launch(_products, window.layout.count * used, out, *_arguments(window), row, _scratch(window))
    return torch.from_numpy(out.numpy().sum(0))


@serial
def _combine_block(
    weights: Array, window: Any, block: int, first_row: int, factors: Array, decay: float, key: int, dense: Array
) -> None:
    values, offsets = window[0], window[1]
    for index in range(len(factors)):
        first, last = _span(window, block, first_row + index)
        factor = factors[index]
        for place in range(first, last):
            offset = _offset(offsets, place)
            dense[offset] = _plus_product(dense[offset], load(values, place), factor)
    start = block * len(dense)
    for index in range(min(len(dense), len(weights) - start)):
        updated = load(weights, start + index) * decay + dense[index]
        store(weights, start + index, updated, noise_bits(key, start + index))
        dense[index] = 0


@Kernel
def _combine(
    part: int, parts: int,
    weights: Array,
    values: Array, offsets: Array, starts: Array, rows: int, per_block: int, blocks: int,
    first_row: int, factors: Array, decay: float, key: int, scratch: Array,
) -> None:  # fmt: skip
    window = values, offsets, starts, rows, per_block
    for block in range(*part_range(part, parts, blocks)):
        _combine_block(weights, window, block, first_row, factors, decay, key, scratch[part])


def add_combination(weights: Tensor, window: Window, first_row: int, factors: Tensor, decay: float, key: int) -> None:
    arguments = (weights, *_arguments(window), first_row, factors, float(decay), key, _scratch(window))
    launch(_combine, len(weights) + window.layout.count * len(factors), *arguments, writes=(weights,))


@Kernel
def _add(part: int, parts: int, total: Array, values: Array, key: int) -> None:
    for index in range(*part_range(part, parts, len(total))):
        store(total, index, load(total, index) + load(values, index), noise_bits(key, index))


def add_rounded(total: Tensor, values: Tensor, key: int) -> None:
    launch(_add, len(total), total, values, key, writes=(total,))
