"""Passes over a gradient plus its error: thin products, and updates of an error or a weight.

A program finds its matrix in a row of the table, and holds a tile of the sum in registers.
"""

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from memopt_core.kernels import matrices
from memopt_core.kernels.matrices import LowRank, MatrixSum, runs_in, stored_tensors, table_of
from memopt_core.kernels.triton.formats import load, noise_bits, scalar, store
from memopt_core.kernels.triton.runtime import address, compute_type, launch, on_device, type_of

INTEGERS = tl.constexpr(matrices.INTEGERS)
_GRAD, _STORED, _SCALES = map(tl.constexpr, (matrices.GRAD, matrices.STORED, matrices.SCALES))
_FIRST_ROW, _KEY = map(tl.constexpr, (matrices.FIRST_ROW, matrices.KEY))
_RUN, _ROWS = tl.constexpr(matrices.RUN), tl.constexpr(32)
_INT8_LIMIT = tl.constexpr(matrices.INT8_LIMIT)
_RUN_NOISE_STEP = tl.constexpr(matrices.RUN_NOISE_STEP)
_SMALLEST_SCALE = tl.constexpr(matrices.SMALLEST_SCALE)
_RANKS = tl.constexpr(16)
_SIDE = tl.constexpr(32)
_DEPTH = 512  # the least of the summed side in one program; the partial sums are added in a fixed order
_ENOUGH_PROGRAMS = 2048


def precision() -> str:
    """Choose `tl.dot`'s precision. Three TF32 products are as exact as fp32, and AMD's matrix cores take fp32."""
    return "ieee" if torch.version.hip else "tf32x3"


def listed(sums: Sequence[MatrixSum], keys: Sequence[int] | None = None) -> tuple[Tensor, dict[str, Any]]:
    """Return the table on the matrices' device, and the constants that say how to read it."""
    table, terms = table_of(sums, keys), {"GRAD": sums[0].grad, "STORED": sums[0].stored}
    types = {name: None if tensor is None else type_of(tensor) for name, tensor in terms.items()}
    is_aligned = not (table[:, [matrices.GRAD, matrices.STORED]] % 16).any()
    return on_device(table, sums[0].like.device), types | {"ALIGNED": is_aligned}


