"""Passes in which a program projects a band of the sum, and then reads it again to use the result.

A tile has the basis's side first, so it is transposed if the basis is on the right.
"""

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from memopt_core.kernels.interface import gradient_limit
from memopt_core.kernels.matrices import MatrixSum
from memopt_core.kernels.sweeps import Descent, Stretched, Targets, written_by
from memopt_core.kernels.triton.adam import bounded
from memopt_core.kernels.triton.formats import load, scalar
from memopt_core.kernels.triton.lowrank import ranks_at_once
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
    write_error,
)

_ENOUGH_PROGRAMS = 512  # each has a partial product of its own
_RANKS = tl.constexpr(16)
_WARPS = 8


@triton.jit
def _tile(
    places: tl.tensor, lines: tl.tensor, side: tl.tensor, other_side: tl.tensor, LEFT: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """Return the rows and columns of these places in these lines, which of them exist, and the matrix's width."""
    valid = (places[:, None] < side) & (lines[None, :] < other_side)
    if LEFT:
        rows, columns, width = places[:, None], lines[None, :], other_side
    else:
        rows, columns, width = lines[None, :], places[:, None], side
    return rows, columns, valid, width


@triton.jit
def _thin(
    stack: tl.tensor, ranks: tl.tensor, rank: tl.tensor, places: tl.tensor, side: tl.tensor
) -> tuple[tl.tensor, ...]:
    """Return the pointers to these entries of a thin matrix, and which of them exist."""
    return stack + ranks[:, None] * side + places[None, :], (ranks[:, None] < rank) & (places[None, :] < side)


@triton.jit
def _projected(
    job: tl.tensor, basis: tl.tensor, ranks: tl.tensor, rank: tl.tensor,
    lines: tl.tensor, side: tl.tensor, other_side: tl.tensor,
    LEFT: tl.constexpr, DEPTH: tl.constexpr,
    GRAD: tl.constexpr, STORED: tl.constexpr, ALIGNED: tl.constexpr, PRECISION: tl.constexpr, REAL: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    total = tl.zeros((ranks[:, None] + lines[None, :]).shape, REAL)
    for start in range(0, side, DEPTH):
        places = start + tl.arange(0, DEPTH).to(tl.int64)
        rows, columns, valid, width = _tile(places, lines, side, other_side, LEFT)
        vectors, exists = _thin(basis, ranks, rank, places, side)
        tile = listed_sum(job, rows, columns, valid, width, GRAD, STORED, ALIGNED, REAL)
        total += product(load(vectors, exists, REAL), tile, PRECISION)
    return total


@triton.jit(do_not_specialize=["rank", "shares"])
def _stretch(
    basis: tl.tensor, blended: tl.tensor, products: tl.tensor, peaks: tl.tensor, table: tl.tensor,
    rank: tl.tensor, side: tl.tensor, other_side: tl.tensor, shares: tl.tensor, weight: tl.float64,
    LEFT: tl.constexpr, DEPTH: tl.constexpr, LINES: tl.constexpr, RANKS: tl.constexpr,
    GRAD: tl.constexpr, STORED: tl.constexpr, ALIGNED: tl.constexpr, PRECISION: tl.constexpr, REAL: tl.constexpr,
) -> None:  # fmt: skip
    program, groups = tl.program_id(0).to(tl.int64), tl.cdiv(rank, RANKS)
    ranks, share = program % groups * RANKS + tl.arange(0, RANKS), program // groups
    matrix, band = share // shares, share % shares
    job, basis, blended = table + matrix * INTEGERS, basis + matrix * rank * side, blended + matrix * rank * other_side
    peak = tl.load(peaks + share * rank + ranks, mask=ranks < rank, other=1.0)[:, None]
    while band * LINES < other_side:
        lines = band * LINES + tl.arange(0, LINES)
        projected = _projected(
            job, basis, ranks, rank, lines, side, other_side, LEFT, DEPTH, GRAD, STORED, ALIGNED, PRECISION, REAL
        )
        kept, exists = _thin(blended, ranks, rank, lines, other_side)
        coefficients = load(kept, exists, REAL) + scalar(weight, REAL) * projected
        highest = tl.maximum(peak, tl.max(tl.abs(coefficients), 1, keep_dims=True))
        tl.debug_barrier()  # every thread has read the old values, and written the last band's products
        tl.store(kept, coefficients, mask=exists)
        for start in range(0, side, DEPTH):
            places = start + tl.arange(0, DEPTH).to(tl.int64)
            rows, columns, valid, width = _tile(places, lines, side, other_side, LEFT)
            tile = listed_sum(job, rows, columns, valid, width, GRAD, STORED, ALIGNED, REAL)
            out, is_out = _thin(products + share * rank * side, ranks, rank, places, side)
            earlier = load(out, is_out, REAL) * (peak / highest)
            tl.store(out, earlier + product(coefficients / highest, tl.trans(tile), PRECISION), mask=is_out)
        peak, band = highest, band + shares
    tl.store(peaks + share * rank + ranks[:, None], peak, mask=ranks[:, None] < rank)


def _constants(basis: Tensor, is_left: bool) -> dict[str, Any]:
    depth, lines = (ROWS.value, RUN.value) if is_left else (RUN.value, ROWS.value)
    shape = {"LEFT": is_left, "DEPTH": depth, "LINES": lines, "RANKS": ranks_at_once(basis)}
    return shape | {"PRECISION": precision(), "REAL": compute_type(basis)}


def stretch_many(sums: Sequence[MatrixSum], basis: Tensor, weight: float, memory: Tensor, is_left: bool) -> Stretched:
    (count, rank, side), other_side, (table, constants) = basis.shape, memory.shape[2], listed(sums)
    constants |= _constants(basis, is_left)
    programs = count * triton.cdiv(rank, constants["RANKS"])
    shares = min(triton.cdiv(other_side, constants["LINES"]), triton.cdiv(_ENOUGH_PROGRAMS, programs))
    peaks = basis.new_full((count, shares, rank, 1), torch.finfo(basis.dtype).tiny)
    out = Stretched(
        memory.clone(memory_format=torch.contiguous_format), basis.new_zeros(count, shares, rank, side), peaks
    )
    arguments = basis.contiguous(), *out, table, rank, side, other_side, shares, float(weight)
    launch(_stretch, programs * shares, *arguments, num_warps=_WARPS, **constants)
    return out


@triton.jit
def _along(
    basis: tl.tensor, coefficients: tl.tensor, rank: tl.tensor,
    places: tl.tensor, lines: tl.tensor, side: tl.tensor, other_side: tl.tensor,
    PRECISION: tl.constexpr, REAL: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Return a tile of `basisᵀ·coefficients`."""
    total = tl.zeros((places[:, None] + lines[None, :]).shape, REAL)
    for start in range(0, rank, _RANKS):
        ranks = start + tl.arange(0, _RANKS).to(tl.int64)
        vectors, is_vector = _thin(basis, ranks, rank, places, side)
        amounts, is_amount = _thin(coefficients, ranks, rank, lines, other_side)
        total += product(tl.trans(load(vectors, is_vector, REAL)), load(amounts, is_amount, REAL), PRECISION)
    return total


@triton.jit
def _descend(
    basis: tl.tensor, exp_avg: tl.tensor, exp_avg_sq: tl.tensor, updates: tl.tensor,
    error_basis: tl.tensor, offsets: tl.tensor, table: tl.tensor,
    rank: tl.tensor, terms: tl.tensor, side: tl.tensor, other_side: tl.tensor,
    lr: tl.float64, beta1: tl.float64, beta2: tl.float64, eps: tl.float64, decay: tl.float64, limit: tl.float64,
    correction1: tl.float64, correction2: tl.float64,
    LEFT: tl.constexpr, DEPTH: tl.constexpr, LINES: tl.constexpr, RANKS: tl.constexpr,
    GRAD: tl.constexpr, STORED: tl.constexpr, WEIGHTS: tl.constexpr, ALIGNED: tl.constexpr,
    PRECISION: tl.constexpr, REAL: tl.constexpr,
) -> None:  # fmt: skip
    program, bands = tl.program_id(0).to(tl.int64), tl.cdiv(other_side, LINES)
    matrix, lines = program // bands, program % bands * LINES + tl.arange(0, LINES)
    job, basis, first = table + matrix * INTEGERS, basis + matrix * rank * side, matrix * rank * other_side
    for group in range(0, rank, RANKS):
        ranks = group + tl.arange(0, RANKS).to(tl.int64)
        projected = _projected(
            job, basis, ranks, rank, lines, side, other_side, LEFT, DEPTH, GRAD, STORED, ALIGNED, PRECISION, REAL
        )
        at, exists = _thin(first, ranks, rank, lines, other_side)
        if offsets is not None:
            dropped = offsets + at + matrix * (terms - rank) * other_side
            tl.store(dropped, load(dropped, exists, REAL) + projected, mask=exists)
        grad = bounded(projected, limit, REAL)
        mean = scalar(beta1, REAL) * load(exp_avg + at, exists, REAL) + scalar(1 - beta1, REAL) * grad
        square = scalar(beta2, REAL) * load(exp_avg_sq + at, exists, REAL) + scalar(1 - beta2, REAL) * grad * grad
        denominator = scalar(correction1, REAL) * (tl.sqrt(square / scalar(correction2, REAL)) + scalar(eps, REAL))
        tl.store(exp_avg + at, mean, mask=exists)
        tl.store(exp_avg_sq + at, square, mask=exists)
        tl.store(updates + at, -scalar(lr, REAL) * (mean / denominator), mask=exists)
    tl.debug_barrier()  # other threads now read the updates and offsets
    for start in range(0, side, DEPTH):
        places = start + tl.arange(0, DEPTH).to(tl.int64)
        rows, columns, valid, width = _tile(places, lines, side, other_side, LEFT)
        if offsets is not None:
            vectors, amounts = error_basis + matrix * terms * side, offsets + matrix * terms * other_side
            error = listed_sum(job, rows, columns, valid, width, GRAD, STORED, ALIGNED, REAL)
            error += _along(vectors, amounts, terms, places, lines, side, other_side, PRECISION, REAL)
            write_error(job, error, rows, columns, valid, width, STORED, ALIGNED, 1 if LEFT else 0)
        change = _along(basis, updates + first, rank, places, lines, side, other_side, PRECISION, REAL)
        add_to_weights(job, change, scalar(decay, REAL), rows, columns, valid, width, WEIGHTS, ALIGNED)


def descend_many(targets: Targets, sums: Sequence[MatrixSum], descent: Descent, is_left: bool) -> None:
    basis, exp_avg, exp_avg_sq, age, adam, error_basis, offsets = descent
    (count, rank, side), other_side, (table, constants) = basis.shape, exp_avg.shape[2], listed(sums, targets)
    constants |= _constants(basis, is_left)
    error = [None if thin is None else thin.contiguous() for thin in (error_basis, offsets)]
    sizes = rank, 0 if offsets is None else offsets.shape[1], side, other_side
    scalars = *adam[:4], targets.decay, gradient_limit(basis.dtype), *adam.corrections(age)
    arguments = basis.contiguous(), exp_avg, exp_avg_sq, torch.empty_like(exp_avg), *error, table, *sizes
    programs, written = count * triton.cdiv(other_side, constants["LINES"]), written_by(targets, sums, descent)
    launch(_descend, programs, *arguments, *map(float, scalars), writes=written, num_warps=_WARPS, **constants)
