"""Products of one tile, of `ROWS` by `RUN` entries, with thin factors. BLAS is slow on products this small.

Operands are padded, so that a patch may run over their edges. Between its patches a product fetches the tile `ahead`,
so that memory and arithmetic work at the same time.
"""

from typing import Any

import numpy as np

from memopt_core.kernels.cpu.intrinsics import (
    LANES,
    TALL_PATCH,
    WIDE_PATCH,
    never_inlined,
    never_inlined_or_unrolled,
    patch_product,
    prefetch_at,
)
from memopt_core.kernels.cpu.runtime import Array, inline, serial, spliced, uncounted
from memopt_core.kernels.cpu.tiles import read_runs, write_row
from memopt_core.kernels.matrices import RUN

ROWS = 32
TILE = ROWS * RUN

_wide_product, _tall_product = patch_product(*WIDE_PATCH), patch_product(*TALL_PATCH)
_WIDE_ROWS, _WIDE_COLUMNS, _TALL_ROWS = WIDE_PATCH[0], WIDE_PATCH[1] * LANES, TALL_PATCH[0]
_CACHE_LINE = 64


@inline
def ceil(size: int, unit: int) -> int:
    return (size + unit - 1) // unit


@inline
def operand(array: Array, start: int, row_stride: int) -> Any:
    return array, np.intp(start), np.intp(row_stride)


@serial
def aligned_zeros(size: int, like: Array) -> Any:
    """Return zeros that start a cache line, so that no vector straddles two."""
    never_inlined_or_unrolled()
    spare = np.zeros(size + _CACHE_LINE, like.dtype)
    start = -np.int64(spare.ctypes.data) % _CACHE_LINE // spare.itemsize
    return spare[start : start + size]


@inline
def tile_ahead(matrix: Any, row: int, column: int, rows: int) -> Any:
    """Describe these rows of a tile for fetching: each part's address and bytes per entry, and then the sizes."""
    (grad, stored, _, width, _), origin = matrix, row * matrix[3] + column
    first, second = grad.itemsize * (len(grad) > 0), stored.itemsize * (len(stored) > 0)
    addresses = np.intp(grad.ctypes.data) + origin * first, np.intp(stored.ctypes.data) + origin * second
    return addresses[0], first, addresses[1], second, width, np.intp(rows)


@inline
def _fetch_row(ahead: Any, row: int) -> None:
    if row < ahead[5]:
        for address, size in (ahead[:2], ahead[2:4]):
            for byte in range(0, RUN * size, _CACHE_LINE):
                prefetch_at(address + row * ahead[4] * size + byte)


@spliced
def read_tile(tile: Any, matrix: Any, height: int, row: int, column: int, factor: Any) -> None:
    """Read the tile that has this corner, with zeros beyond the matrix."""
    rows = min(ROWS, height - row)
    if rows < ROWS or matrix[3] - column < RUN:
        clear(tile[0], tile[1], np.intp(TILE))
    read_runs(tile, matrix, row, rows, column, factor)


@uncounted
def write_tile(tile: Any, matrix: Any, height: int, row: int, column: int, noise: Any) -> None:
    never_inlined()
    for index in range(min(ROWS, height - row)):
        write_row(tile[0], tile[1] + index * RUN, matrix, row + index, column, min(RUN, matrix[3] - column), noise)


@uncounted
def clear(array: Array, start: int, count: int) -> None:
    never_inlined()
    for index in range(count):
        array[np.uintp(start + index)] = 0


@uncounted
def add_wide(out: Any, left: Any, step: int, right: Any, height: int, depth: int, ahead: Any) -> None:
    """`out += left·right`, which is `height` by `RUN`. `step` is the stride along a row of `left`."""
    never_inlined_or_unrolled()
    fetched = 0
    for column in range(0, RUN, _WIDE_COLUMNS):
        for row in range(0, height, _WIDE_ROWS):
            _fetch_row(ahead, fetched)
            fetched, at, first = fetched + 1, out[1] + row * out[2] + column, left[1] + row * left[2]
            _wide_product(
                out[0], at, out[2], left[0], first, left[2], step, right[0], right[1] + column, right[2], depth
            )
    for row in range(fetched, ahead[5]):
        _fetch_row(ahead, row)


@uncounted
def add_tall(out: Any, tile: Any, right: Any, width: int, ahead: Any) -> None:
    """`out += tile·right`, which is `ROWS` by `width`."""
    never_inlined_or_unrolled()
    fetched, depth = 0, tile[2] // _TALL_ROWS  # so that there are as many patches as rows to fetch
    for step in range(0, tile[2], depth):
        for row in range(0, ROWS, _TALL_ROWS):
            _fetch_row(ahead, fetched)
            fetched, first = fetched + 1, tile[1] + row * RUN + step
            for column in range(0, width, LANES):
                at, second = out[1] + row * out[2] + column, right[1] + step * right[2] + column
                _tall_product(out[0], at, out[2], tile[0], first, RUN, 1, right[0], second, right[2], depth)


@uncounted
def copy_block(out: Any, source: Any, height: int, width: int, transposed: bool) -> None:
    """Copy `height` by `width` entries of `source`, or their transpose."""
    never_inlined_or_unrolled()
    down, across = (1, out[2]) if transposed else (out[2], 1)
    for row in range(height):
        first, to = source[1] + row * source[2], out[1] + row * down
        for column in range(width):
            out[0][np.uintp(to + column * across)] = source[0][np.uintp(first + column)]
