"""Work on a tile of a `MatrixSum` in cache: reading it, multiplying it by thin factors, and writing it back.

A matrix is a pointer to its row of the table, and a block of it is (row, rows, column, columns). A buffer is a pointer
and its row stride. Formats are told apart as the code runs, so only fp64 needs a build of its own.
"""

from typing import Any

import numpy as np
from llvmlite import binding
from numba import config, float32, int32, uint32

from memopt_core.kernels import matrices as field
from memopt_core.kernels.cpu.formats import load, noise_bits, store
from memopt_core.kernels.cpu.intrinsics import (
    LANES,
    at,
    bits_of_float,
    float_from_bits,
    never_inlined,
    never_inlined_or_unrolled,
    patch_product,
    pointer_at,
    prefetch_at,
)
from memopt_core.kernels.cpu.runtime import ceil, inline, spliced, uncounted
from memopt_core.kernels.matrices import INT8_LIMIT, RUN, RUN_NOISE_STEP, SMALLEST_SCALE

ROWS = 32  # of a tile, which is one run wide
_CACHE_LINE = 64
# What reading a term does to a buffer. The last adds codes to an fp32 gradient in one loop, which is the usual case.
_COPY, _ADD, _JOIN = range(3)
_RUN_NOISE = (np.arange(RUN) * RUN_NOISE_STEP).astype(np.uint32)


@inline
def _read_run(out: Any, values: Any, count: int, scale: Any, mode: int) -> None:
    if mode == _COPY:
        for index in range(count):
            out[index] = type(scale)(load(values, index)) * scale
    else:
        for index in range(count):
            out[index] += type(scale)(load(values, index)) * scale


@inline
def _join_run(out: Any, codes: Any, grad: Any, count: int, scale: Any) -> None:
    for index in range(count):
        out[index] = type(scale)(codes[index]) * scale + grad[index]


