"""Reading a gradient plus its error, and updating an error or a weight. BLAS would need the sum in memory."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numba import prange
from torch import Tensor

from memopt_core.kernels.cpu.formats import load
from memopt_core.kernels.cpu.intrinsics import LANES
from memopt_core.kernels.cpu.runtime import Array, launch, parallel, part_range, serial, uncounted
from memopt_core.kernels.cpu.thin import (
    ROWS,
    TILE,
    add_wide,
    aligned_zeros,
    ceil,
    operand,
    read_tile,
    tile_ahead,
    write_tile,
)
from memopt_core.kernels.cpu.tiles import flat_parts, read_row, write_row
from memopt_core.kernels.matrices import RUN, MatrixSum
from memopt_core.kernels.sweeps import Targets

_COLUMNS = 1024  # of a row that are scaled at once


@serial
def _add_to_bands(bands: Any, matrix: Any, height: int, left: Array, right: Array, factor: Any, noise: Any) -> None:
    lefts, rights, (rank, stride) = left.reshape(left.size), right.reshape(right.size), right.shape
    tile, width = operand(aligned_zeros(np.intp(TILE), lefts), 0, RUN), matrix[3]
    for row in range(bands[0] * ROWS, bands[1] * ROWS, ROWS):
        for column in range(0, width, RUN):
            read_tile(tile, matrix, height, row, column, factor)
            ahead = tile_ahead(matrix, row, column + RUN if column + RUN < width else ROWS * width, ROWS)
            add_wide(tile, operand(lefts, row * rank, rank), 1, operand(rights, column, stride), ROWS, rank, ahead)
            write_tile(tile, matrix, height, row, column, noise)


@parallel
def _add_lowrank(
    parts: int,
    grad: Array, stored: Array, scales: Array, grad_scales: Array, height: int, width: int,
    left: Array, right: Array,
    factor: float, key: int, first_row: int,
) -> None:  # fmt: skip
    real_factor = left.dtype.type(factor)
    for part in prange(parts):
        bands, matrix = part_range(part, parts, ceil(height, ROWS)), (grad, stored, scales, width, grad_scales)
        _add_to_bands(bands, matrix, height, left, right, real_factor, (key, first_row))


def add_lowrank(matrix: MatrixSum, left: Tensor, right: Tensor, factor: float, key: int) -> None:
    height, width = matrix.like.shape
    left = torch.constant_pad_nd(left.T, (0, 0, 0, -height % ROWS)).contiguous()
    right = torch.constant_pad_nd(right, (0, -width % RUN + LANES)).contiguous()
    arguments = *flat_parts(matrix), height, width, left, right, float(factor), key, matrix.first_row
    launch(_add_lowrank, height * width, *arguments, writes=matrix.written)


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
    lines = factors.new_empty(torch.get_num_threads(), _COLUMNS)
    arguments = (*flat_parts(matrix), *weights.shape, factors.contiguous(), by_row, lines, float(decay), key)
    launch(_add_scaled, weights.numel(), weights.view(-1), *arguments, matrix.first_row, writes=(weights,))


def add_scaled_many(targets: Targets, sums: Sequence[MatrixSum], factors: Tensor, by_row: bool) -> None:
    for weights, matrix, line, key in zip(targets.weights, sums, factors, targets.keys, strict=True):
        add_scaled(weights, matrix, line, by_row, targets.decay, key)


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
