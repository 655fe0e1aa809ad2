"""Single passes over a gradient plus its error: thin products, and updates of an error or a weight."""

from collections.abc import Sequence
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from memopt_core.kernels.matrices import MatrixSum, runs_in
from memopt_core.kernels.sweeps import Targets
from memopt_core.kernels.triton.formats import load, scalar
from memopt_core.kernels.triton.runtime import compute_type, launch
from memopt_core.kernels.triton.tiles import (
    INTEGERS,
    ROWS,
    RUN,
    add_to_weights,
    listed,
    listed_sum,
    precision,
    product,
    values_at,
    write_tile,
)

_RANKS = tl.constexpr(16)
_SIDE = tl.constexpr(32)
_DEPTH = 512  # the least of the summed side in one program; the partial sums are added in a fixed order
_ENOUGH_PROGRAMS = 2048


@triton.jit
def _sum_at(
    grad: tl.tensor, stored: tl.tensor, scales: tl.tensor, grad_scales: tl.tensor,
    rows: tl.tensor, columns: tl.tensor, valid: tl.tensor, width: tl.tensor,
    factor: tl.tensor,
    REAL: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Dequantise and add."""
    total = tl.zeros((rows * width + columns).shape, REAL)
    if stored is not None:
        total = values_at(stored, scales, rows, columns, valid, width, REAL) * scalar(factor, REAL)
    if grad is not None:
        total += values_at(grad, grad_scales, rows, columns, valid, width, REAL)
    return total


@triton.jit
def _tile(number: tl.tensor, height: tl.tensor, width: tl.tensor) -> tuple[tl.tensor, ...]:
    """Return the rows and columns of a tile that is one run wide, and which of its entries exist."""
    runs = tl.cdiv(width, RUN)
    rows = number.to(tl.int64) // runs * ROWS + tl.arange(0, ROWS)[:, None]
    columns = number.to(tl.int64) % runs * RUN + tl.arange(0, RUN)[None, :]
    return rows, columns, (rows < height) & (columns < width)


def _tiles(tensor: Tensor) -> Any:
    return triton.cdiv(len(tensor), ROWS.value) * runs_in(tensor.shape[1])


@triton.jit
def _read(
    out: tl.tensor,
    grad: tl.tensor, stored: tl.tensor, scales: tl.tensor, grad_scales: tl.tensor, width: tl.tensor,
    first_row: tl.tensor, first_column: tl.tensor, out_height: tl.tensor, out_width: tl.tensor,
    REAL: tl.constexpr,
) -> None:  # fmt: skip
    rows, columns, valid = _tile(tl.program_id(0), out_height, out_width)
    values = _sum_at(
        grad, stored, scales, grad_scales, first_row + rows, first_column + columns, valid, width, 1.0, REAL
    )
    tl.store(out + rows * out_width + columns, values, mask=valid)


def read_sum(matrix: MatrixSum, rows: slice, columns: slice) -> Tensor:
    out = matrix.like.new_empty(matrix.like[rows, columns].shape, dtype=matrix.dtype)
    sizes = (matrix.like.shape[1], rows.start or 0, columns.start or 0, *out.shape)
    launch(_read, _tiles(out), out, *matrix.parts, *sizes, REAL=compute_type(out))
    return out


@triton.jit(do_not_specialize=["splits"])
def _project(
    partial: tl.tensor, thin: tl.tensor, table: tl.tensor,
    rank: tl.tensor, summed: tl.tensor, kept: tl.tensor, splits: tl.tensor,
    OVER_ROWS: tl.constexpr, SQUARES: tl.constexpr, RANKS: tl.constexpr,
    GRAD: tl.constexpr, STORED: tl.constexpr, ALIGNED: tl.constexpr, PRECISION: tl.constexpr, REAL: tl.constexpr,
) -> None:  # fmt: skip
    program, stripes, rank_groups = tl.program_id(0).to(tl.int64), tl.cdiv(kept, _SIDE), tl.cdiv(rank, RANKS)
    outer = program % stripes * _SIDE + tl.arange(0, _SIDE)[None, :]
    ranks = program // stripes % rank_groups * RANKS + tl.arange(0, RANKS)[:, None]
    part, steps = program // stripes // rank_groups, tl.cdiv(summed, _SIDE)
    matrix, split = part // splits, part % splits
    job, thin = table + matrix * INTEGERS, thin + matrix * rank * summed
    total, squares = tl.zeros((RANKS, _SIDE), REAL), tl.zeros((_SIDE, _SIDE), REAL)
    for step in range(split * steps // splits, (split + 1) * steps // splits):
        inner = step * _SIDE + tl.arange(0, _SIDE).to(tl.int64)
        valid = (inner[:, None] < summed) & (outer < kept)
        if OVER_ROWS:
            tile = listed_sum(job, inner[:, None], outer, valid, kept, GRAD, STORED, ALIGNED, REAL)
        else:
            tile = listed_sum(job, outer, inner[:, None], valid, summed, GRAD, STORED, ALIGNED, REAL)
        factors = load(thin + ranks * summed + inner[None, :], (ranks < rank) & (inner[None, :] < summed), REAL)
        total += product(factors, tile, PRECISION)
        if SQUARES:
            squares += tile * tile
    out = partial + part * (rank + SQUARES) * kept + outer
    tl.store(out + ranks * kept, total, mask=(ranks < rank) & (outer < kept))
    if SQUARES:
        written = tl.where(program // stripes % rank_groups == 0, kept, 0)  # by the first group of ranks alone
        tl.store(out + rank * kept, tl.sum(squares, 0, keep_dims=True), mask=outer < written)


def ranks_at_once(thin: Tensor) -> int:
    """Return how many rows of these thin matrices a program takes. Each group of them reads the matrix again."""
    return 64 if thin.shape[1] > 32 and thin.itemsize == 4 else 16


def project_many(sums: Sequence[MatrixSum], thin: Tensor, over_rows: bool, with_squares: bool) -> Tensor:
    (count, rank, summed), kept, ranks = thin.shape, sums[0].like.shape[over_rows], ranks_at_once(thin)
    programs = count * triton.cdiv(rank, ranks) * triton.cdiv(kept, _SIDE.value)
    splits = min(triton.cdiv(summed, _DEPTH), triton.cdiv(_ENOUGH_PROGRAMS, programs))
    partial, (table, constants) = thin.new_empty(count, splits, rank + with_squares, kept), listed(sums)
    constants |= {"OVER_ROWS": over_rows, "SQUARES": int(with_squares), "RANKS": ranks, "PRECISION": precision()}
    arguments = partial, thin.contiguous(), table, rank, summed, kept, splits
    launch(_project, programs * splits, *arguments, REAL=compute_type(thin), **constants)
    return partial.sum(1)


def project(matrix: MatrixSum, thin: Tensor, over_rows: bool, with_squares: bool = False) -> Tensor:
    return project_many([matrix], thin[None], over_rows, with_squares)[0]


@triton.jit(do_not_specialize=["key", "first_row"])
def _add_lowrank(
    left: tl.tensor, right: tl.tensor,
    grad: tl.tensor, stored: tl.tensor, scales: tl.tensor, grad_scales: tl.tensor,
    rank: tl.tensor, height: tl.tensor, width: tl.tensor,
    factor: tl.float64, key: tl.tensor, first_row: tl.tensor,
    PRECISION: tl.constexpr, REAL: tl.constexpr,
) -> None:  # fmt: skip
    rows, columns, valid = _tile(tl.program_id(0), height, width)
    values = _sum_at(grad, stored, scales, grad_scales, rows, columns, valid, width, factor, REAL)
    for start in range(0, rank, _RANKS):
        ranks = start + tl.arange(0, _RANKS).to(tl.int64)
        tall = load(left + ranks[None, :] * height + rows, (ranks[None, :] < rank) & (rows < height), REAL)
        wide = load(right + ranks[:, None] * width + columns, (ranks[:, None] < rank) & (columns < width), REAL)
        values += product(tall, wide, PRECISION)
    write_tile(stored, scales, values, rows, columns, valid, width, key, first_row, 1)


def add_lowrank(matrix: MatrixSum, left: Tensor, right: Tensor, factor: float, key: int) -> None:
    arguments = (left.contiguous(), right.contiguous(), *matrix.parts, len(left), *matrix.like.shape)
    scalars, constants = (float(factor), key, matrix.first_row), {"PRECISION": precision(), "REAL": compute_type(left)}
    launch(_add_lowrank, _tiles(matrix.like), *arguments, *scalars, writes=matrix.written, **constants)


@triton.jit
def _add_scaled(
    factors: tl.tensor, table: tl.tensor, height: tl.tensor, width: tl.tensor, decay: tl.float64,
    BY_ROW: tl.constexpr,
    GRAD: tl.constexpr, STORED: tl.constexpr, WEIGHTS: tl.constexpr, ALIGNED: tl.constexpr, REAL: tl.constexpr,
) -> None:  # fmt: skip
    tiles = tl.cdiv(height, ROWS) * tl.cdiv(width, RUN)
    matrix = tl.program_id(0).to(tl.int64) // tiles
    rows, columns, valid = _tile(tl.program_id(0) % tiles, height, width)
    if BY_ROW:
        factor = load(factors + matrix * height + rows, rows < height, REAL)
    else:
        factor = load(factors + matrix * width + columns, columns < width, REAL)
    job = table + matrix * INTEGERS
    change = listed_sum(job, rows, columns, valid, width, GRAD, STORED, ALIGNED, REAL) * factor
    add_to_weights(job, change, scalar(decay, REAL), rows, columns, valid, width, WEIGHTS, ALIGNED)


def add_scaled_many(targets: Targets, sums: Sequence[MatrixSum], factors: Tensor, by_row: bool) -> None:
    (table, constants), like = listed(sums, targets), sums[0].like
    arguments = factors.contiguous(), table, *like.shape, float(targets.decay)
    constants |= {"BY_ROW": by_row, "REAL": compute_type(factors)}
    launch(_add_scaled, len(sums) * _tiles(like), *arguments, writes=tuple(targets.weights), **constants)


def add_scaled(weights: Tensor, matrix: MatrixSum, factors: Tensor, by_row: bool, decay: float, key: int) -> None:
    add_scaled_many(Targets([weights], [key], decay), [matrix], factors[None], by_row)
