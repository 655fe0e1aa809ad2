"""Passes that form a band of the sum in cache, project it, and use the result on that band.

A band is a line of tiles, down the matrix if the basis is on the left and across it otherwise. A thread takes a *share*
of a matrix's bands at a time. Shares depend on the shape alone, so no result depends on the number of threads.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numba import prange
from torch import Tensor

from memopt_core.kernels import sweeps as field
from memopt_core.kernels.cpu.adam import advance_moments, pack_scalars, unpack_scalars
from memopt_core.kernels.cpu.formats import load
from memopt_core.kernels.cpu.intrinsics import LANES, array_at, never_inlined, never_inlined_or_unrolled
from memopt_core.kernels.cpu.runtime import (
    Array,
    empty_array,
    helper,
    inline,
    launch,
    parallel,
    part_range,
    serial,
    spliced,
    uncounted,
)
from memopt_core.kernels.cpu.thin import (
    ROWS,
    TILE,
    add_tall,
    add_wide,
    aligned_zeros,
    ceil,
    clear,
    copy_block,
    operand,
    read_tile,
    tile_ahead,
    write_tile,
)
from memopt_core.kernels.cpu.tiles import flat_parts, sum_of_squares
from memopt_core.kernels.matrices import RUN, MatrixSum
from memopt_core.kernels.noise import ERROR_STREAM
from memopt_core.kernels.sweeps import Descent, Stretched, Targets, table_of, written_by

_PROJECT, _STRETCH, _DESCEND = range(3)
_LINES_PER_RANK = 32  # in a share, so that the shares' partial products are far smaller than the matrix
_FEWEST_LINES = 4 * RUN


@inline
def _at(row: Array, place: int, size: int, like: Array) -> Any:
    return array_at(row[place], size if row[place] else 0, like.dtype)


@inline
def _corner(is_left: bool, line: int, tile: int) -> tuple[int, int]:
    return (tile * ROWS, line) if is_left else (line, tile * RUN)


@inline
def _ahead(matrix: Any, band: Any, tile: int) -> Any:
    """Describe this tile of the band for fetching. After the last comes the next band's first."""
    is_left, height, line, tiles = band
    row, column = _corner(is_left, line + tile // tiles * (RUN if is_left else ROWS), tile % tiles)
    return tile_ahead(matrix, row, column, min(ROWS, height - row))


@inline
def _whole(thin: Array, start: int) -> Any:
    return operand(array_at(np.intp(thin.ctypes.data), thin.size, thin.dtype), start, thin.shape[1])


@inline
def _from(packed: Any, row: int, column: int) -> Any:
    return operand(packed[0], row * packed[2] + column, packed[2])


@serial
def _packed(thin: Array, transposed: bool) -> Any:
    """Return a thin matrix, or its transpose, as a padded operand."""
    never_inlined_or_unrolled()
    (rank, side), source = thin.shape, _whole(thin, 0)
    ranks, padded = ceil(rank, LANES) * LANES, ceil(side, RUN) * RUN + LANES
    packed = operand(aligned_zeros(ranks * padded, source[0]), 0, ranks if transposed else padded)
    copy_block(packed, source, rank, side, transposed)
    return packed


@uncounted
def _add_squares(squares: Array, tile: Any, is_left: bool) -> None:
    never_inlined()
    for row in range(ROWS):
        line = tile[0][tile[1] + row * RUN : tile[1] + (row + 1) * RUN]
        if is_left:
            for place in range(RUN):
                squares[np.uintp(place)] += line[np.uintp(place)] * line[np.uintp(place)]
        else:
            squares[row] += sum_of_squares(line)


@helper(_nrt=False, fastmath={"reassoc", "contract"})
def _gradient_squares(matrix: Any, row: int, rows: int, column: int, like: Array) -> Any:
    never_inlined()
    grad, width, total = matrix[0], matrix[3], like.dtype.type(0)
    for origin in range(row * width + column, (row + rows) * width + column, width):
        for index in range(min(RUN, width - column)):
            value = like.dtype.type(load(grad, origin + index))
            total += value * value
    return total


@inline
def _across_rows(factor: Any) -> Any:
    """Return the transpose of this operand as `add_wide` takes it, whose step is then the operand's row stride."""
    return operand(factor[0], factor[1], 1)


@spliced
def _project(
    out: Any, squares: Array, matrix: Any, band: Any, strip: Array, basis: Any, rank: int, spare: Array, total: Array
) -> None:
    """Read a band into `strip`, or through it if that has room for one tile. `out` is `rank` by `RUN`.

    If `total` has an entry, the gradient's squares are added to it.
    """
    (is_left, height, line, tiles), transpose = band, operand(spare, 0, basis[2])
    clear(out[0] if is_left else spare, 0, basis[2] * (RUN if is_left else ROWS))
    for number in range(tiles):
        (row, column), tile = _corner(is_left, line, number), operand(strip, number * TILE % len(strip), RUN)
        read_tile(tile, matrix, height, row, column, strip.dtype.type(1))
        if len(total):
            total[0] += _gradient_squares(matrix, row, min(ROWS, height - row), column, total)
        ahead = _ahead(matrix, band, number + 1)
        if is_left:
            add_wide(out, _across_rows(_from(basis, row, 0)), basis[2], tile, rank, np.intp(ROWS), ahead)
        else:
            add_tall(transpose, tile, _from(basis, column, 0), rank, ahead)
        if len(squares):
            _add_squares(squares, tile, is_left)
    copy_block(out, transpose, 0 if is_left else ROWS, rank, not is_left)


@uncounted
def _blend(lines: Array, memory: Any, weight: Any, count: int, peaks: Array, ratios: Array) -> None:
    """Replace `memory` by its blend with `lines`, and `lines` by the same over each row's peak so far."""
    never_inlined()
    for rank in range(len(peaks)):
        own, kept, peak = lines[rank * RUN :], memory[0][memory[1] + rank * memory[2] :], peaks[rank]
        for index in range(count):
            kept[np.uintp(index)] += weight * own[np.uintp(index)]
            peak = max(peak, abs(kept[np.uintp(index)]))
        for index in range(count):
            own[np.uintp(index)] = kept[np.uintp(index)] / peak
        ratios[rank], peaks[rank] = peaks[rank] / peak, peak


@uncounted
def _rescale(products: Any, ratios: Array, side: int, transposed: bool) -> None:
    never_inlined_or_unrolled()
    down, across = (1, products[2]) if transposed else (products[2], 1)
    for rank in range(len(ratios)):
        for place in range(side if ratios[rank] != 1 else 0):
            products[0][np.uintp(rank * down + place * across)] *= ratios[rank]


@uncounted
def _adam(lines: Array, exp_avg: Any, exp_avg_sq: Any, offsets: Any, sizes: Any, scalars: Array) -> None:
    """Add `lines` to the error's offsets, if there are any, and replace it by Adam's update."""
    never_inlined()
    (adam, lr, _), corrections = unpack_scalars(scalars), (scalars[8], scalars[9])
    for rank in range(sizes[0]):
        own, start = lines[rank * RUN :], exp_avg[1] + rank * exp_avg[2]
        for index in range(sizes[1] if len(offsets[0]) else 0):
            offsets[0][np.uintp(start + index)] += own[np.uintp(index)]
        for index in range(sizes[1]):
            direction = advance_moments(
                own[np.uintp(index)], exp_avg[0], exp_avg_sq[0], start + index, corrections, adam, 0
            )
            own[np.uintp(index)] = -lr * direction


@spliced
def _add_along(tile: Any, basis: Any, coefficients: Any, rank: int, corner: Any, ahead: Any) -> None:
    """`tile += basisᵀ·coefficients`, or its transpose. The factor on the rows' side is packed as a transpose."""
    left = _from(basis, corner[1], 0) if corner[0] else coefficients
    right = coefficients if corner[0] else _from(basis, 0, corner[2])
    add_wide(tile, left, np.intp(1), right, np.intp(ROWS), rank, ahead)


@spliced
def _run_share(
    mode: int, is_left: bool, lines: Any, height: int, matrix: Any, target: Any, thin: Any, scalars: Array, own: Any
) -> None:
    """Run these lines of one matrix. `own` is its row of the table, and this thread's room for a band."""
    (basis, first, second, error_basis, offsets, peaks), (row, strip) = thin, own
    (rank, side), terms, nothing = basis.shape, len(error_basis), tile_ahead(matrix, 0, 0, 0)
    across, tiles = (RUN, ceil(side, ROWS)) if is_left else (ROWS, ceil(side, RUN))
    ranks, is_wide = ceil(max(rank, terms), LANES) * LANES, is_left and mode == _DESCEND
    weights = operand(aligned_zeros(np.intp(TILE), scalars), 0, RUN)
    projected, spare = operand(aligned_zeros(ranks * RUN, scalars), 0, RUN), aligned_zeros(ranks * RUN, scalars)
    factor = operand(aligned_zeros(ranks * RUN, scalars), 0, RUN if is_wide else ranks)
    squares, ratios = aligned_zeros(RUN * (len(first) > rank), scalars), aligned_zeros(rank, scalars)
    down, dropped = _packed(basis, np.bool_(True)), operand(spare, 0, factor[2])
    along = down if is_left or mode != _DESCEND else _packed(basis, is_left)
    other = _packed(second if mode == _STRETCH else error_basis, is_left)
    for line in range(lines[0], lines[1], across):
        band, count = (is_left, height, line, tiles), min(across, lines[1] - line)
        _project(projected, squares, matrix, band, strip, down, rank, spare, peaks[: len(peaks) * (mode == _DESCEND)])
        if mode == _PROJECT:
            copy_block(_whole(first, line), projected, rank, count, np.bool_(False))
            for index in range(count if len(squares) else 0):
                first[rank, line + index], squares[index] = squares[index], 0
            continue
        if mode == _STRETCH:
            _blend(projected[0], _whole(first, line), scalars[0], count, peaks, ratios)
            _rescale(other, ratios, side if line > lines[0] else 0, is_left)
        else:
            _adam(
                projected[0], _whole(first, line), _whole(second, line), _whole(offsets, line), (rank, count), scalars
            )
            copy_block(dropped, _whole(offsets, line), terms, count, not is_wide)
        copy_block(factor, projected, rank, across, not is_wide)
        for number in range(tiles):
            (top, column), tile = _corner(is_left, line, number), operand(strip, number * TILE, RUN)
            if mode == _STRETCH and is_left:
                add_tall(_from(other, top, 0), tile, factor, rank, nothing)
            elif mode == _STRETCH:
                add_wide(_from(other, 0, column), _across_rows(factor), ranks, tile, rank, np.intp(ROWS), nothing)
            else:
                corner, key, first_row = (is_left, top, column), row[field.KEY], row[field.FIRST_ROW]
                ahead = _ahead(target, band, number + (terms == 0))
                if terms:
                    _add_along(tile, other, dropped, terms, corner, ahead)
                    write_tile(tile, matrix, height, top, column, (key ^ ERROR_STREAM, first_row))
                read_tile(weights, target, height, top, column, scalars[7])
                _add_along(weights, along, factor, rank, corner, nothing if terms else ahead)
                write_tile(weights, target, height, top, column, (key, first_row))
    if mode == _STRETCH:
        copy_block(_whole(second, 0), other, side if is_left else rank, rank if is_left else side, is_left)


@serial
def _run_shares(
    numbers: Any, mode: int, is_left: bool, sizes: Any, table: Array, likes: Any, stacks: Any, scalars: Array
) -> None:
    never_inlined_or_unrolled()
    (height, width, per_share, shares), (grad, stored, scales, weights) = sizes, likes
    tiles = ceil(height, ROWS) if is_left else ceil(width, RUN)
    strip = aligned_zeros(TILE * (1 if mode == _PROJECT else tiles), scalars)
    entries, runs, all_lines = height * width, height * ceil(width, RUN), width if is_left else height
    for number in range(numbers[0], numbers[1]):
        index, start = number // shares, number % shares * per_share
        row, apart = table[index], number if mode == _STRETCH else index
        parts = _at(row, field.GRAD, entries, grad), _at(row, field.STORED, entries, stored)
        matrix = *parts, _at(row, field.SCALES, runs, scales), width, _at(row, field.GRAD_SCALES, runs, scales)
        target = grad, _at(row, field.WEIGHTS, entries, weights), scales, width, scales
        thin = (
            stacks[0][index],
            stacks[1][index],
            stacks[2][apart],
            stacks[3][index],
            stacks[4][index],
            stacks[5][index if mode == _PROJECT else number],
        )
        lines = start, min(start + per_share, all_lines)
        _run_share(mode, is_left, lines, height, matrix, target, thin, scalars, (row, strip))


@parallel
def _run(
    parts: int,
    mode: int, is_left: bool, height: int, width: int, per_share: int, shares: int, table: Array,
    grad: Array, stored: Array, scales: Array, weights: Array,
    basis: Array, first: Array, second: Array, error_basis: Array, offsets: Array, peaks: Array,
    scalars: Array,
) -> None:  # fmt: skip
    """`grad` to `weights` are empty, and only give the dtypes. The mode says what `first` and `second` hold.

    When descending, `peaks` takes each share's sum of the gradient's squares.
    """
    for part in prange(parts):
        sizes, likes = (height, width, per_share, shares), (grad, stored, scales, weights)
        stacks = basis, first, second, error_basis, offsets, peaks
        _run_shares(part_range(part, parts, len(table) * shares), mode, is_left, sizes, table, likes, stacks, scalars)


def _shares(basis: Tensor, lines: int) -> tuple[int, int]:
    """Return the number of lines in a share, and the number of shares."""
    per_share = max(_FEWEST_LINES, -(-basis.shape[1] * _LINES_PER_RANK // RUN) * RUN)
    return per_share, -(-lines // per_share)


def _launch(
    mode: int, sums: Sequence[MatrixSum], is_left: bool, stacks: Sequence[Tensor | None], scalars: Any,
    targets: Targets | None = None, writes: tuple[Tensor, ...] = (),
) -> None:  # fmt: skip
    like, basis = sums[0].like, stacks[0]
    assert basis is not None
    grad, stored, scales, _ = (part[:0] for part in flat_parts(sums[0]))
    likely = like if like.is_floating_point() else basis  # so that all modes share one build
    weights = empty_array((likely if targets is None else targets.weights[0]).dtype)
    thin = [basis.new_empty(len(sums), 0, 0) if stack is None else stack.contiguous() for stack in stacks]
    arguments = (
        *like.shape,
        *_shares(basis, like.shape[is_left]),
        table_of(sums, targets),
        grad,
        stored,
        scales,
        weights,
    )
    launch(
        _run, len(sums) * like.numel(), mode, is_left, *arguments, *thin[:5], thin[5].flatten(1), scalars, writes=writes
    )


def project_many(sums: Sequence[MatrixSum], thin: Tensor, over_rows: bool, with_squares: bool) -> Tensor:
    out = thin.new_empty(len(sums), thin.shape[1] + with_squares, sums[0].like.shape[over_rows])
    _launch(_PROJECT, sums, over_rows, (thin, out, None, None, None, None), thin.new_empty(0))
    return out


def project(matrix: MatrixSum, thin: Tensor, over_rows: bool, with_squares: bool = False) -> Tensor:
    return project_many([matrix], thin[None], over_rows, with_squares)[0]


def stretch_many(sums: Sequence[MatrixSum], basis: Tensor, weight: float, memory: Tensor, is_left: bool) -> Stretched:
    count, rank, side = basis.shape
    blended, shares = memory.clone(memory_format=torch.contiguous_format), _shares(basis, memory.shape[2])[1]
    products = basis.new_zeros(count * shares, rank, side)
    peaks = basis.new_full((count * shares, rank, 1), torch.finfo(basis.dtype).tiny)
    _launch(_STRETCH, sums, is_left, (basis, blended, products, None, None, peaks), basis.new_tensor([weight]))
    return Stretched(blended, *(stack.unflatten(0, (count, shares)) for stack in (products, peaks)))


def descend_many(targets: Targets, sums: Sequence[MatrixSum], descent: Descent, is_left: bool) -> Tensor | None:
    basis, exp_avg, exp_avg_sq, age, adam, error_basis, offsets = descent
    scalars = pack_scalars(adam._replace(decay=targets.decay), basis.dtype, *adam.corrections(age))
    is_plain = sums[0].grad is not None and sums[0].grad_scales is None
    squares = basis.new_zeros(len(sums) * _shares(basis, sums[0].like.shape[is_left])[1], int(is_plain), 1)
    stacks = basis, exp_avg, exp_avg_sq, error_basis, offsets, squares
    _launch(_DESCEND, sums, is_left, stacks, scalars, targets, written_by(targets, sums, descent))
    return squares.view(len(sums), -1).sum(1) if is_plain else None
