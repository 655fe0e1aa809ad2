"""Adafactor where rows are contiguous, as in `nn.Linear`. A row's selected entries are gathered into one line."""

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
from memopt_core.kernels.cpu.intrinsics import array_at, never_inlined, prefetch
from memopt_core.kernels.cpu.runtime import Array, ceil, helper, inline, serial
from memopt_core.kernels.matrices import RUN

_BLOCK = 256  # entries between two rounds of prefetching


@inline
def _has_every_column(job: Array) -> Any:
    """Whether a row's selected weights are neighbours, as at a density of 1."""
    return job[field.CHOSEN] == job[field.WIDTH] and not job[field.IS_CUT]


@serial
def _scale_codes(line: Array, job: Array, row: int, limit: Any) -> None:
    runs, scales = ceil(len(line), RUN), array_at(job[field.GRAD_SCALES], 1 << 60, np.float32)
    for run in range(runs):
        scale, part = scales[row * runs + run], line[run * RUN : (run + 1) * RUN]
        for index in range(len(part)):
            part[index] = bounded(part[index] * scale, limit)


@serial
def _read_row(line: Array, job: Array, row: int, offsets: Array, grad: Array, limit: Any) -> None:
    never_inlined()
    chosen, start, zero = len(line), row * job[field.WIDTH], line.dtype.type(0)
    if job[field.IS_DENSE_GRAD] and not _has_every_column(job):
        for index in range(chosen):
            line[index] = bounded(load(grad, start + offsets[index]), limit) if offsets[index] >= 0 else zero
    else:
        for index in range(chosen):
            line[index] = bounded(line.dtype.type(load(grad, row * chosen + index)), limit)
    if job[field.GRAD_SCALES]:
        _scale_codes(line, job, row, limit)
    for index in range(chosen if job[field.IS_CUT] else 0):
        line[index] = line[index] if offsets[index] >= 0 else zero


@inline
def _fetch(array: Array, start: int) -> None:
    """Start fetching a block that the next loop will read, since memory would otherwise idle during this one."""
    for entry in range(0, _BLOCK, 64 // array.itemsize):
        prefetch(array, start + entry)


@helper(fastmath={"reassoc"})
def _add_squares(means: Array, line: Array, per_row: Any, per_column: Any, grad: Array, following: int) -> Any:
    """Add a row's share to the columns' mean squares, and return its own."""
    total = line.dtype.type(0)
    for start in range(0, len(line), _BLOCK):
        _fetch(grad, following + start)
        for index in range(np.uintp(start), np.uintp(min(start + _BLOCK, len(line)))):
            square = line[index] * line[index]
            means[index] += square * per_row
            total += square * per_column
    return total


@serial
def squares(job: Array, reals: Array, tile: int, rows: Any, offsets: Array, grad: Array) -> None:
    """Run `SQUARES` on these rows. The band's column means start at zero."""
    line, means = np.empty(len(offsets), reals.dtype), part_of(job, field.COLUMN_MEANS, tile, len(offsets), reals)
    row_means = part_of(job, field.ROW_MEANS, 0, rows[1], reals)
    per_row, per_column = reals[field.PER_ROW], reals[field.PER_COLUMN]
    for row in range(*rows):
        _read_row(line, job, row, offsets, grad, reals[field.LIMIT])
        row_means[row] = _add_squares(means, line, per_row, per_column, grad, (row + 1) * len(line))


@helper(fastmath={"reassoc"})
def _normalise(line: Array, root: Any, roots: Array, eps: Any, ahead: Any) -> Any:
    """Replace a row of the gradient by that of the update, and return the sum of its squares."""
    (grad, following, weights, own), total = ahead, line.dtype.type(0)
    for start in range(0, len(line), _BLOCK):
        _fetch(grad, following + start)
        _fetch(weights, own + start)
        for index in range(np.uintp(start), np.uintp(min(start + _BLOCK, len(line)))):
            line[index] = value = line[index] / (root * roots[index] + eps)
            total += value * value
    return total


@serial
def update(job: Array, reals: Array, matrix: int, rows: Any, offsets: Array, tensors: Any, stages: Any) -> None:
    """Run `ROW_MOMENTS`, `APPLY` or both on each of these rows."""
    (grad, weights), (measures, applies) = tensors, stages
    summary = summary_of(job, reals, matrix)
    chosen, eps, decay = len(offsets), reals[field.EPS] / summary[field.FACTOR], reals[field.DECAY]
    line, gathered = np.empty(chosen, reals.dtype), np.empty(chosen, weights.dtype)
    roots, rates = column_roots(job, reals, matrix, field.MEAN), column_rates(job, reals, matrix)
    row_var, row_means = (
        part_of(job, field.ROW_VAR, 0, rows[1], reals),
        part_of(job, field.ROW_MEANS, 0, rows[1], reals),
    )
    key, origin, noises = job[field.KEY], job[field.ORIGIN], np.empty(chosen, np.uint32)
    for row in range(*rows):
        root, start = row_root(reals, summary, row_var, row_means, row, measures), row * job[field.WIDTH]
        _read_row(line, job, row, offsets, grad, reals[field.LIMIT])
        total = _normalise(line, root, roots, eps, (grad, (row + 1) * chosen, weights, start))
        if measures:
            row_means[row] = total * reals[field.PER_COLUMN]
        if not applies:
            continue
        factor = clipping(reals, row_means[row])
        own, scattered = (weights[start:], 0) if _has_every_column(job) else (gathered, chosen)
        for index in range(scattered):
            gathered[index] = weights[np.uintp(start + max(offsets[index], 0))]
        if job[field.BITS]:
            for index in range(chosen):
                line[index] *= factor * rates[index]
                noises[index] = noise_bits(key, origin + start + offsets[index])
            change_with_low_bits(job, np.int64(own.ctypes.data), row * chosen, line, noises, decay)
        else:
            for index in range(chosen):
                noise = noise_bits(key, origin + start + offsets[index])
                store(own, index, load(own, index) * decay - factor * rates[index] * line[index], noise)
        for index in range(scattered):
            if offsets[index] >= 0:
                weights[np.uintp(start + offsets[index])] = gathered[index]
