"""Thin products with a gradient plus its error, and updates of an error or a weight.

BLAS is slow on products this thin, and would need the sum in memory. Here each tile of the sum is formed in
cache and multiplied there. An output's terms are added in one order, whatever the number of threads.
"""

from typing import Any

import numpy as np
import torch
from numba import prange
from torch import Tensor

from memopt_core.kernels.cpu.formats import load
from memopt_core.kernels.cpu.intrinsics import prefetch
from memopt_core.kernels.cpu.runtime import Array, inline, launch, parallel, part_range, uncounted
from memopt_core.kernels.cpu.tiles import flat_parts, read_row, sum_of_squares, write_row
from memopt_core.kernels.cpu.vectors import LANES, TALL_PATCH, WIDE_PATCH, patch_product
from memopt_core.kernels.matrices import RUN, MatrixSum, runs_in

_DEPTH = 64  # terms summed between two rounds of prefetching
_ROWS = 32
_COLUMNS = 1024
_STRIDE = _COLUMNS + 3 * LANES  # a power of two would put every row in the same cache set

_OVER_ROWS, _OVER_COLUMNS, _UPDATE = range(3)

_wide_product, _tall_product = patch_product(*WIDE_PATCH), patch_product(*TALL_PATCH)
_PATCH_ROWS = TALL_PATCH[0]


@inline
def _ceil(size: int, unit: int) -> int:
    return (size + unit - 1) // unit


