"""Thin products with a gradient plus its error, and low-rank updates of an error or a weight."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from memopt_core.kernels import matrices
from memopt_core.kernels.matrices import MatrixSum, runs_in
from memopt_core.kernels.triton.formats import load, noise_bits, scalar, store
from memopt_core.kernels.triton.runtime import compute_type, launch

_RUN = tl.constexpr(matrices.RUN)
_INT8_LIMIT = tl.constexpr(matrices.INT8_LIMIT)
_RUN_NOISE_STEP = tl.constexpr(matrices.RUN_NOISE_STEP)
_SMALLEST_SCALE = tl.constexpr(matrices.SMALLEST_SCALE)
_ROWS = tl.constexpr(32)
_RANKS = tl.constexpr(16)
_SIDE = tl.constexpr(32)
_DEPTH = tl.constexpr(512)  # of the summed side in one program; the partial sums are added in a fixed order


@triton.jit
def _values_at(
    part: tl.tensor, scales: tl.tensor,
    rows: tl.tensor, columns: tl.tensor, valid: tl.tensor, width: tl.tensor,
    REAL: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    if scales is None:
        values = load(part + rows * width + columns, valid, REAL)
    else:
        values = tl.load(part + rows * width + columns, mask=valid, other=0).to(REAL)
        values *= load(scales + rows * tl.cdiv(width, _RUN) + columns // _RUN, valid, REAL)
    return values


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
        total = _values_at(stored, scales, rows, columns, valid, width, REAL) * scalar(factor, REAL)
    if grad is not None:
        total += _values_at(grad, grad_scales, rows, columns, valid, width, REAL)
    return total


@triton.jit
def _tile_of_program(width: tl.tensor) -> tl.tensor:
    program, runs = tl.program_id(0).to(tl.int64), tl.cdiv(width, _RUN)
    return program // runs * _ROWS + tl.arange(0, _ROWS)[:, None], program % runs


@triton.jit
def _read(
    out: tl.tensor,
    grad: tl.tensor, stored: tl.tensor, scales: tl.tensor, grad_scales: tl.tensor, width: tl.tensor,
    first_row: tl.tensor, first_column: tl.tensor, out_height: tl.tensor, out_width: tl.tensor,
    REAL: tl.constexpr,
) -> None:  # fmt: skip
    rows, run = _tile_of_program(out_width)
    columns = run * _RUN + tl.arange(0, _RUN)[None, :]
    valid = (rows < out_height) & (columns < out_width)
    values = _sum_at(
        grad, stored, scales, grad_scales, first_row + rows, first_column + columns, valid, width, 1.0, REAL
    )
    tl.store(out + rows * out_width + columns, values, mask=valid)


def _precision() -> str:
    """Choose `tl.dot`'s precision. Three TF32 products are as exact as fp32, and AMD's matrix cores take fp32."""
    return "ieee" if torch.version.hip else "tf32x3"


def _tiles(tensor: Tensor) -> Any:
    return triton.cdiv(len(tensor), _ROWS.value) * runs_in(tensor.shape[1])


def read_sum(matrix: MatrixSum, rows: slice, columns: slice) -> Tensor:
    out = matrix.like.new_empty(matrix.like[rows, columns].shape, dtype=matrix.dtype)
    sizes = (matrix.like.shape[1], rows.start or 0, columns.start or 0, *out.shape)
    launch(_read, _tiles(out), out, *matrix.parts, *sizes, REAL=compute_type(out))
    return out


@triton.jit
def _project(
    partial: tl.tensor, thin: tl.tensor,
    grad: tl.tensor, stored: tl.tensor, scales: tl.tensor, grad_scales: tl.tensor,
    rank: tl.tensor, summed: tl.tensor, kept: tl.tensor,
    OVER_ROWS: tl.constexpr, SQUARES: tl.constexpr, RANKS: tl.constexpr, PRECISION: tl.constexpr, REAL: tl.constexpr,
) -> None:  # fmt: skip
    program, stripes, rank_groups = tl.program_id(0).to(tl.int64), tl.cdiv(kept, _SIDE), tl.cdiv(rank, RANKS)
    outer = program % stripes * _SIDE + tl.arange(0, _SIDE)[None, :]
    ranks = program // stripes % rank_groups * RANKS + tl.arange(0, RANKS)[:, None]
    split = program // stripes // rank_groups
    total, squares = tl.zeros((RANKS, _SIDE), REAL), tl.zeros((_SIDE, _SIDE), REAL)
    for start in range(split * _DEPTH, tl.minimum((split + 1) * _DEPTH, summed), _SIDE):
        inner = start + tl.arange(0, _SIDE).to(tl.int64)
        valid = (inner[:, None] < summed) & (outer < kept)
        if OVER_ROWS:
            tile = _sum_at(grad, stored, scales, grad_scales, inner[:, None], outer, valid, kept, 1.0, REAL)
        else:
            tile = _sum_at(grad, stored, scales, grad_scales, outer, inner[:, None], valid, summed, 1.0, REAL)
        factors = load(thin + ranks * summed + inner[None, :], (ranks < rank) & (inner[None, :] < summed), REAL)
        if tl.float64 == REAL:
            total += tl.sum(factors[:, :, None] * tile[None, :, :], 1)
        else:
            total += tl.dot(factors, tile, input_precision=PRECISION)
        if SQUARES:
            squares += tile * tile
    out = partial + split * (rank + SQUARES) * kept + outer
    tl.store(out + ranks * kept, total, mask=(ranks < rank) & (outer < kept))
    if SQUARES:
        written = tl.where(program // stripes % rank_groups == 0, kept, 0)  # by the first group of ranks alone
        tl.store(out + rank * kept, tl.sum(squares, 0, keep_dims=True), mask=outer < written)


def project(matrix: MatrixSum, thin: Tensor, over_rows: bool, with_squares: bool = False) -> Tensor:
    (rank, summed), kept = thin.shape, matrix.like.shape[over_rows]
    partial = thin.new_empty(triton.cdiv(summed, _DEPTH.value), rank + with_squares, kept)
    ranks = 64 if rank > 32 and thin.itemsize == 4 else _RANKS.value  # each group of them reads the matrix again
    programs = len(partial) * triton.cdiv(rank, ranks) * triton.cdiv(kept, _SIDE.value)
    arguments = (partial, thin.contiguous(), *matrix.parts, rank, summed, kept)
    constants = {"OVER_ROWS": over_rows, "SQUARES": int(with_squares), "RANKS": ranks, "PRECISION": _precision()}
    launch(_project, programs, *arguments, REAL=compute_type(thin), writes=(), **constants)
    return partial.sum(0)


@triton.jit(do_not_specialize=["key", "first_row"])
def _add_lowrank(
    left: tl.tensor, right: tl.tensor,
    grad: tl.tensor, stored: tl.tensor, scales: tl.tensor, grad_scales: tl.tensor,
    rank: tl.tensor, height: tl.tensor, width: tl.tensor,
    factor: tl.float64, key: tl.tensor, first_row: tl.tensor,
    PRECISION: tl.constexpr, REAL: tl.constexpr,
) -> None:  # fmt: skip
    """Add `leftᵀ·right` to a tile and store it. The tile is one run wide, so that its program can requantise it."""
    rows, run = _tile_of_program(width)
    places = tl.arange(0, _RUN)[None, :]
    columns = run * _RUN + places
    valid = (rows < height) & (columns < width)
    values = _sum_at(grad, stored, scales, grad_scales, rows, columns, valid, width, factor, REAL)
    if tl.float64 == REAL:
        lefts, rights = left + rows, right + columns
        for _ in range(rank):
            values += load(lefts, rows < height, REAL) * load(rights, columns < width, REAL)
            lefts, rights = lefts + height, rights + width
    else:
        for start in range(0, rank, _RANKS):
            ranks = start + tl.arange(0, _RANKS).to(tl.int64)
            tall = load(left + ranks[None, :] * height + rows, (ranks[None, :] < rank) & (rows < height), REAL)
            wide = load(right + ranks[:, None] * width + columns, (ranks[:, None] < rank) & (columns < width), REAL)
            values = tl.dot(tall, wide, values, input_precision=PRECISION)
    if scales is None:
        store(stored + rows * width + columns, values, valid, noise_bits(key, (first_row + rows) * width + columns))
    else:
        narrow = tl.where(valid, values, 0).to(tl.float32)
        largest = tl.max(narrow.to(tl.int32, bitcast=True) & 0x7FFFFFFF, 1, keep_dims=True)  # lets a NaN win
        scale = largest.to(tl.float32, bitcast=True) / _INT8_LIMIT
        runs = tl.cdiv(width, _RUN)
        noise = noise_bits(key, (first_row + rows) * runs + run) + places.to(tl.uint32) * _RUN_NOISE_STEP
        steps = narrow * tl.where(scale > _SMALLEST_SCALE, 1 / scale, 0) + (noise >> 16).to(tl.float32) / 65536
        codes = tl.minimum(tl.maximum(tl.floor(steps), -_INT8_LIMIT), _INT8_LIMIT)
        tl.debug_barrier()  # other warps may still be reading the old scale
        tl.store(stored + rows * width + columns, codes.to(tl.int8), mask=valid)
        tl.store(scales + rows * runs + run, scale, mask=rows < height)


def add_lowrank(matrix: MatrixSum, left: Tensor, right: Tensor, factor: float, key: int) -> None:
    arguments = (left.contiguous(), right.contiguous(), *matrix.parts, len(left), *matrix.like.shape)
    scalars, constants = (float(factor), key, matrix.first_row), {"PRECISION": _precision(), "REAL": compute_type(left)}
    launch(_add_lowrank, _tiles(matrix.like), *arguments, *scalars, writes=matrix.written, **constants)


@triton.jit(do_not_specialize=["key", "first_row"])
def _add_scaled(
    weights: tl.tensor, factors: tl.tensor,
    grad: tl.tensor, stored: tl.tensor, scales: tl.tensor, grad_scales: tl.tensor,
    height: tl.tensor, width: tl.tensor,
    decay: tl.float64, key: tl.tensor, first_row: tl.tensor,
    BY_ROW: tl.constexpr, REAL: tl.constexpr,
) -> None:  # fmt: skip
    rows, run = _tile_of_program(width)
    columns = run * _RUN + tl.arange(0, _RUN)[None, :]
    valid, places = (rows < height) & (columns < width), weights + rows * width + columns
    factor = load(factors + rows, rows < height, REAL) if BY_ROW else load(factors + columns, columns < width, REAL)
    change = _sum_at(grad, stored, scales, grad_scales, rows, columns, valid, width, 1.0, REAL) * factor
    values = change + load(places, valid, REAL) * scalar(decay, REAL)
    store(places, values, valid, noise_bits(key, (first_row + rows) * width + columns))


def add_scaled(weights: Tensor, matrix: MatrixSum, factors: Tensor, by_row: bool, decay: float, key: int) -> None:
    arguments = (weights, factors.contiguous(), *matrix.parts, *weights.shape, float(decay), key, matrix.first_row)
    launch(_add_scaled, _tiles(weights), *arguments, BY_ROW=by_row, REAL=compute_type(factors), writes=(weights,))
