"""The steps on either side of the FFT in Makhoul's DCT. In torch they cost twice as much as the FFT."""

import numpy as np
import torch
from numba import prange
from torch import Tensor

from memopt_core.kernels.cpu.runtime import Array, launch, parallel, part_range, serial

_LINES = 8  # transposed together
_PARTIAL_SUMS = 16  # fixed, so that the order of summation does not depend on the number of threads


@serial
def _order_range(first: int, last: int, out: Array, source: Array, size: int, transposed: bool) -> None:
    lines = len(out) // size
    if not transposed:
        for start in range(first * size, last * size, size):
            for index in range((size + 1) // 2):
                out[np.uintp(start + index)] = source[np.uintp(start + 2 * index)]
            for index in range(size // 2):
                out[np.uintp(start + size - 1 - index)] = source[np.uintp(start + 2 * index + 1)]
        return
    for first_line in range(first, last, _LINES):
        for place in range(size):
            index = 2 * place if 2 * place < size else 2 * (size - place) - 1
            for line in range(first_line, min(first_line + _LINES, last)):
                out[np.uintp(line * size + place)] = source[np.uintp(index * lines + line)]


@parallel
def _order(parts: int, out: Array, source: Array, size: int, transposed: bool) -> None:
    for part in prange(parts):
        first, last = part_range(part, parts, len(out) // size)
        _order_range(first, last, out, source, size, transposed)


def makhoul_order(rows: Tensor) -> Tensor:
    out, transposed = rows.new_empty(rows.shape), not rows.is_contiguous()
    launch(_order, out.numel(), out.view(-1), (rows.T if transposed else rows).ravel(), rows.shape[1], transposed)
    return out


@serial
def _add_norms(first: int, last: int, out: Array, spectrum: Array, twiddles: Array) -> None:
    for line in range(first, last):
        for index in range(len(twiddles) // 2):
            even, odd = np.uintp(2 * index), np.uintp(2 * index + 1)
            real, imaginary = spectrum[line, even], spectrum[line, odd]
            out[even] += abs(real * twiddles[even] - imaginary * twiddles[odd])
            out[odd] += abs(real * twiddles[odd] + imaginary * twiddles[even])


@parallel
def _norms(parts: int, out: Array, spectrum: Array, twiddles: Array) -> None:
    for part in prange(parts):
        first_sum, last_sum = part_range(part, parts, len(out))
        for index in range(first_sum, last_sum):
            first, last = part_range(index, len(out), len(spectrum))
            _add_norms(first, last, out[index], spectrum, twiddles)


def twiddled_l1_norms(spectrum: Tensor, twiddles: Tensor) -> Tensor:
    out = twiddles.new_zeros(_PARTIAL_SUMS, twiddles.numel())
    launch(_norms, spectrum.numel(), out, torch.view_as_real(spectrum).flatten(1), twiddles.view(-1))
    return out.sum(0).view_as(twiddles)
