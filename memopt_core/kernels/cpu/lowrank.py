"""Passes over a gradient plus its error, a tile at a time. BLAS would need the whole sum in memory.

One thread computes each entry of a result, in a fixed order, so no result depends on the number of threads.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from memopt_core.kernels import matrices as field
from memopt_core.kernels.cpu.intrinsics import LANES, at, never_inlined
from memopt_core.kernels.cpu.runtime import (
    Array,
    Kernel,
    ceil,
    helper,
    inline,
    launch,
    part_range,
    thread_scratch,
    uncounted,
)
from memopt_core.kernels.cpu.tiles import (
    ROWS,
    multiply_tall,
    multiply_wide,
    read_block,
    read_grad,
    tile_ahead,
    write_stored,
)
from memopt_core.kernels.matrices import INTEGERS, RUN, LowRank, MatrixSum, stored_tensors, table_of

_TILE = ROWS * RUN
_PANEL = 2 * RUN  # the columns that one thread sums down all rows
_STRETCH = 2 * RUN  # the entries of a row that are stored at once, where no product needs a tile


def _scratch(dtype: torch.dtype, rank: int, side: int) -> Tensor:
    """Return each thread's room for `_buffers`."""
    return thread_scratch(_TILE + (rank + -rank % LANES) * (_PANEL + LANES + side + RUN + LANES), dtype)


@inline
def _buffers(scratch: Array, part: int, rank: int, side: int, transposed: bool) -> Any:
    """Return buffers for a tile, for a panel of a thin matrix, and for `side` columns of another.

    They are padded so that patches may run over their edges, and so that their rows do not share cache sets.
    """
    ranks, tile = ceil(rank, LANES) * LANES, at(scratch, part * scratch.shape[1])
    strides = (ranks, ranks) if transposed else (_PANEL + LANES, ceil(side, RUN) * RUN + LANES)
    return (tile, np.intp(RUN)), (at(tile, _TILE), strides[0]), (at(tile, _TILE + ranks * (_PANEL + LANES)), strides[1])


@inline
def _entry(stack: Array, index: int, column: int) -> Any:
    """Return the buffer that starts at this column of one of a stack's matrices."""
    return at(stack, index * stack.shape[1] * stack.shape[2] + column), stack.shape[2]


@inline
def _from(buffer: Any, row: int, column: int) -> Any:
    return at(buffer[0], row * buffer[1] + column), buffer[1]


@uncounted
def _copy(out: Any, source: Any, rows: int, columns: int, transposed: bool) -> None:
    """Copy a block of the buffer `source`, or its transpose, to `out`."""
    never_inlined()
    for row in range(rows):
        line = at(source[0], row * source[1])
        if transposed:
            for column in range(columns):
                out[0][column * out[1] + row] = line[column]
        else:
            for column in range(columns):
                out[0][row * out[1] + column] = line[column]


@inline
def _next_tile(matrix: Any, row: int, column: int, start: int, stop: int) -> Any:
    """Describe the tile that follows this one within the columns from `start` to `stop`, for a product to fetch."""
    row, column = (row, column + RUN) if column + RUN < stop else (row + ROWS, start)
    return tile_ahead(matrix, row, column, min(ROWS, matrix[field.HEIGHT] - row))


@Kernel
def _read(part: int, parts: int, out: Array, table: Array, first_row: int, first_column: int) -> None:
    matrix, width = at(table, 0), out.shape[1]
    for row in range(*part_range(part, parts, len(out))):
        line, block = (at(out, row * width), width), (first_row + row, np.intp(1), first_column, width)
        read_block(line, matrix, block, 1.0, False)


def read_sum(matrix: MatrixSum, rows: slice, columns: slice) -> Tensor:
    out = matrix.like.new_empty(matrix.like[rows, columns].shape, dtype=matrix.dtype)
    launch(_read, out.numel(), out, table_of([matrix]), rows.start or 0, columns.start or 0)
    return out


@helper(_nrt=False, fastmath={"reassoc", "contract"})
def _add_squares(squares: Any, tile: Any, block: Any, over_rows: bool) -> None:
    never_inlined()
    first_row, rows, first_column, columns = block
    for row in range(rows):
        line, totals = at(tile, row * RUN), at(squares, first_column if over_rows else first_row + row)
        if over_rows:
            for index in range(columns):
                totals[index] += line[index] * line[index]
        else:
            total = totals[0]
            for index in range(columns):
                total += line[index] * line[index]
            totals[0] = total


