"""Moving a tile between a `MatrixSum` and a buffer in cache: dequantise-and-add, and quantise."""

from typing import Any

import numpy as np
import torch
from numba import float32, int32, types, uint32
from numba.extending import overload

from memopt_core.kernels.cpu.formats import INLINED, load, noise_bits, store
from memopt_core.kernels.cpu.intrinsics import bits_of_float, float_from_bits, never_inlined
from memopt_core.kernels.cpu.runtime import Array, as_array, empty_array, helper, inline, uncounted
from memopt_core.kernels.matrices import INT8_LIMIT, RUN, RUN_NOISE_STEP, SMALLEST_SCALE, MatrixSum

_RUN_NOISE = (np.arange(RUN) * RUN_NOISE_STEP).astype(np.uint32)


def flat_parts(matrix: MatrixSum) -> list[Array]:
    dtypes = matrix.like.dtype, matrix.like.dtype, torch.float32, torch.float32
    return [
        empty_array(dtype) if part is None else as_array(part).reshape(-1)
        for part, dtype in zip(matrix.parts, dtypes, strict=True)
    ]


@inline
def _scale_at(scales: Array, row: int, width: int, run: int, factor: Any) -> Any:
    return factor * scales[row * ((width + RUN - 1) // RUN) + run] if len(scales) else factor


@inline
def _read_run(out: Array, start: int, matrix: Any, origin: int, count: int, scale: Any, grad_scale: Any) -> None:
    grad, stored, real = matrix[0], matrix[1], out.dtype.type
    if len(stored) == 0:
        for index in range(count):
            out[np.uintp(start + index)] = real(load(grad, origin + index)) * grad_scale
    elif len(grad) == 0:
        for index in range(count):
            out[np.uintp(start + index)] = real(load(stored, origin + index)) * scale
    else:
        for index in range(count):
            held = real(load(stored, origin + index)) * scale
            out[np.uintp(start + index)] = held + real(load(grad, origin + index)) * grad_scale


@uncounted
def read_row(out: Array, start: int, matrix: Any, row: int, column: int, count: int, factor: Any) -> None:
    """Read part of a row into `out`. `matrix` is (grad, stored, scales, width, grad_scales), flat, empty if absent."""
    never_inlined()
    _, _, scales, width, grad_scales = matrix
    one, origin, first = out.dtype.type(1), row * width + column, 0
    if len(scales) == 0 and len(grad_scales) == 0:
        _read_run(out, start, matrix, origin, count, factor, one)
        return
    while first < count:
        run = (column + first) // RUN
        length = min(count, (run + 1) * RUN - column) - first
        scale, grad_scale = _scale_at(scales, row, width, run, factor), _scale_at(grad_scales, row, width, run, one)
        if length == RUN:  # a known length unrolls
            _read_run(out, start + first, matrix, origin + first, RUN, scale, grad_scale)
        else:
            _read_run(out, start + first, matrix, origin + first, length, scale, grad_scale)
        first += length


@uncounted
def read_runs(out: Any, matrix: Any, row: int, rows: int, column: int, factor: Any) -> None:
    """Read the run that starts at this column in each of these rows. `out` is (array, start, row stride)."""
    never_inlined()
    (_, _, scales, width, grad_scales), one, run = matrix, out[0].dtype.type(1), column // RUN
    for index in range(rows):
        start, at = out[1] + index * out[2], row + index
        scale, grad_scale = _scale_at(scales, at, width, run, factor), _scale_at(grad_scales, at, width, run, one)
        _read_run(out[0], start, matrix, at * width + column, min(RUN, width - column), scale, grad_scale)


@helper(fastmath={"reassoc"})
def sum_of_squares(values: Array) -> Any:
    total = values.dtype.type(0)
    for index in range(len(values)):
        total += values[np.uintp(index)] * values[np.uintp(index)]
    return total


@inline
def _quantise_run(values: Array, start: int, codes: Array, origin: int, count: int, noise: Any) -> Any:
    largest = int32(0)
    for index in range(count):  # as integers, which vectorises and lets a NaN win
        largest = max(largest, int32(bits_of_float(float32(values[np.uintp(start + index)])) & 0x7FFFFFFF))
    scale = float_from_bits(uint32(largest)) / float32(INT8_LIMIT)
    if not float32(SMALLEST_SCALE) < scale < float32(np.inf):
        for index in range(count):
            codes[np.uintp(origin + index)] = 0
        return scale
    inverse = float32(2**16) / scale  # fixed point, so that the noise is added and floored as integers
    for index in range(count):
        fixed = int32(float32(values[np.uintp(start + index)]) * inverse)
        code = int32(int32(fixed + int32(uint32(noise + _RUN_NOISE[index]) >> 16)) >> 16)
        codes[np.uintp(origin + index)] = max(min(code, int32(INT8_LIMIT)), int32(-INT8_LIMIT))
    return scale


def write_row(values: Array, start: int, matrix: Any, row: int, column: int, count: int, noise: Any) -> None:
    """Store `count` values from a column that starts a run. `noise` is (key, first_row)."""
    raise TypeError("write_row is for compiled code only")


@overload(write_row, jit_options=INLINED, strict=False)
def _write_row(values: Any, start: Any, matrix: Any, row: Any, column: Any, count: Any, noise: Any) -> Any:
    def as_codes(values: Array, start: int, matrix: Any, row: int, column: int, count: int, noise: Any) -> None:
        _, codes, scales, width, _ = matrix
        runs = (width + RUN - 1) // RUN
        for first in range(0, count, RUN):
            run, origin = row * runs + (column + first) // RUN, row * width + column + first
            bits = noise_bits(noise[0], noise[1] * runs + run)
            if count - first >= RUN:
                scales[run] = _quantise_run(values, start + first, codes, origin, RUN, bits)
            else:
                scales[run] = _quantise_run(values, start + first, codes, origin, count - first, bits)

    def as_floats(values: Array, start: int, matrix: Any, row: int, column: int, count: int, noise: Any) -> None:
        _, stored, _, width, _ = matrix
        origin = row * width + column
        for index in range(count):
            bits = noise_bits(noise[0], noise[1] * width + origin + index)
            store(stored, origin + index, values[np.uintp(start + index)], bits)

    return as_codes if matrix[1].dtype == types.int8 else as_floats
