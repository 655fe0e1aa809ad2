"""The L1 norms of matrices' DCT coefficients in one launch, with no copy of any matrix.

A line in Makhoul's order is laid out as `outer` by `inner`. Its FFT is then a DFT down the columns, twiddle factors and
a DFT along the rows, and both DFTs run on tensor cores. Makhoul's shift is folded into the last two.
"""

import functools
import math
from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from memopt_core.kernels.matrices import MatrixSum
from memopt_core.kernels.triton.lowrank import INTEGERS, listed, listed_sum, precision, product
from memopt_core.kernels.triton.runtime import launch

_LONGEST_DFT = 64  # the tables of a longer one would not fit in shared memory
_ENOUGH_PROGRAMS = 1024
_WARPS = 8


def _split(size: int) -> tuple[int, int] | None:
    """Return the two factors of `size` that are closest to each other, if both are short enough."""
    outer = next(factor for factor in range(math.isqrt(size), 0, -1) if size % factor == 0)
    return (outer, size // outer) if size // outer <= _LONGEST_DFT else None


@functools.lru_cache(maxsize=16)
def _tables(outer: int, inner: int, padded: int, device: torch.device) -> Tensor:
    """Return the real and imaginary parts of the first DFT, the twiddle factors and the second DFT."""
    size, across = outer * inner, torch.arange(padded, dtype=torch.float64, device="cpu")
    down = across[:, None]
    turns = down * across / outer, down * (across + 0.25) / size, (down + 0.25) * across / inner
    angles = torch.stack(turns) * (-2 * math.pi)
    return torch.stack([angles.cos(), angles.sin()], 1).to(device, torch.float32)


@triton.jit(do_not_specialize=["outer", "inner", "shares"])
def _norms(
    partial: tl.tensor, tables: tl.tensor, table: tl.tensor,
    outer: tl.tensor, inner: tl.tensor, lines: tl.tensor, shares: tl.tensor,
    OVER_ROWS: tl.constexpr, PADDED: tl.constexpr,
    GRAD: tl.constexpr, STORED: tl.constexpr, ALIGNED: tl.constexpr, PRECISION: tl.constexpr,
) -> None:  # fmt: skip
    program, size = tl.program_id(0).to(tl.int64), outer * inner
    down, across = tl.arange(0, PADDED)[:, None], tl.arange(0, PADDED)[None, :]
    valid, order = (down < outer) & (across < inner), (down * inner + across).to(tl.int64)
    places = tl.where(2 * order < size, 2 * order, 2 * (size - order) - 1)
    job, factors, area = table + program // shares * INTEGERS, tables + down * PADDED + across, PADDED * PADDED
    total, line = tl.zeros((PADDED, PADDED), tl.float32), program % shares  # neighbours share their cache lines
    while line < lines:
        if OVER_ROWS:
            values = listed_sum(job, places, line, valid, lines, GRAD, STORED, ALIGNED, tl.float32)
        else:
            values = listed_sum(job, line, places, valid, size, GRAD, STORED, ALIGNED, tl.float32)
        real = product(tl.load(factors), values, PRECISION)
        imaginary = product(tl.load(factors + area), values, PRECISION)
        cosine, sine = tl.load(factors + 2 * area), tl.load(factors + 3 * area)
        coefficients = product(real * cosine - imaginary * sine, tl.load(factors + 4 * area), PRECISION)
        coefficients -= product(real * sine + imaginary * cosine, tl.load(factors + 5 * area), PRECISION)
        total += tl.abs(coefficients)
        line += shares
    frequencies = down + across * outer
    lengths = tl.sqrt(tl.where(frequencies == 0, 1.0, 2.0) / size)
    tl.store(partial + program * size + frequencies, total * lengths, mask=valid)


def dct_l1_norms(sums: Sequence[MatrixSum], over_rows: bool) -> Tensor | None:
    like = sums[0].like
    size, lines = like.shape[not over_rows], like.shape[over_rows]
    if sums[0].dtype != torch.float32 or (sides := _split(size)) is None:
        return None
    padded, shares = max(16, triton.next_power_of_2(sides[1])), min(lines, triton.cdiv(_ENOUGH_PROGRAMS, len(sums)))
    partial, (table, constants) = like.new_empty(len(sums), shares, size, dtype=torch.float32), listed(sums)
    constants |= {"OVER_ROWS": over_rows, "PADDED": padded, "PRECISION": precision()}
    arguments = partial, _tables(*sides, padded, like.device), table, *sides, lines, shares
    launch(_norms, len(sums) * shares, *arguments, num_warps=_WARPS, **constants)
    return partial.sum(1)
