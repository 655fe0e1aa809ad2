"""The L1 norms of a matrix's DCT coefficients in one pass: each strip is read, transformed and summed in cache."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numba import prange
from torch import Tensor

from memopt_core.kernels.cpu.butterflies import ENTRY, butterfly, copy_entry, cosine_magnitudes
from memopt_core.kernels.cpu.intrinsics import LANES, SIDE, prefetch, transpose_square
from memopt_core.kernels.cpu.runtime import Array, launch, parallel, part_range, uncounted
from memopt_core.kernels.cpu.tiles import flat_parts, read_row
from memopt_core.kernels.matrices import RUN, MatrixSum

_RADICES = (8, 4, 2, 3, 5, 7)
_by_8, _by_4, _by_2, _by_3, _by_5, _by_7 = map(butterfly, _RADICES)
_PARTIAL_SUMS = 6  # fixed, so that the order of summation does not depend on the number of threads
_AHEAD = 8  # rows


@functools.lru_cache(maxsize=16)
def _plan(size: int) -> tuple[Array, ...] | None:
    """Return the radices, twiddle factors, output order and Makhoul's shifts, or None for an unsupported size."""
    radices, twiddles, places, digits, span = [], [], np.zeros(size, np.int64), np.arange(size), size
    for radix in _RADICES:
        while span % radix == 0:
            twiddles.append(np.exp(-2j * np.pi * np.outer(range(span // radix), range(radix)) / span).ravel())
            radices.append(radix)
            span //= radix
            places, digits = places + digits % radix * span, digits // radix
    if span > 1 or size % SIDE:
        return None
    shifts = np.exp(-0.5j * np.pi * np.arange(size) / size) / np.sqrt(2 * size)
    shifts[0] /= np.sqrt(2)
    pairs = [table.astype(np.complex64).view(np.float32) for table in (np.concatenate(twiddles), shifts)]
    return np.array(radices), pairs[0], places, pairs[1]


@uncounted
def _stage(radix: int, work: Array, size: int, span: int, twiddles: Array, table: int) -> None:
    gap = span // radix
    for block in range(0, size, span):
        for index in range(gap):
            start, stride, factors = (block + index) * ENTRY, gap * ENTRY, table + 2 * radix * index
            if radix == 8:
                _by_8(work, start, stride, twiddles, factors)
            elif radix == 4:
                _by_4(work, start, stride, twiddles, factors)
            elif radix == 2:
                _by_2(work, start, stride, twiddles, factors)
            elif radix == 3:
                _by_3(work, start, stride, twiddles, factors)
            elif radix == 5:
                _by_5(work, start, stride, twiddles, factors)
            else:
                _by_7(work, start, stride, twiddles, factors)


@uncounted
def _add_norms(out: Array, work: Array, strip: Array, start: int, stride: int, plan: Any) -> None:
    """Add the magnitudes of the DCT coefficients of `ENTRY` lines that lie side by side in `strip`."""
    (radices, twiddles, places, shifts), size = plan, len(out)
    for index in range(size):
        place = size - 1 - index // 2 if index % 2 else index // 2
        copy_entry(strip, start + index * stride, work, place * ENTRY)
    span, table = size, 0
    for radix in radices:
        _stage(radix, work, size, span, twiddles, table)
        span, table = span // radix, table + 2 * span
    for index in range(size):
        mirrored = places[size - index if index else 0]
        out[index] += cosine_magnitudes(work, places[index] * ENTRY, mirrored * ENTRY, shifts, 2 * index)


@uncounted
def _down_columns(out: Array, matrix: Any, column: int, strip: Array, work: Array, plan: Any) -> None:
    grad, stored, _, width, _ = matrix
    count, stride = min(RUN, width - column), RUN + LANES
    for row in range(len(out)):
        for entry in range(0, RUN, LANES):
            prefetch(grad, (row + _AHEAD) * width + column + entry)
            prefetch(stored, (row + _AHEAD) * width + column + entry)
        read_row(strip, row * stride, matrix, row, column, count, np.float32(1))
        for index in range(count, RUN):
            strip[row * stride + index] = 0
    for start in range(0, count, ENTRY):
        _add_norms(out, work, strip, start, stride, plan)


@uncounted
def _along_rows(out: Array, matrix: Any, rows: Any, strip: Array, work: Array, plan: Any) -> None:
    size, stride = len(out), len(out) + LANES
    for line in range(ENTRY):
        if rows[0] + line < rows[1]:
            read_row(work, line % SIDE * stride, matrix, rows[0] + line, 0, size, np.float32(1))
        else:
            for index in range(size):
                work[line % SIDE * stride + index] = 0
        for index in range(0, size if line % SIDE == SIDE - 1 else 0, SIDE):
            transpose_square(work, index, stride, strip, index * ENTRY + line + 1 - SIDE, ENTRY)
    _add_norms(out, work, strip, 0, ENTRY, plan)


@parallel
def _norms(
    parts: int,
    out: Array, over_rows: bool, lines: int,
    grad: Array, stored: Array, scales: Array, grad_scales: Array, width: int,
    strips: Array, works: Array,
    radices: Array, twiddles: Array, places: Array, shifts: Array,
) -> None:  # fmt: skip
    together = RUN if over_rows else ENTRY
    for part in prange(parts):
        matrix, plan = (grad, stored, scales, width, grad_scales), (radices, twiddles, places, shifts)
        first_sum, last_sum = part_range(part, parts, len(out))
        for index in range(first_sum, last_sum):
            first, last = part_range(index, len(out), (lines + together - 1) // together)
            for line in range(first * together, last * together, together):
                if over_rows:
                    _down_columns(out[index], matrix, line, strips[part], works[part], plan)
                else:
                    _along_rows(out[index], matrix, (line, lines), strips[part], works[part], plan)


def dct_l1_norms(matrix: MatrixSum, over_rows: bool) -> Tensor | None:
    height, width = matrix.like.shape
    size, lines = (height, width) if over_rows else (width, height)
    if matrix.dtype != torch.float32 or (plan := _plan(size)) is None:
        return None
    out, threads = torch.zeros(_PARTIAL_SUMS, size, dtype=torch.float32), torch.get_num_threads()
    strips, works = (out.new_empty(threads, size * across) for across in (RUN + LANES if over_rows else ENTRY, ENTRY))
    launch(_norms, height * width, out, over_rows, lines, *flat_parts(matrix), width, strips, works, *plan)
    return out.sum(0)


def dct_l1_norms_many(sums: Sequence[MatrixSum], over_rows: bool) -> Tensor | None:
    found = [norms for matrix in sums if (norms := dct_l1_norms(matrix, over_rows)) is not None]
    return torch.stack(found) if found else None
