"""The L1 norms of matrices' DCT coefficients in one pass: each strip of lines is read, transformed and summed in cache.

This is Makhoul's method, on an FFT that takes `LANES` complex lines at once, which are twice as many real ones. An
*entry* is their real parts and then their imaginary parts. torch's FFT on bands takes over twice as long.
"""

import cmath
import functools
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numba import types
from numba.extending import intrinsic
from torch import Tensor

from memopt_core.kernels import matrices as field
from memopt_core.kernels.cpu.intrinsics import (
    LANES,
    SIDE,
    at,
    load_vector,
    offset,
    shuffle,
    store_vector,
    transpose_square,
)
from memopt_core.kernels.cpu.runtime import (
    Array,
    Kernel,
    ceil,
    helper,
    launch,
    part_range,
    spliced,
    thread_scratch,
    uncounted,
)
from memopt_core.kernels.cpu.tiles import fetch_row, read_block, tile_ahead
from memopt_core.kernels.matrices import INTEGERS, RUN, MatrixSum, table_of

_RADICES = (8, 4, 2, 3, 5, 7)
_ENTRY = 2 * LANES
_PARTIAL_SUMS = 6  # of each matrix; fixed, so that the order of summation does not depend on the number of threads


@dataclass
class _Complex:
    """A vector of complex numbers whose arithmetic emits LLVM instructions."""

    builder: Any
    real: Any
    imag: Any

    def _each(self, operation: Any, real: Any, imag: Any) -> "_Complex":
        pairs = (self.real, real), (self.imag, imag)
        return _Complex(self.builder, *(operation(*pair, flags=["contract"]) for pair in pairs))

    def __add__(self, other: "_Complex") -> "_Complex":
        return self._each(self.builder.fadd, other.real, other.imag)

    def __sub__(self, other: "_Complex") -> "_Complex":
        return self._each(self.builder.fsub, other.real, other.imag)

    def times_i(self) -> "_Complex":
        return _Complex(self.builder, self.builder.fneg(self.imag), self.real)

    def times(self, real: Any, imag: Any) -> "_Complex":
        return self._each(self.builder.fmul, real, real) + self.times_i()._each(self.builder.fmul, imag, imag)

    def rotated(self, steps: int, whole: int) -> "_Complex":
        """Rotate clockwise by `steps / whole` of a circle."""
        if 4 * steps % whole == 0:
            return functools.reduce(lambda value, _: value.times_i(), range(-4 * steps // whole % 4), self)
        root = cmath.exp(-2j * cmath.pi * steps / whole)
        return self.times(*(self.real.type([part] * LANES) for part in (root.real, root.imag)))


def _dft(values: Sequence[_Complex]) -> list[_Complex]:
    size = len(values)
    if size % 2:
        terms = ((value.rotated(row * place, size) for place, value in enumerate(values)) for row in range(size))
        return [functools.reduce(operator.add, row) for row in terms]
    even = _dft(values[::2])
    odd = [value.rotated(place, size) for place, value in enumerate(_dft(values[1::2]))]
    return [*map(operator.add, even, odd), *map(operator.sub, even, odd)]


@intrinsic
def _butterfly(typing_context: Any, radix: Any, entries: Any, stride: Any, twiddles: Any) -> Any:
    """Take the DFT of `radix` entries in place, and apply their twiddle factors."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        chosen, first, gap, table = arguments
        for size in _RADICES:
            with builder.if_then(builder.icmp_signed("==", chosen, chosen.type(size))):
                reals = [offset(builder, first, gap, index) for index in range(size)]
                places = [(real, offset(builder, real, gap.type(LANES), 1)) for real in reals]
                values = [_Complex(builder, *(load_vector(builder, half, LANES) for half in pair)) for pair in places]
                for index, value in enumerate(_dft(values)):
                    if index:
                        twiddle = load_vector(builder, offset(builder, table, gap.type(2), index), 2)
                        value = value.times(*(shuffle(builder, twiddle, twiddle, [part] * LANES) for part in (0, 1)))
                    store_vector(builder, value.real, places[index][0])
                    store_vector(builder, value.imag, places[index][1])
        return context.get_dummy_value()

    return types.void(types.intp, entries, types.intp, twiddles), generate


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
    if span > 1 or size == 1:
        return None
    shifts = np.exp(-0.5j * np.pi * np.arange(size) / size) / np.sqrt(2 * size)
    shifts[0] /= np.sqrt(2)
    pairs = [table.astype(np.complex64).view(np.float32) for table in (np.concatenate(twiddles), shifts)]
    return np.array(radices), pairs[0], places, pairs[1]


@uncounted
def _transform(work: Any, strip: Any, lines: int, size: int, radices: Array, twiddles: Any, ahead: Any) -> None:
    """Copy some lines of `strip` in Makhoul's order, and take their FFT. Meanwhile, fetch the rows of `ahead`."""
    for index in range(size):
        place = size - 1 - index // 2 if index % 2 else index // 2
        source, target = at(strip[0], index * strip[1]), at(work, place * _ENTRY)
        for line in range(lines):
            target[line] = source[line]
        for line in range(lines, _ENTRY):
            target[line] = 0
    span, fetched = size, 0
    for radix in radices:
        gap = span // radix
        for block in range(0, size, span):
            for index in range(gap):
                _butterfly(radix, at(work, (block + index) * _ENTRY), gap * _ENTRY, at(twiddles, 2 * radix * index))
                if fetched < ahead[3]:
                    fetch_row(ahead, fetched)
                    fetched += 1
        span, twiddles = gap, at(twiddles, 2 * span)


@helper(_nrt=False, fastmath={"reassoc", "contract"})
def _add_magnitudes(out: Any, work: Any, places: Array, shifts: Array) -> None:
    """Add each DCT coefficient's magnitudes. A frequency and its mirror image tell the two real lines apart."""
    for index in range(len(places)):
        own, mirrored = at(work, places[index] * _ENTRY), at(work, places[-index] * _ENTRY)
        cosine, sine, total = shifts[2 * index], shifts[2 * index + 1], out[index]
        for real in range(LANES):
            imag = real + LANES
            first = (own[real] + mirrored[real]) * cosine - (own[imag] - mirrored[imag]) * sine
            second = (own[real] - mirrored[real]) * sine + (own[imag] + mirrored[imag]) * cosine
            total += abs(first) + abs(second)
        out[index] = total


@spliced
def _read_rows(strip: Any, tile: Any, matrix: Any, row: int, rows: int) -> None:
    """Read these rows and transpose them, so that they lie side by side."""
    width = matrix[field.WIDTH]
    for start in range(0, width, RUN):
        read_block(tile, matrix, (row, rows, start, min(RUN, width - start)), 1.0, False)
        for column in range(0, RUN, SIDE):
            for line in range(0, _ENTRY, SIDE):
                target = at(strip[0], (start + column) * strip[1] + line)
                transpose_square(at(tile[0], line * RUN + column), RUN, target, strip[1])


@Kernel
def _norms(
    part: int, parts: int, out: Array, over_rows: bool, table: Array, strips: Array, works: Array,
    radices: Array, twiddles: Array, places: Array, shifts: Array,
) -> None:  # fmt: skip
    size, lines = out.shape[1], table[0, field.WIDTH if over_rows else field.HEIGHT]
    together, work = RUN if over_rows else _ENTRY, at(works, part * works.shape[1])
    strip, runs = (at(strips, part * strips.shape[1]), RUN + LANES if over_rows else _ENTRY), size * _ENTRY // RUN
    for number in range(*part_range(part, parts, len(out))):
        matrix = at(table, number // _PARTIAL_SUMS * INTEGERS)
        for band in range(*part_range(number % _PARTIAL_SUMS, _PARTIAL_SUMS, ceil(lines, together))):
            line, count = band * together, min(together, lines - band * together)
            if over_rows:
                read_block(strip, matrix, (np.intp(0), size, line, count), 1.0, False)
            else:
                _read_rows(strip, (work, np.intp(RUN)), matrix, line, count)
            for first in range(0, count, _ENTRY):
                if over_rows:
                    ahead = tile_ahead(matrix, first // _ENTRY * runs, line + RUN, runs)
                else:  # the next rows lie together in memory
                    terms = tile_ahead(matrix, line + _ENTRY, 0, 0)
                    ahead = terms[0], terms[1], np.intp(RUN), runs
                some = at(strip[0], first), strip[1]
                _transform(work, some, min(_ENTRY, count - first), size, radices, at(twiddles, 0), ahead)
                _add_magnitudes(at(out, number * size), work, places, shifts)


def dct_l1_norms(sums: Sequence[MatrixSum], over_rows: bool) -> Tensor | None:
    like = sums[0].like
    size = like.shape[not over_rows]
    if sums[0].dtype != torch.float32 or (plan := _plan(size)) is None:
        return None
    out, padded = like.new_zeros(len(sums) * _PARTIAL_SUMS, size, dtype=torch.float32), size + -size % RUN
    strips, works = (
        thread_scratch(padded * across, out.dtype) for across in (RUN + LANES if over_rows else _ENTRY, _ENTRY)
    )
    launch(_norms, len(sums) * like.numel(), out, over_rows, table_of(sums), strips, works, *plan)
    return out.view(len(sums), _PARTIAL_SUMS, size).sum(1)
