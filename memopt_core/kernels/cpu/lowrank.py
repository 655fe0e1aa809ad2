"""Thin products with a gradient plus its error, and low-rank updates of an error or a weight.

BLAS is slow on products this thin, and would need the sum in memory. Here each tile of the sum is formed in
cache and multiplied there. An output's terms are added in one order, whatever the number of threads.
"""

from typing import Any

import torch
from numba import prange
from torch import Tensor

from memopt_core.kernels.cpu.intrinsics import prefetch
from memopt_core.kernels.cpu.runtime import Array, inline, launch, parallel, part_range, serial
from memopt_core.kernels.cpu.tiles import read_row, write_row
from memopt_core.kernels.cpu.vectors import PATCH_COLUMNS, PATCH_ROWS, multiply_add_patch
from memopt_core.kernels.matrices import RUN, MatrixSum, runs_in

_LINE = 16  # fp32 entries in a cache line
_DEPTH = 64  # terms summed between two rounds of prefetching
_ROWS = 32
_COLUMNS = 1024
_STRIDE = _COLUMNS + PATCH_COLUMNS  # a power of two would put every row in the same cache set

_OVER_ROWS, _OVER_COLUMNS, _UPDATE = range(3)


@inline
def _ceil(size: int, unit: int) -> int:
    return (size + unit - 1) // unit


@serial
def _multiply_add(out: Any, left: Any, right: Any, sizes: Any, matrix: Any, upcoming: Any) -> None:
    """`out` and `right` are (array, start, row stride); `left` has its stride along the depth too.

    Between patches it fetches the `upcoming` tile, so that memory and arithmetic work at the same time.
    """
    (height, width, depth), (grad, stored, _, stride), (origin, rows_to_fetch, tile_width) = sizes, matrix, upcoming
    patches = _ceil(height, PATCH_ROWS) * _ceil(width, PATCH_COLUMNS) * _ceil(depth, _DEPTH)
    lines_per_patch, fetched = rows_to_fetch * tile_width // (_LINE * patches) + 1, 0
    for step in range(0, depth, _DEPTH):
        for column in range(0, width, PATCH_COLUMNS):
            for row in range(0, height, PATCH_ROWS):
                for _ in range(lines_per_patch if rows_to_fetch > 0 else 0):
                    if len(grad):
                        prefetch(grad, origin + fetched)
                    if len(stored) and fetched * stored.itemsize % 64 == 0:
                        prefetch(stored, origin + fetched)
                    fetched += _LINE
                    if fetched >= tile_width:
                        origin, rows_to_fetch, fetched = origin + stride, rows_to_fetch - 1, 0
                multiply_add_patch(
                    out[0], out[1] + row * out[2] + column, out[2],
                    left[0], left[1] + row * left[2] + step * left[3], left[2], left[3],
                    right[0], right[1] + step * right[2] + column, right[2], min(_DEPTH, depth - step),
                )  # fmt: skip


@serial
def _sweep(
    rows: Any, columns: Any, mode: int, matrix: Any, first: Array, second: Array, tile: Array, factor: Any, noise: Any
) -> None:
    """Both thin arrays are padded to whole patches, so a patch may run over an edge."""
    flat_first, flat_second = first.reshape(first.size), second.reshape(second.size)
    first_stride, second_stride = first.shape[1], second.shape[1]
    band = _ROWS if mode == _OVER_ROWS else PATCH_ROWS  # where rows are not summed, a few stay in L1
    for column in range(columns[0], columns[1], _COLUMNS):
        width = min(_COLUMNS, columns[1] - column)
        for row in range(rows[0], rows[1], band):
            height = min(band, rows[1] - row)
            for index in range(height):
                read_row(tile, index * _STRIDE, matrix, row + index, column, width, factor)
            if mode == _OVER_ROWS:
                out, right = (flat_second, column, second_stride), (tile, 0, _STRIDE)
                left, sizes = (flat_first, row, first_stride, 1), (len(first), width, height)
            elif mode == _OVER_COLUMNS:
                out, right = (
                    (flat_second, row * second_stride, second_stride),
                    (flat_first, column * first_stride, first_stride),
                )
                left, sizes = (tile, 0, _STRIDE, 1), (height, first_stride, width)
            else:
                out, right = (tile, 0, _STRIDE), (flat_second, column, second_stride)
                left, sizes = (flat_first, row, 1, first_stride), (height, width, len(first))
            upcoming = (row + band) * matrix[3] + column, min(band, rows[1] - row - band), width
            _multiply_add(out, left, right, sizes, matrix, upcoming)
            for index in range(height if mode == _UPDATE else 0):
                write_row(tile, index * _STRIDE, matrix, row + index, column, width, noise)