@uncounted
def _multiply_add(out: Any, left: Any, right: Any, sizes: Any, matrix: Any, upcoming: Any, tall: bool) -> None:
    """Add `left·right` to `out`. Each is (array, start, row stride), and `left` has its stride along the depth too.

    Between patches it fetches the `upcoming` tile, so that memory and arithmetic work at the same time.
    """
    (height, width, depth), (grad, stored, _, stride, _), (origin, rows_to_fetch, tile_width) = sizes, matrix, upcoming
    rows, vectors = TALL_PATCH if tall else WIDE_PATCH
    patches = _ceil(height, rows) * _ceil(width, vectors * LANES) * _ceil(depth, _DEPTH)
    spans_per_patch, fetched = rows_to_fetch * _ceil(tile_width, 64) // max(patches, 1) + 1, 0
    for step in range(0, depth, _DEPTH):
        for column in range(0, width, vectors * LANES):
            for row in range(0, height, rows):
                for _ in range(spans_per_patch if rows_to_fetch > 0 else 0):
                    for entry in range(0, 64 if len(grad) else 0, 64 // grad.itemsize):
                        prefetch(grad, origin + fetched + entry)
                    for entry in range(0, 64 if len(stored) else 0, 64 // stored.itemsize):
                        prefetch(stored, origin + fetched + entry)
                    fetched += 64
                    if fetched >= tile_width:
                        origin, rows_to_fetch, fetched = origin + stride, rows_to_fetch - 1, 0
                at, terms = out[1] + row * out[2] + column, min(_DEPTH, depth - step)
                first, second = left[1] + row * left[2] + step * left[3], right[1] + step * right[2] + column
                if tall:
                    _tall_product(out[0], at, out[2], left[0], first, _STRIDE, 1, right[0], second, right[2], terms)
                else:
                    _wide_product(out[0], at, out[2], left[0], first, 1, left[3], right[0], second, right[2], terms)


@uncounted
def _add_squares(squares: Array, tile: Array, over_rows: bool, row: int, column: int, height: int, width: int) -> None:
    for index in range(height):
        line = tile[index * _STRIDE : index * _STRIDE + width]
        if over_rows:
            for place in range(width):
                squares[np.uintp(column + place)] += line[np.uintp(place)] * line[np.uintp(place)]
        else:
            squares[row + index] += sum_of_squares(line)


@uncounted
def _sweep(
    rows: Any, columns: Any, mode: int, matrix: Any, thin: Any, tile: Array, factor: Any, noise: Any
) -> None:  # fmt: skip
    """Project or update a region of the matrix, tile by tile, as `mode` says.

    `first` has a row for each term of the product. The thin arrays are padded, so a patch may run over an edge.
    """
    first, second, squares, flat = thin
    flat_first, flat_second = flat
    first_stride, second_stride = first.shape[1], second.shape[1]
    band = _ROWS if mode == _OVER_ROWS else TALL_PATCH[0] if mode == _OVER_COLUMNS else WIDE_PATCH[0]
    for column in range(columns[0], columns[1], _COLUMNS):
        width = min(_COLUMNS, columns[1] - column)
        for row in range(rows[0], rows[1], band):
            height = min(band, rows[1] - row)
            for index in range(height):
                read_row(tile, index * _STRIDE, matrix, row + index, column, width, factor)
            if mode == _OVER_ROWS:
                out, right = (flat_second, column, second_stride), (tile, 0, _STRIDE)
                left, sizes = (flat_first, row * first_stride, 1, first_stride), (first_stride, width, height)
            elif mode == _OVER_COLUMNS:
                out = flat_second, row * second_stride, second_stride
                right = flat_first, column * first_stride, first_stride
                left, sizes = (tile, 0, _STRIDE, 1), (height, first_stride, width)
            else:
                out, right = (tile, 0, _STRIDE), (flat_second, column, second_stride)
                left, sizes = (flat_first, row, 1, first_stride), (height, width, len(first))
            upcoming = (row + band) * matrix[3] + column, min(band, rows[1] - row - band), width
            _multiply_add(out, left, right, sizes, matrix, upcoming, mode == _OVER_COLUMNS)
            if len(squares):
                _add_squares(squares, tile, mode == _OVER_ROWS, row, column, height, width)
            for index in range(height if mode == _UPDATE else 0):
                write_row(tile, index * _STRIDE, matrix, row + index, column, width, noise)


@parallel
def _run(
    parts: int,
    mode: int,
    grad: Array, stored: Array, scales: Array, grad_scales: Array, height: int, width: int,
    first: Array, second: Array, squares: Array, tiles: Array,
    factor: float, key: int, first_row: int,
) -> None:  # fmt: skip
    real_factor = tiles.dtype.type(factor)
    for part in prange(parts):
        top, bottom, start, stop = 0, height, 0, width
        if mode == _OVER_ROWS:
            start, stop = part_range(part, parts, _ceil(width, RUN))
            start, stop = start * RUN, min(stop * RUN, width)
        else:
            top, bottom = part_range(part, parts, _ceil(height, _PATCH_ROWS))
            top, bottom = top * _PATCH_ROWS, min(bottom * _PATCH_ROWS, height)
        flat = first.reshape(first.size), second.reshape(second.size)
        matrix, thin = (grad, stored, scales, width, grad_scales), (first, second, squares, flat)
        _sweep((top, bottom), (start, stop), mode, matrix, thin, tiles[part], real_factor, (key, first_row))


def _round_up(size: int, unit: int) -> int:
    return -(-size // unit) * unit


def _padded(thin: Tensor, height: int, width: int) -> Tensor:
    return torch.constant_pad_nd(thin, (0, width - thin.shape[1], 0, height - len(thin))).contiguous()


def _launch(mode: int, matrix: MatrixSum, thin: tuple[Tensor, ...], factor: float = 1.0, key: int = 0) -> None:
    tiles = thin[0].new_zeros(torch.get_num_threads(), _ROWS * _STRIDE)
    arguments = (*flat_parts(matrix), *matrix.like.shape, *thin, tiles, float(factor), key, matrix.first_row)
    launch(_run, matrix.like.numel(), mode, *arguments, writes=matrix.written if mode == _UPDATE else ())


def _stride_for(width: int) -> int:
    return runs_in(width) * RUN + LANES


def project(matrix: MatrixSum, thin: Tensor, over_rows: bool, with_squares: bool = False) -> Tensor:
    (rank, summed), kept = thin.shape, matrix.like.shape[over_rows]
    ranks, squares = _round_up(rank, WIDE_PATCH[0] if over_rows else LANES), thin.new_zeros(kept * with_squares)
    out = thin.new_zeros((ranks, _stride_for(kept)) if over_rows else (_round_up(kept, _PATCH_ROWS), ranks))
    _launch(_OVER_ROWS if over_rows else _OVER_COLUMNS, matrix, (_padded(thin.T, summed, ranks), out, squares))
    product = out[:rank, :kept] if over_rows else out[:kept, :rank].T
    return torch.cat([product, squares[None]]) if with_squares else product


def add_lowrank(matrix: MatrixSum, left: Tensor, right: Tensor, factor: float, key: int) -> None:
    left, right = (_padded(thin, len(thin), _stride_for(thin.shape[1])) for thin in (left, right))
    _launch(_UPDATE, matrix, (left, right, left.new_empty(0)), factor, key)


@uncounted
def _add_scaled_rows(
    rows: Any, target: Any, matrix: Any, factors: Array, by_row: bool, line: Array, scalars: Any
) -> None:
    (decay, noise), weights, width, real = scalars, target[1], matrix[3], line.dtype.type
    for row in range(rows[0], rows[1]):
        for column in range(0, width, _COLUMNS):
            count, origin = min(_COLUMNS, width - column), row * width + column
            read_row(line, 0, matrix, row, column, count, real(1))
            if by_row:
                factor = factors[row]
                for index in range(count):
                    line[np.uintp(index)] = line[np.uintp(index)] * factor + decay * load(weights, origin + index)
            else:
                for index in range(count):
                    change = line[np.uintp(index)] * factors[np.uintp(column + index)]
                    line[np.uintp(index)] = change + decay * load(weights, origin + index)
            write_row(line, 0, target, row, column, count, noise)


@parallel
def _add_scaled(
    parts: int,
    weights: Array,
    grad: Array, stored: Array, scales: Array, grad_scales: Array, height: int, width: int,
    factors: Array, by_row: bool, lines: Array,
    decay: float, key: int, first_row: int,
) -> None:  # fmt: skip
    real_decay = lines.dtype.type(decay)
    for part in prange(parts):
        target, matrix = (grad, weights, scales, width, scales), (grad, stored, scales, width, grad_scales)
        rows = part_range(part, parts, height)
        _add_scaled_rows(rows, target, matrix, factors, by_row, lines[part], (real_decay, (key, first_row)))


def add_scaled(weights: Tensor, matrix: MatrixSum, factors: Tensor, by_row: bool, decay: float, key: int) -> None:
    lines = factors.new_empty(torch.get_num_threads(), _STRIDE)
    arguments = (*flat_parts(matrix), *weights.shape, factors.contiguous(), by_row, lines, float(decay), key)
    launch(_add_scaled, weights.numel(), weights.view(-1), *arguments, matrix.first_row, writes=(weights,))


@parallel
def _read(
    parts: int,
    out: Array,
    grad: Array, stored: Array, scales: Array, grad_scales: Array, width: int,
    row: int, column: int, count: int,
) -> None:  # fmt: skip
    one = out.dtype.type(1)
    for part in prange(parts):
        first, last = part_range(part, parts, len(out) // count)
        for index in range(first, last):
            read_row(out, index * count, (grad, stored, scales, width, grad_scales), row + index, column, count, one)


def read_sum(matrix: MatrixSum, rows: slice, columns: slice) -> Tensor:
    out = torch.empty(matrix.like[rows, columns].shape, dtype=matrix.dtype)
    corner = (rows.start or 0, columns.start or 0)
    launch(_read, out.numel(), out.view(-1), *flat_parts(matrix), matrix.like.shape[1], *corner, out.shape[1])
    return out