@Kernel
def _project(
    part: int, parts: int, out: Array, squares: Array, thin: Array, over_rows: bool, table: Array, scratch: Array
) -> None:
    """Without `over_rows`, the thin matrices are transposed in cache, so that the rank fills the vectors' lanes."""
    height, width, rank = table[0, field.HEIGHT], table[0, field.WIDTH], thin.shape[1]
    tile, total, vectors = _buffers(scratch, part, rank, ROWS if over_rows else width, not over_rows)
    panels = ceil(width, _PANEL) if over_rows else ceil(height, ROWS)
    first, last = part_range(part, parts, len(table) * panels)
    for number in range(first, last):
        index, panel = number // panels, number % panels
        matrix = at(table, index * INTEGERS)
        top, bottom = (0, height) if over_rows else (panel * ROWS, min((panel + 1) * ROWS, height))
        start, stop = (panel * _PANEL, min((panel + 1) * _PANEL, width)) if over_rows else (0, width)
        if not over_rows and (number == first or panel == 0):
            _copy(vectors, _entry(thin, index, 0), rank, width, np.bool_(True))
        for row in range(top, bottom, ROWS):
            rows = min(ROWS, height - row)
            if over_rows:
                _copy(vectors, _entry(thin, index, row), rank, rows, np.bool_(False))
            for column in range(start, stop, RUN):
                columns = min(RUN, stop - column)
                block, ahead = (row, rows, column, columns), _next_tile(matrix, row, column, start, stop)
                if squares.size:
                    read_grad(tile, matrix, block)
                    _add_squares(at(squares, index * squares.shape[1]), tile[0], block, over_rows)
                read_block(tile, matrix, block, 1.0, squares.size > 0)
                if over_rows:
                    left = vectors[0], vectors[1], np.intp(1)
                    multiply_wide(_from(total, 0, column - start), left, tile, (rank, columns, rows), row > 0, ahead)
                else:
                    left, right = (tile[0], tile[1], np.intp(1)), _from(vectors, column, 0)
                    multiply_tall(total, left, right, (rows, rank, columns), column > 0, ahead)
        if over_rows:
            _copy(_entry(out, index, start), total, rank, stop - start, np.bool_(False))
        else:
            _copy(_entry(out, index, top), total, bottom - top, rank, np.bool_(True))


def project(sums: Sequence[MatrixSum], thin: Tensor, over_rows: bool, squares: Tensor | None = None) -> Tensor:
    like, (count, rank, side) = sums[0].like, thin.shape
    out = thin.new_empty(count, rank, like.shape[over_rows])
    totals = thin.new_empty(0, 0) if squares is None or sums[0].grad is None else squares
    scratch = _scratch(thin.dtype, rank, ROWS if over_rows else side)
    launch(_project, count * like.numel(), out, totals, thin.contiguous(), over_rows, table_of(sums), scratch)
    return out


@inline
def _scale(line: Any, factors: Array, index: int, row: int, column: int, columns: int) -> None:
    """Multiply part of a row by its own factor, or by those of its columns."""
    if factors.shape[2] == 1:
        factor = factors[index, row % factors.shape[1], 0]
        for place in range(columns):
            line[place] *= factor
    else:
        own = _entry(factors, index, column)[0]
        for place in range(columns):
            line[place] *= own[place]


@Kernel
def _store(
    part: int, parts: int, table: Array, decay: float, factors: Array, left: Array, right: Array, scratch: Array
) -> None:
    height, width, rank = table[0, field.HEIGHT], table[0, field.WIDTH], left.shape[1]
    tile, lefts, rights = _buffers(scratch, part, rank, width, False)
    tall, wide = (ROWS, RUN) if rank else (1, _STRETCH)
    first, last = part_range(part, parts, len(table) * ceil(height, tall))
    for number in range(first, last):
        index, row = number // ceil(height, tall), number % ceil(height, tall) * tall
        matrix, rows = at(table, index * INTEGERS), min(tall, height - row)
        if number == first or row == 0:
            _copy(rights, _entry(right, index, 0), rank, width, np.bool_(False))
        _copy(lefts, _entry(left, index, row), rank, rows, np.bool_(False))
        for column in range(0, width, wide):
            columns = min(wide, width - column)
            block = row, rows, column, columns
            if factors.size:
                read_grad(tile, matrix, block)
                for line in range(rows):
                    _scale(at(tile[0], line * RUN), factors, index, row + line, column, columns)
            read_block(tile, matrix, block, decay, factors.size > 0)
            if rank:
                ahead, sizes = _next_tile(matrix, row, column, np.intp(0), width), (rows, columns, rank)
                transposed = lefts[0], np.intp(1), lefts[1]
                multiply_wide(tile, transposed, _from(rights, 0, column), sizes, np.bool_(True), ahead)
            write_stored(tile, matrix, block)


def store_sums(
    sums: Sequence[MatrixSum],
    keys: Sequence[int],
    decay: float = 1.0,
    factors: Tensor | None = None,
    lowrank: LowRank | None = None,
) -> None:
    like, dtype = sums[0].like, sums[0].dtype
    nothing = like.new_empty(0, 0, 0, dtype=dtype)
    thin = [nothing if stack is None else stack.contiguous() for stack in (factors, *(lowrank or (None, None)))]
    arguments = table_of(sums, keys), float(decay), *thin, _scratch(dtype, thin[1].shape[1], like.shape[1])
    launch(_store, len(sums) * like.numel(), *arguments, writes=stored_tensors(sums))
