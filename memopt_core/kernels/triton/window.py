"""Products with a window of sparse vectors, in float64.

Each program keeps one block dense in scratch rows of its own. A sparse row's offsets are distinct and no two
rows share a scratch row at once, so nothing needs atomics and every run sums in the same order.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from memopt_core.kernels.layout import Window
from memopt_core.kernels.triton.formats import load, noise_bits, scalar, store
from memopt_core.kernels.triton.runtime import compute_type, launch, launch_tiles, tile_indices

_ENTRIES = tl.constexpr(64)
_ROWS = tl.constexpr(16)
_WEIGHTS = tl.constexpr(256)
_SCRATCH_ENTRIES = 1 << 24


@triton.jit
def _span(
    starts: tl.tensor, rows: tl.tensor, count: tl.tensor, per_block: tl.tensor, blocks: tl.tensor,
    block: tl.tensor, row: tl.tensor,
) -> tl.tensor:  # fmt: skip
    """Return the first place and the number of entries of a row, or of a vector of rows, in one block."""
    if starts is None:
        size = tl.minimum(count - block * per_block, per_block) + 0 * row
        first = block * per_block * rows + row * size
    else:
        first = tl.load(starts + row * (blocks + 1) + block)
        size = tl.load(starts + row * (blocks + 1) + block + 1) - first
    return first, size


@triton.jit
def scatter_add(
    dense: tl.tensor, values: tl.tensor, offsets: tl.tensor, size: tl.tensor, keep: tl.constexpr, factor: tl.tensor
) -> None:
    for start in range(0, size, _ENTRIES):
        places = start + tl.arange(0, _ENTRIES)
        targets = dense + tl.load(offsets + places, mask=places < size, other=0).to(tl.int32)
        if keep:
            total = load(targets, places < size, tl.float64) + factor * load(values + places, places < size, tl.float64)
        else:
            total = tl.zeros((_ENTRIES,), tl.float64)
        tl.store(targets, total, mask=places < size)
    tl.debug_barrier()


@triton.jit(do_not_specialize=["row", "used", "count"])
def _products(
    scratch: tl.tensor, values: tl.tensor, offsets: tl.tensor, starts: tl.tensor,
    rows: tl.tensor, count: tl.tensor, per_block: tl.tensor, blocks: tl.tensor, block_size: tl.tensor,
    out: tl.tensor, row: tl.tensor, used: tl.tensor,
) -> None:  # fmt: skip
    program = tl.program_id(0).to(tl.int64)
    dense, sums = scratch + program * block_size, out + program * used
    for block in range(program, blocks, tl.num_programs(0)):
        first, size = _span(starts, rows, count, per_block, blocks, block, row.to(tl.int64))
        scatter_add(dense, values + first, offsets + first, size, True, 1.0)
        for first_row in range(0, used, _ROWS):
            others = first_row + tl.arange(0, _ROWS).to(tl.int64)
            firsts, sizes = _span(starts, rows, count, per_block, blocks, block, tl.minimum(others, used - 1))
            total = tl.zeros((_ROWS, _ENTRIES), tl.float64)
            for start in range(0, tl.max(sizes), _ENTRIES):
                entries = start + tl.arange(0, _ENTRIES)[None, :]
                places, valid = firsts[:, None] + entries, entries < sizes[:, None]
                sources = dense + tl.load(offsets + places, mask=valid, other=0).to(tl.int32)
                total += load(values + places, valid, tl.float64) * load(sources, valid, tl.float64)
            before = tl.load(sums + others, mask=others < used)
            tl.debug_barrier()  # several warps hold each of these sums
            tl.store(sums + others, before + tl.sum(total, 1), mask=others < used)
        tl.debug_barrier()
        scatter_add(dense, values + first, offsets + first, size, False, 0.0)


def _arguments(window: Window, lanes: int = 1) -> tuple[Any, ...]:
    layout = window.layout
    programs = min(layout.blocks, _SCRATCH_ENTRIES // (lanes * layout.block_size), 1024)
    scratch = window.values.new_zeros(programs, lanes * layout.block_size, dtype=torch.float64)
    sizes = (window.rows, layout.count, layout.per_block, layout.blocks, layout.block_size)
    return scratch, window.values, window.offsets, window.starts, *sizes


def window_products(window: Window, row: int, used: int) -> Tensor:
    arguments = _arguments(window)
    out: Tensor = arguments[0].new_zeros(len(arguments[0]), used)
    launch(_products, len(out), *arguments, out, row, used)
    return out.sum(0)


@triton.jit(do_not_specialize=["first_row", "used", "key", "count"])
def _combine(
    scratch: tl.tensor, values: tl.tensor, offsets: tl.tensor, starts: tl.tensor,
    rows: tl.tensor, count: tl.tensor, per_block: tl.tensor, blocks: tl.tensor, block_size: tl.tensor,
    weights: tl.tensor, numel: tl.tensor, factors: tl.tensor, first_row: tl.tensor, used: tl.tensor,
    decay: tl.float64, key: tl.tensor,
    LANES: tl.constexpr, REAL: tl.constexpr,
) -> None:  # fmt: skip
    """Add a combination of rows to the weights. Each lane sums every `LANES`-th row into its own scratch row."""
    program, lanes = tl.program_id(0).to(tl.int64), tl.arange(0, LANES).to(tl.int64)
    dense = scratch + (program * LANES + lanes[:, None]) * block_size
    for block in range(program, blocks, tl.num_programs(0)):
        for first_index in range(0, used, LANES):
            indices = tl.minimum(first_index + lanes, used - 1)
            firsts, sizes = _span(starts, rows, count, per_block, blocks, block, first_row + indices)
            sizes, factor = tl.where(first_index + lanes < used, sizes, 0), tl.load(factors + indices)[:, None]
            for first_entry in range(0, tl.max(sizes), _ENTRIES):
                entries = first_entry + tl.arange(0, _ENTRIES)[None, :]
                sources, present = firsts[:, None] + entries, entries < sizes[:, None]
                targets = dense + tl.load(offsets + sources, mask=present, other=0).to(tl.int32)
                term = factor * load(values + sources, present, tl.float64)
                tl.store(targets, load(targets, present, tl.float64) + term, mask=present)
            tl.debug_barrier()
        for start in range(0, block_size, _WEIGHTS):
            places = start + tl.arange(0, _WEIGHTS)
            positions = block * block_size + places
            valid = (places < block_size) & (positions < numel)
            decayed = load(weights + positions, valid, tl.float64) * scalar(decay, tl.float64)
            updated = decayed + tl.sum(load(dense + places[None, :], valid[None, :], tl.float64), 0)
            store(weights + positions, updated.to(REAL), valid, noise_bits(key, positions))
            tl.debug_barrier()
            tl.store(dense + places[None, :], 0.0, mask=valid[None, :])
        tl.debug_barrier()


def add_combination(weights: Tensor, window: Window, first_row: int, factors: Tensor, decay: float, key: int) -> None:
    lanes = min(_ROWS.value, triton.next_power_of_2(max(2, window.rows // 4)))
    arguments = _arguments(window, lanes)
    update = (weights, len(weights), factors, first_row, len(factors), float(decay), key)
    programs, real = len(arguments[0]), compute_type(weights)
    launch(_combine, programs, *arguments, *update, LANES=lanes, REAL=real, num_warps=8, writes=(weights,))


@triton.jit(do_not_specialize=["key"])
def _add(
    total: tl.tensor, values: tl.tensor, numel: tl.tensor, key: tl.tensor, REAL: tl.constexpr, TILE: tl.constexpr
) -> None:
    positions = tile_indices(TILE)
    valid = positions < numel
    summed = load(total + positions, valid, REAL) + load(values + positions, valid, REAL)
    store(total + positions, summed, valid, noise_bits(key, positions))


def add_rounded(total: Tensor, values: Tensor, key: int) -> None:
    launch_tiles(_add, len(total), total, values, len(total), key, REAL=compute_type(total), writes=(total,))