@triton.jit
def product(left: tl.tensor, right: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    if left.dtype == tl.float64:
        result = tl.sum(left[:, :, None] * right[None, :, :], 1)
    else:
        result = tl.dot(left, right, input_precision=PRECISION)
    return result


@triton.jit
def _values_at(
    term: tl.tensor, scales: tl.tensor,
    rows: tl.tensor, columns: tl.tensor, valid: tl.tensor, width: tl.tensor,
    REAL: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Read floats, or codes with their scales. An absent term is zero."""
    if term is None:
        values = tl.zeros(valid.shape, REAL)
    elif term.dtype.element_ty == tl.int8:
        values = tl.load(term + rows * width + columns, mask=valid, other=0).to(REAL)
        values *= load(scales + rows * tl.cdiv(width, _RUN) + columns // _RUN, valid, REAL)
    else:
        values = load(term + rows * width + columns, valid, REAL)
    return values


@triton.jit
def _listed_term(
    term: tl.tensor, rows: tl.tensor, columns: tl.tensor, valid: tl.tensor, width: tl.tensor,
    DTYPE: tl.constexpr, ALIGNED: tl.constexpr, REAL: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Read a tile of the term that starts at this place in the table."""
    if DTYPE is None:
        values = tl.zeros(valid.shape, REAL)
    else:
        scales = address(term, _SCALES, tl.float32, False)
        values = _values_at(address(term, 0, DTYPE, ALIGNED), scales, rows, columns, valid, width, REAL)
    return values


@triton.jit
def listed_sum(
    job: tl.tensor, rows: tl.tensor, columns: tl.tensor, valid: tl.tensor, width: tl.tensor,
    GRAD: tl.constexpr, STORED: tl.constexpr, ALIGNED: tl.constexpr, REAL: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    grad = _listed_term(job + _GRAD, rows, columns, valid, width, GRAD, ALIGNED, REAL)
    return grad + _listed_term(job + _STORED, rows, columns, valid, width, STORED, ALIGNED, REAL)


@triton.jit
def _tile(number: tl.tensor, height: tl.tensor, width: tl.tensor) -> tuple[tl.tensor, ...]:
    """Return the rows and columns of a tile that is one run wide, and which of its entries exist."""
    runs = tl.cdiv(width, _RUN)
    rows = number.to(tl.int64) // runs * _ROWS + tl.arange(0, _ROWS)[:, None]
    columns = number.to(tl.int64) % runs * _RUN + tl.arange(0, _RUN)[None, :]
    return rows, columns, (rows < height) & (columns < width)


def _tiles(tensor: Tensor) -> Any:
    return triton.cdiv(len(tensor), _ROWS.value) * runs_in(tensor.shape[1])


@triton.jit
def _read(
    out: tl.tensor,
    grad: tl.tensor, stored: tl.tensor, scales: tl.tensor, grad_scales: tl.tensor, width: tl.tensor,
    first_row: tl.tensor, first_column: tl.tensor, out_height: tl.tensor, out_width: tl.tensor,
    REAL: tl.constexpr,
) -> None:  # fmt: skip
    rows, columns, valid = _tile(tl.program_id(0), out_height, out_width)
    values = _values_at(grad, grad_scales, first_row + rows, first_column + columns, valid, width, REAL)
    values += _values_at(stored, scales, first_row + rows, first_column + columns, valid, width, REAL)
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
    """With `SQUARES`, each partial product has one more row: the sums of the gradient's squares."""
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
            rows, columns, width = inner[:, None], outer, kept
        else:
            rows, columns, width = outer, inner[:, None], summed
        tile = _listed_term(job + _GRAD, rows, columns, valid, width, GRAD, ALIGNED, REAL)
        if SQUARES:
            squares += tile * tile
        if STORED is not None:
            tile += _listed_term(job + _STORED, rows, columns, valid, width, STORED, ALIGNED, REAL)
        factors = load(thin + ranks * summed + inner[None, :], (ranks < rank) & (inner[None, :] < summed), REAL)
        total += product(factors, tile, PRECISION)
    out = partial + part * (rank + SQUARES) * kept + outer
    tl.store(out + ranks * kept, total, mask=(ranks < rank) & (outer < kept))
    if SQUARES:
        written = tl.where(program // stripes % rank_groups == 0, kept, 0)  # by the first group of ranks alone
        tl.store(out + rank * kept, tl.sum(squares, 0, keep_dims=True), mask=outer < written)


def project(sums: Sequence[MatrixSum], thin: Tensor, over_rows: bool, squares: Tensor | None = None) -> Tensor:
    (count, rank, summed), kept, extra = thin.shape, sums[0].like.shape[over_rows], int(squares is not None)
    ranks = 64 if rank > 32 and thin.itemsize == 4 else 16  # for each program; each group reads the matrix again
    programs = count * triton.cdiv(rank, ranks) * triton.cdiv(kept, _SIDE.value)
    splits = min(triton.cdiv(summed, _DEPTH), triton.cdiv(_ENOUGH_PROGRAMS, max(1, programs)))
    partial, (table, constants) = thin.new_empty(count, splits, rank + extra, kept), listed(sums)
    constants |= {"OVER_ROWS": over_rows, "SQUARES": extra, "RANKS": ranks, "PRECISION": precision()}
    arguments = partial, thin.contiguous(), table, rank, summed, kept, splits
    launch(_project, programs * splits, *arguments, REAL=compute_type(thin), **constants)
    total = partial.sum(1)
    if squares is not None:
        squares += total[:, rank]
    return total[:, :rank]


@triton.jit
def _write_stored(
    job: tl.tensor, values: tl.tensor, rows: tl.tensor, columns: tl.tensor, valid: tl.tensor, width: tl.tensor,
    STORED: tl.constexpr, ALIGNED: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Round or quantise a tile that is one run wide."""
    targets = address(job, _STORED, STORED, ALIGNED) + rows * width + columns
    key, first_row = tl.load(job + _KEY).to(tl.int32), tl.load(job + _FIRST_ROW)
    if targets.dtype.element_ty == tl.int8:
        narrow = tl.where(valid, values, 0).to(tl.float32)
        largest = tl.max(narrow.to(tl.int32, bitcast=True) & 0x7FFFFFFF, 1, keep_dims=True)  # lets a NaN win
        scale = largest.to(tl.float32, bitcast=True) / _INT8_LIMIT
        runs, run = tl.cdiv(width, _RUN), tl.min(columns) // _RUN
        bits = noise_bits(key, (first_row + rows) * runs + run) + (columns % _RUN).to(tl.uint32) * _RUN_NOISE_STEP
        steps = narrow * tl.where(scale > _SMALLEST_SCALE, 1 / scale, 0) + (bits >> 16).to(tl.float32) / 65536
        codes = tl.minimum(tl.maximum(tl.floor(steps), -_INT8_LIMIT), _INT8_LIMIT)
        tl.debug_barrier()  # other warps may still be reading the old scale
        tl.store(targets, codes.to(tl.int8), mask=valid)
        scales = address(job + _STORED, _SCALES, tl.float32, False)
        tl.store(scales + rows * runs + run, scale, mask=tl.max(valid.to(tl.int32), 1, keep_dims=True) > 0)
    else:
        store(targets, values, valid, noise_bits(key, (first_row + rows) * width + columns))
    return values


@triton.jit
def _store(
    table: tl.tensor, factors: tl.tensor, left: tl.tensor, right: tl.tensor,
    rank: tl.tensor, height: tl.tensor, width: tl.tensor, decay: tl.float64,
    BY_ROW: tl.constexpr,
    GRAD: tl.constexpr, STORED: tl.constexpr, ALIGNED: tl.constexpr, PRECISION: tl.constexpr, REAL: tl.constexpr,
) -> None:  # fmt: skip
    tiles = tl.cdiv(height, _ROWS) * tl.cdiv(width, _RUN)
    matrix = tl.program_id(0).to(tl.int64) // tiles
    rows, columns, valid = _tile(tl.program_id(0) % tiles, height, width)
    job = table + matrix * INTEGERS
    values = _listed_term(job + _GRAD, rows, columns, valid, width, GRAD, ALIGNED, REAL)
    if BY_ROW:
        values *= load(factors + matrix * height + rows, rows < height, REAL)
    elif factors is not None:
        values *= load(factors + matrix * width + columns, columns < width, REAL)
    values += _listed_term(job + _STORED, rows, columns, valid, width, STORED, ALIGNED, REAL) * scalar(decay, REAL)
    if left is not None:
        lefts, rights = left + matrix * rank * height + rows, right + matrix * rank * width + columns
        for start in range(0, rank, _RANKS):
            ranks = start + tl.arange(0, _RANKS).to(tl.int64)
            tall = load(lefts + ranks[None, :] * height, (ranks[None, :] < rank) & (rows < height), REAL)
            wide = load(rights + ranks[:, None] * width, (ranks[:, None] < rank) & (columns < width), REAL)
            values += product(tall, wide, PRECISION)
    _write_stored(job, values, rows, columns, valid, width, STORED, ALIGNED)


def store_sums(
    sums: Sequence[MatrixSum],
    keys: Sequence[int],
    decay: float = 1.0,
    factors: Tensor | None = None,
    lowrank: LowRank | None = None,
) -> None:
    like, (table, constants) = sums[0].like, listed(sums, keys)
    thin = [None if stack is None else stack.contiguous() for stack in (factors, *(lowrank or (None, None)))]
    rank = 0 if lowrank is None else lowrank[0].shape[1]
    by_row = factors is not None and factors.shape[1:] == (len(like), 1)
    constants |= {"BY_ROW": by_row, "PRECISION": precision(), "REAL": compute_type(sums[0])}
    arguments = table, *thin, rank, *like.shape, float(decay)
    launch(_store, len(sums) * _tiles(like), *arguments, writes=stored_tensors(sums), **constants)