@uncounted
def _read_term(out: Any, matrix: Any, place: int, block: Any, factor: Any, mode: int) -> None:
    """Read a block of the term at `place`, times `factor`, into the buffer `out`."""
    never_inlined()
    (first_row, rows, first_column, columns), term, width = block, at(matrix, place), matrix[field.WIDTH]
    size, scales, stop = term[field.ITEMSIZE], pointer_at(term[field.SCALES], np.float32), first_column + columns
    for row in range(first_row, first_row + rows * (size > 0)):
        column = first_column
        while column < stop:
            target, count = at(out[0], (row - first_row) * out[1] + column - first_column), stop - column
            address = term[field.ADDRESS] + (row * width + column) * size
            if size == 1:
                count, scale = min(count, RUN - column % RUN), scales[row * ceil(width, RUN) + column // RUN]
                if mode == _JOIN:
                    grad = at(pointer_at(matrix[field.GRAD + field.ADDRESS], np.float32), row * width + column)
                    _join_run(target, pointer_at(address, np.int8), grad, count, factor * scale)
                else:
                    _read_run(target, pointer_at(address, np.int8), count, factor * scale, mode)
            elif size == 4:
                _read_run(target, pointer_at(address, np.float32), count, factor, mode)
            elif size == 8:
                _read_run(target, pointer_at(address, np.float64), count, factor, mode)
            elif term[field.IS_BF16]:
                _read_run(target, pointer_at(address, np.uint16), count, factor, mode)
            else:
                _read_run(target, pointer_at(address, np.int16), count, factor, mode)
            column += count


@spliced
def read_grad(out: Any, matrix: Any, block: Any) -> None:
    """Copy a block of the gradient to `out`, if there is a gradient."""
    _read_term(out, matrix, np.intp(field.GRAD), block, type(out[0][0])(1), np.intp(_COPY))


@spliced
def read_block(out: Any, matrix: Any, block: Any, factor: float, holds_grad: bool) -> None:
    """Read a block of `grad + factor·stored` into `out`, which may hold the gradient already."""
    grad_size, stored_size = matrix[field.GRAD + field.ITEMSIZE], matrix[field.STORED + field.ITEMSIZE]
    joins = not holds_grad and grad_size == 4 and stored_size == 1
    if not (holds_grad or joins):
        read_grad(out, matrix, block)
    mode = _JOIN if joins else _ADD if grad_size else _COPY
    _read_term(out, matrix, np.intp(field.STORED), block, type(out[0][0])(factor), np.intp(mode))


@inline
def _scale_of(values: Any, count: int) -> Any:
    largest = int32(0)
    for index in range(count):  # as integers, which vectorises and lets a NaN win
        largest = max(largest, int32(bits_of_float(float32(values[index])) & 0x7FFFFFFF))
    return float_from_bits(uint32(largest)) / float32(INT8_LIMIT)


@inline
def _quantise_run(codes: Any, values: Any, count: int, scale: Any, noise: Any) -> None:
    if not float32(SMALLEST_SCALE) < scale < float32(np.inf):
        for index in range(count):
            codes[index] = 0
        return
    inverse = float32(2**16) / scale  # fixed point, so that the noise is added and floored as integers
    for index in range(count):
        fixed = int32(float32(values[index]) * inverse)
        code = int32(int32(fixed + int32(uint32(noise + _RUN_NOISE[index]) >> 16)) >> 16)
        codes[index] = max(min(code, int32(INT8_LIMIT)), int32(-INT8_LIMIT))


@inline
def _round_run(stored: Any, values: Any, count: int, key: int, position: int) -> None:
    for index in range(count):
        store(stored, index, values[index], noise_bits(key, position + index))


@uncounted
def write_stored(source: Any, matrix: Any, block: Any) -> None:
    """Round or quantise a buffer into a block of the stored term. The block starts a run."""
    never_inlined()
    (first_row, rows, first_column, columns), term, width = block, at(matrix, field.STORED), matrix[field.WIDTH]
    size, scales, key = term[field.ITEMSIZE], pointer_at(term[field.SCALES], np.float32), matrix[field.KEY]
    for row in range(rows if size == 1 else 0):  # all scales come first, so that no run waits for its own
        own, values = (
            at(scales, (first_row + row) * ceil(width, RUN) + first_column // RUN),
            at(source[0], row * source[1]),
        )
        for run in range(ceil(columns, RUN)):
            own[run] = _scale_of(at(values, run * RUN), min(RUN, columns - run * RUN))
    for row in range(first_row, first_row + rows):
        values, origin = at(source[0], (row - first_row) * source[1]), row * width + first_column
        address, position = term[field.ADDRESS] + origin * size, matrix[field.FIRST_ROW] * width + origin
        if size == 1:
            for start in range(0, columns, RUN):
                run = row * ceil(width, RUN) + (first_column + start) // RUN
                noise = noise_bits(key, matrix[field.FIRST_ROW] * ceil(width, RUN) + run)
                codes = pointer_at(address + start, np.int8)
                _quantise_run(codes, at(values, start), min(RUN, columns - start), scales[run], noise)
        elif size == 4:
            _round_run(pointer_at(address, np.float32), values, columns, key, position)
        elif size == 8:
            _round_run(pointer_at(address, np.float64), values, columns, key, position)
        elif term[field.IS_BF16]:
            _round_run(pointer_at(address, np.uint16), values, columns, key, position)
        else:
            _round_run(pointer_at(address, np.int16), values, columns, key, position)


@inline
def _bytes_of(term: Any, origin: int) -> tuple[int, int]:
    return term[field.ADDRESS] + origin * term[field.ITEMSIZE], term[field.ITEMSIZE]


@inline
def tile_ahead(matrix: Any, row: int, column: int, rows: int) -> Any:
    """Describe some rows of a tile for fetching: each term's address and bytes per entry, and then the sizes."""
    width = matrix[field.WIDTH]
    origin, grad, stored = row * width + column, at(matrix, field.GRAD), at(matrix, field.STORED)
    return _bytes_of(grad, origin), _bytes_of(stored, origin), width, np.intp(rows)


@inline
def fetch_row(ahead: Any, row: int) -> None:
    """Start fetching a row of that tile into the cache."""
    for address, size in ahead[:2]:
        for byte in range(0, RUN * size, _CACHE_LINE):
            prefetch_at(address + row * ahead[2] * size + byte)


def _product(patch_rows: int, vectors: int, deepest: int) -> Any:
    """Build a matrix product from patches of this shape, which sum `deepest` terms at a time."""
    patch, patch_columns = patch_product(patch_rows, vectors), vectors * LANES

    @uncounted
    def multiply(out: Any, left: Any, right: Any, sizes: Any, adds: bool, ahead: Any) -> None:
        """`out = left·right`, or `+=` with `adds`. BLAS is slow on products this small.

        `sizes` is (height, width, depth). The last patches run over the edges, so the buffers must be padded. `left`
        has its stride along a row as a third entry. Between patches it fetches the tile `ahead`, so that memory and
        arithmetic work at the same time.
        """
        never_inlined_or_unrolled()
        (height, width, depth), due, fetched = sizes, 0, 0
        patches = ceil(depth, deepest) * ceil(width, patch_columns) * ceil(height, patch_rows)
        for step in range(0, depth, deepest):
            for column in range(0, width, patch_columns):
                for row in range(0, height, patch_rows):
                    due += ahead[3]
                    while due >= patches:
                        fetch_row(ahead, fetched)
                        due, fetched = due - patches, fetched + 1
                    patch(
                        at(out[0], row * out[1] + column), out[1],
                        at(left[0], row * left[1] + step * left[2]), left[1], left[2],
                        at(right[0], step * right[1] + column), right[1],
                        min(deepest, depth - step), adds | (step > 0),
                    )  # fmt: skip

    return multiply


# A patch has as many sums as the registers hold. Its shape changes no result.
_HAS_32_REGISTERS = "+avx512f" in (config.CPU_FEATURES or binding.get_host_cpu_features().flatten())
_WIDE_PATCH, _TALL_PATCH = ((8, 2), (16, 1)) if _HAS_32_REGISTERS else ((4, 1), (4, 1))

multiply_wide = _product(*_WIDE_PATCH, deepest=RUN)
multiply_tall = _product(*_TALL_PATCH, deepest=RUN // _TALL_PATCH[0])  # so that it has a patch for each row to fetch