@parallel
def _run(
    parts: int,
    mode: int,
    grad: Array,
    stored: Array,
    scales: Array,
    height: int,
    width: int,
    first: Array,
    second: Array,
    tiles: Array,
    factor: float,
    key: int,
    first_row: int,
) -> None:
    real_factor = tiles.dtype.type(factor)
    for part in prange(parts):
        top, bottom, start, stop = 0, height, 0, width
        if mode == _OVER_ROWS:
            start, stop = part_range(part, parts, _ceil(width, RUN))
            start, stop = start * RUN, min(stop * RUN, width)
        else:
            top, bottom = part_range(part, parts, _ceil(height, PATCH_ROWS))
            top, bottom = top * PATCH_ROWS, min(bottom * PATCH_ROWS, height)
        matrix = grad, stored, scales, width
        _sweep((top, bottom), (start, stop), mode, matrix, first, second, tiles[part], real_factor, (key, first_row))


def _flat_parts(matrix: MatrixSum) -> list[Tensor]:
    floats = [matrix.like.new_empty(0) if part is None else part.view(-1) for part in matrix[:2]]
    return [*floats, torch.empty(0, dtype=torch.float32) if matrix.scales is None else matrix.scales.view(-1)]


def _round_up(size: int, unit: int) -> int:
    return -(-size // unit) * unit


def _padded(thin: Tensor, height: int, width: int) -> Tensor:
    return torch.constant_pad_nd(thin, (0, width - thin.shape[1], 0, height - len(thin))).contiguous()


def _launch(mode: int, matrix: MatrixSum, first: Tensor, second: Tensor, factor: float = 1.0, key: int = 0) -> None:
    tiles = first.new_empty(torch.get_num_threads(), _ROWS * _STRIDE)
    writes = tuple(part for part in (matrix.stored, matrix.scales) if part is not None and mode == _UPDATE)
    arguments = (*_flat_parts(matrix), *matrix.like.shape, first, second, tiles, float(factor), key, matrix.first_row)
    launch(_run, matrix.like.numel(), mode, *arguments, writes=writes)


def _stride_for(width: int) -> int:
    return runs_in(width) * RUN + PATCH_COLUMNS


def project(matrix: MatrixSum, thin: Tensor, over_rows: bool) -> Tensor:
    (height, width), rank = matrix.like.shape, len(thin)
    if over_rows:
        out = thin.new_zeros(_round_up(rank, PATCH_ROWS), _stride_for(width))
        _launch(_OVER_ROWS, matrix, _padded(thin, len(out), _stride_for(height)), out)
        return out[:rank, :width]
    out = thin.new_zeros(_round_up(height, PATCH_ROWS), _round_up(rank, PATCH_COLUMNS))
    _launch(_OVER_COLUMNS, matrix, _padded(thin.T, width, out.shape[1]), out)
    return out[:height, :rank].T


def add_lowrank(matrix: MatrixSum, left: Tensor, right: Tensor, factor: float, key: int) -> None:
    left, right = (_padded(thin, len(thin), _stride_for(thin.shape[1])) for thin in (left, right))
    _launch(_UPDATE, matrix, left, right, factor, key)


@parallel
def _read(
    parts: int, out: Array, grad: Array, stored: Array, scales: Array, width: int, row: int, column: int, count: int
) -> None:
    one = out.dtype.type(1)
    for part in prange(parts):
        first, last = part_range(part, parts, len(out) // count)
        for index in range(first, last):
            read_row(out, index * count, (grad, stored, scales, width), row + index, column, count, one)


def read_sum(matrix: MatrixSum, rows: slice, columns: slice) -> Tensor:
    out = torch.empty(matrix.like[rows, columns].shape, dtype=matrix.dtype)
    corner = (rows.start or 0, columns.start or 0)
    launch(_read, out.numel(), out.view(-1), *_flat_parts(matrix), matrix.like.shape[1], *corner, out.shape[1])
    return out
