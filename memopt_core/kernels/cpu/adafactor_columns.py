"""Adafactor where a column's entries are neighbours, as in GPT-2's layers and in convolutions.

A band is cut into *pieces* of rows, within which each column is contiguous and has one int8 scale.
"""

from typing import Any

import numpy as np

from memopt_core.kernels import adafactor as field
from memopt_core.kernels.cpu.adam import bounded
from memopt_core.kernels.cpu.factors import (
    change_with_low_bits,
    clipping,
    column_rates,
    column_roots,
    part_of,
    row_root,
    summary_of,
)
from memopt_core.kernels.cpu.formats import load, noise_bits, store
from memopt_core.kernels.cpu.intrinsics import array_at, prefetch
from memopt_core.kernels.cpu.runtime import Array, ceil, helper, inline, serial, uncounted
from memopt_core.kernels.matrices import RUN

_AHEAD = 6  # columns; they lie too far apart for the hardware to foresee


@inline
def _piece(job: Array, row: int, stop: int) -> Any:
    """Return the piece that starts at this row: its places in `outer` and `inner`, and its length."""
    inner = job[field.INNER]
    depth = row % inner
    return row // inner, depth, min(stop - row, inner - depth, RUN - depth % RUN)


@inline
def _start(job: Array, piece: Any, offsets: Array, index: int, is_dense: Any) -> Any:
    (outer, depth, _), inner = piece, job[field.INNER]
    if is_dense:
        return outer * job[field.WIDTH] * inner + offsets[index] + depth
    return (outer * len(offsets) + index) * inner + depth


@inline
def _fetch(array: Array, job: Array, piece: Any, offsets: Array, index: int, is_dense: Any) -> None:
    start = _start(job, piece, offsets, min(index + _AHEAD, len(offsets) - 1), is_dense)
    for entry in range(0, piece[2], 64 // array.itemsize):
        prefetch(array, start + entry)


@inline
def _read(line: Array, job: Array, piece: Any, offsets: Array, index: int, grad: Array, limit: Any) -> None:
    (outer, depth, count), is_dense, scale = piece, job[field.IS_DENSE_GRAD], np.float32(1)
    if job[field.GRAD_SCALES]:
        place = (outer * len(offsets) + index) * ceil(job[field.INNER], RUN) + depth // RUN
        scale = array_at(job[field.GRAD_SCALES], 1 << 60, np.float32)[place]
    _fetch(grad, job, piece, offsets, index, is_dense)
    start = _start(job, piece, offsets, index, is_dense)
    for entry in range(count):
        line[entry] = bounded(line.dtype.type(load(grad, start + entry)) * scale, limit)


@helper(fastmath={"reassoc"}, _nrt=False)
def _add_squares(row_means: Array, line: Array, per_row: Any, per_column: Any) -> Any:
    """Add a column's share to the rows' mean squares, and return the piece's share of its own."""
    total = line.dtype.type(0)
    for entry in range(len(row_means)):
        square = line[entry] * line[entry]
        row_means[entry] += square * per_column
        total += square * per_row
    return total


@uncounted
def _square_piece(job: Array, reals: Array, piece: Any, offsets: Array, grad: Array, line: Array, means: Any) -> None:
    row_means, column_means = means
    for index in range(len(offsets)):
        if offsets[index] >= 0:
            _read(line, job, piece, offsets, index, grad, reals[field.LIMIT])
            column_means[index] += _add_squares(row_means, line, reals[field.PER_ROW], reals[field.PER_COLUMN])


@serial
def squares(job: Array, reals: Array, tile: int, rows: Any, offsets: Array, grad: Array) -> None:
    """Run `SQUARES` on these rows. The band's column means start at zero."""
    (row, stop), line = rows, np.empty(RUN, reals.dtype)
    row_means = part_of(job, field.ROW_MEANS, 0, stop, reals)
    column_means = part_of(job, field.COLUMN_MEANS, tile, len(offsets), reals)
    for each in range(row, stop):
        row_means[each] = 0
    while row < stop:
        piece = _piece(job, row, stop)
        _square_piece(job, reals, piece, offsets, grad, line, (row_means[row : row + piece[2]], column_means))
        row += piece[2]


@uncounted
def _measure(job: Array, reals: Array, piece: Any, offsets: Array, grad: Array, work: Any, means: Array) -> None:
    """Set `means` to the mean square of the update in each of the piece's rows."""
    (line, row_roots, roots, eps), per_column = work, reals[field.PER_COLUMN]
    for entry in range(piece[2]):
        means[entry] = 0
    for index in range(len(offsets)):
        if offsets[index] >= 0:
            _read(line, job, piece, offsets, index, grad, reals[field.LIMIT])
            root = roots[index]
            for entry in range(piece[2]):
                value = line[entry] / (row_roots[entry] * root + eps)
                means[entry] += value * value * per_column


@uncounted
def _apply(job: Array, reals: Array, piece: Any, offsets: Array, tensors: Any, work: Any, factors: Any) -> None:
    (grad, weights), (line, row_roots, roots, eps), (clippings, rates, noises) = tensors, work, factors
    decay, key, origin = reals[field.DECAY], job[field.KEY], job[field.ORIGIN]
    for index in range(len(offsets)):
        if offsets[index] >= 0:
            _fetch(weights, job, piece, offsets, index, True)
            _read(line, job, piece, offsets, index, grad, reals[field.LIMIT])
            start, root, rate = _start(job, piece, offsets, index, True), roots[index], rates[index]
            if job[field.BITS]:
                for entry in range(piece[2]):
                    line[entry] = clippings[entry] * rate * (line[entry] / (row_roots[entry] * root + eps))
                    noises[entry] = noise_bits(key, origin + start + entry)
                slot = _start(job, piece, offsets, index, False)
                change_with_low_bits(job, job[field.WEIGHTS] + 2 * start, slot, line[: piece[2]], noises, decay)
                continue
            for entry in range(piece[2]):
                change = clippings[entry] * rate * (line[entry] / (row_roots[entry] * root + eps))
                noise = noise_bits(key, origin + start + entry)
                store(weights, start + entry, load(weights, start + entry) * decay - change, noise)


@serial
def update(job: Array, reals: Array, matrix: int, rows: Any, offsets: Array, tensors: Any, stages: Any) -> None:
    """Run `ROW_MOMENTS`, `APPLY` or both on these rows."""
    (row, stop), (measures, applies) = rows, stages
    line, row_roots, clippings = np.empty(RUN, reals.dtype), np.empty(RUN, reals.dtype), np.empty(RUN, reals.dtype)
    summary, rates, noises = summary_of(job, reals, matrix), column_rates(job, reals, matrix), np.empty(RUN, np.uint32)
    work = line, row_roots, column_roots(job, reals, matrix, field.MEAN), reals[field.EPS] / summary[field.FACTOR]
    row_var, row_means = part_of(job, field.ROW_VAR, 0, stop, reals), part_of(job, field.ROW_MEANS, 0, stop, reals)
    while row < stop:
        piece = _piece(job, row, stop)
        for entry in range(piece[2]):
            row_roots[entry] = row_root(reals, summary, row_var, row_means, row + entry, measures)
        if measures:
            _measure(job, reals, piece, offsets, tensors[0], work, row_means[row:])
        if applies:
            for entry in range(piece[2]):
                clippings[entry] = clipping(reals, row_means[row + entry])
            _apply(job, reals, piece, offsets, tensors, work, (clippings, rates, noises))
        row += piece[2]
