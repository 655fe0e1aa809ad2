"""Adafactor on some columns. Each row is gathered into a contiguous line, on which the arithmetic vectorises."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numba import prange

from memopt_core.kernels import adafactor as field
from memopt_core.kernels.adafactor import BAND, CLIP, TINY, AdafactorJob, SumOverShards, Table
from memopt_core.kernels.cpu.adam import bounded
from memopt_core.kernels.cpu.formats import load, noise_bits, store
from memopt_core.kernels.cpu.intrinsics import array_at, never_inlined, prefetch
from memopt_core.kernels.cpu.runtime import Array, empty_array, helper, inline, launch, parallel, serial
from memopt_core.kernels.cpu.thin import ceil
from memopt_core.kernels.interface import compute_dtype
from memopt_core.kernels.matrices import RUN

_BLOCK = 256  # entries between two rounds of prefetching


@helper(fastmath={"reassoc"})
def _sum(values: Array) -> Any:
    total = values.dtype.type(0)
    for index in range(len(values)):
        total += values[index]
    return total


@inline
def _part(job: Array, place: int, number: int, size: int, like: Array) -> Any:
    """Return the `number`-th run of `size` entries at one of the job's addresses."""
    return array_at(job[place] + number * size * like.itemsize, size, like.dtype)


@serial
def _offsets(job: Array) -> Any:
    """Return where each selected column lies from its row's start, or -1 if it is on another rank."""
    columns = array_at(job[field.COLUMNS], job[field.CHOSEN], np.int32)
    offsets = np.empty(len(columns), np.int64)
    for index in range(len(columns)):
        column = columns[index] - job[field.FIRST_COLUMN]
        offsets[index] = column * job[field.INNER] if 0 <= column < job[field.WIDTH] else -1
    return offsets


@inline
def _row_start(job: Array, row: int, width: int) -> Any:
    inner = job[field.INNER]
    return row // inner * width * inner + row % inner


@inline
def _has_every_column(job: Array) -> Any:
    """Whether a row's selected weights are neighbours, as at a density of 1."""
    return job[field.INNER] == 1 and job[field.CHOSEN] == job[field.WIDTH] and not job[field.IS_CUT]


@serial
def _scale_codes(line: Array, job: Array, row: int, limit: Any) -> None:
    chosen, inner = len(line), job[field.INNER]
    scales = array_at(job[field.GRAD_SCALES], 1 << 60, np.float32)
    if inner == 1:
        for run in range(ceil(chosen, RUN)):
            scale, part = scales[row * ceil(chosen, RUN) + run], line[run * RUN : (run + 1) * RUN]
            for index in range(len(part)):
                part[index] = bounded(part[index] * scale, limit)
    else:
        for index in range(chosen):
            scale = scales[(row // inner * chosen + index) * ceil(inner, RUN) + row % inner // RUN]
            line[index] = bounded(line[index] * scale, limit)


@serial
def _read_row(line: Array, job: Array, row: int, offsets: Array, grad: Array, limit: Any) -> None:
    never_inlined()
    chosen, inner, zero = len(line), job[field.INNER], line.dtype.type(0)
    if job[field.IS_DENSE_GRAD] and not _has_every_column(job):
        start = _row_start(job, row, job[field.WIDTH])
        for index in range(chosen):
            line[index] = bounded(load(grad, start + offsets[index]), limit) if offsets[index] >= 0 else zero
    elif inner == 1:
        for index in range(chosen):
            line[index] = bounded(line.dtype.type(load(grad, row * chosen + index)), limit)
    else:
        start = _row_start(job, row, chosen)
        for index in range(chosen):
            line[index] = bounded(load(grad, start + index * inner), limit)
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
def _squares(job: Array, reals: Array, tile: int, rows: Any, offsets: Array, grad: Array) -> None:
    line, means = np.empty(len(offsets), reals.dtype), _part(job, field.COLUMN_MEANS, tile, len(offsets), reals)
    row_means = _part(job, field.ROW_MEANS, 0, rows[1], reals)
    per_row, per_column = reals[field.PER_ROW], reals[field.PER_COLUMN]
    for index in range(len(means)):
        means[index] = 0
    for row in range(*rows):
        _read_row(line, job, row, offsets, grad, reals[field.LIMIT])
        row_means[row] = _add_squares(means, line, per_row, per_column, grad, (row + 1) * len(line))


@serial
def _ranked(values: Array, rank: int) -> Any:
    """Return the entry that sorting would put at this place. Non-negative floats order as their bits do."""
    found = np.zeros(1, np.float64)
    bits = found.view(np.int64)
    for place in range(62, -1, -1):
        bits[0] += 1 << place
        trial, below = found[0], 0
        for index in range(len(values)):
            below += not values[index] >= trial
        if below > rank:
            bits[0] -= 1 << place
    return found[0]


@serial
def _column_moments(job: Array, reals: Array, matrix: int) -> None:
    chosen, bands, tiny = job[field.CHOSEN], job[field.BANDS], reals.dtype.type(TINY)
    col_var, line, unused = _part(job, field.COL_VAR, matrix, chosen, reals), np.zeros(chosen, reals.dtype), 0
    for band in range(bands):
        means = _part(job, field.COLUMN_MEANS, matrix * bands + band, chosen, reals)
        for index in range(chosen):
            line[index] += means[index]
    for index in range(chosen):
        col_var[index] = reals[field.BETA] * col_var[index] + reals[field.REST] * (line[index] + tiny)
        line[index] = col_var[index] * reals[field.PER_COLUMN]
        unused += col_var[index] <= 2 * tiny
    summary = _part(job, field.MEAN_AND_MEDIAN, matrix, 2, reals)
    summary[0], summary[1] = _sum(line), _ranked(col_var, (chosen + unused - 1) // 2)


@serial
def _column_roots(job: Array, reals: Array, matrix: int, place: int) -> Any:
    """Return the roots of the column moments over their mean (0) or median (1)."""
    col_var = _part(job, field.COL_VAR, matrix, job[field.CHOSEN], reals)
    roots, typical = np.empty_like(col_var), _part(job, field.MEAN_AND_MEDIAN, matrix, 2, reals)[place]
    for index in range(len(roots)):
        roots[index] = np.sqrt(col_var[index] / typical)
    return roots


@helper(fastmath={"reassoc"})
def _normalise(line: Array, root: Any, roots: Array, eps: Any, ahead: Any) -> Any:
    """Replace a row of the gradient by that of the update, and return the sum of its squares."""
    (grad, following, weights, own), total = ahead, line.dtype.type(0)
    for start in range(0, len(line), _BLOCK):
        _fetch(grad, following + start)
        _fetch(weights, own + start)
        for index in range(np.uintp(start), np.uintp(min(start + _BLOCK, len(line)))):
            line[index] = update = line[index] / (root * roots[index] + eps)
            total += update * update
    return total


@serial
def _update_rows(job: Array, reals: Array, matrix: int, rows: Any, offsets: Array, tensors: Any, stages: Any) -> None:
    """Run `ROW_MOMENTS`, `APPLY` or both on each of these rows."""
    (grad, weights), (measures, applies) = tensors, stages
    chosen, one, eps, decay = len(offsets), reals.dtype.type(1), reals[field.EPS], reals[field.DECAY]
    line, gathered, tiny = np.empty(chosen, reals.dtype), np.empty(chosen, weights.dtype), reals.dtype.type(TINY)
    roots, rates = _column_roots(job, reals, matrix, 0), _column_roots(job, reals, matrix, 1)
    rate, key, origin = reals[field.LR] * _part(job, field.SCALE, 0, 1, reals)[0], job[field.KEY], job[field.ORIGIN]
    row_var, row_means = _part(job, field.ROW_VAR, 0, rows[1], reals), _part(job, field.ROW_MEANS, 0, rows[1], reals)
    for index in range(chosen):
        rates[index] = rate / max(rates[index], one)
    for row in range(*rows):
        if measures:
            row_var[row] = reals[field.BETA] * row_var[row] + reals[field.REST] * (row_means[row] + tiny)
        root, start = np.sqrt(row_var[row] / reals[field.CORRECTION]), _row_start(job, row, job[field.WIDTH])
        _read_row(line, job, row, offsets, grad, reals[field.LIMIT])
        squares = _normalise(line, root, roots, eps, (grad, (row + 1) * chosen, weights, start))
        if measures:
            row_means[row] = squares * reals[field.PER_COLUMN]
        if not applies:
            continue
        clipping = one / max(np.sqrt(row_means[row]) / reals.dtype.type(CLIP), one)
        own, scattered = (weights[start:], 0) if _has_every_column(job) else (gathered, chosen)
        for index in range(scattered):
            gathered[index] = weights[np.uintp(start + max(offsets[index], 0))]
        for index in range(chosen):
            noise = noise_bits(key, origin + start + offsets[index])
            store(own, index, load(own, index) * decay - clipping * rates[index] * line[index], noise)
        for index in range(scattered):
            if offsets[index] >= 0:
                weights[np.uintp(start + offsets[index])] = gathered[index]


@serial
def _run_tiles(part: int, parts: int, stage: int, table: Array, reals: Array, weights: Array, grad: Array) -> None:
    """Run one thread's bands of every job. `weights` and `grad` are empty, and only give the dtypes."""
    for number in range(len(table)):
        job, scalars, offsets = table[number], reals[number], _offsets(table[number])
        height, bands, all_rows = job[field.ROWS], job[field.BANDS], job[field.MATRICES] * job[field.ROWS]
        own = _part(job, field.WEIGHTS, 0, all_rows * job[field.WIDTH], weights)
        values = _part(job, field.GRAD, 0, len(own) if job[field.IS_DENSE_GRAD] else all_rows * len(offsets), grad)
        measuring = field.ROW_MOMENTS if job[field.IS_CUT] else field.APPLY  # only a cut row waits for other ranks
        for tile in range((part + number) % parts, job[field.MATRICES] * bands, parts):
            matrix, band = tile // bands, tile % bands
            rows = matrix * height + min(band * BAND, height), matrix * height + min((band + 1) * BAND, height)
            if stage == field.SQUARES:
                _squares(job, scalars, tile, rows, offsets, values)
            elif stage == field.COLUMN_MOMENTS and band == 0:
                _column_moments(job, scalars, matrix)
            elif stage == measuring or stage == field.APPLY:
                stages = stage == measuring, stage == field.APPLY and len(own) > 0
                _update_rows(job, scalars, matrix, rows, offsets, (values, own), stages)


@parallel
def _run_stage(parts: int, stage: int, table: Array, reals: Array, weights: Array, grad: Array) -> None:
    for part in prange(parts):
        _run_tiles(np.int64(part), parts, stage, table, reals, weights, grad)


def adafactor_many(jobs: Sequence[AdafactorJob], sum_over_shards: SumOverShards | None = None) -> None:
    table, weights, grad = Table(jobs), jobs[0].weights, jobs[0].grad
    reals = table.reals.astype(empty_array(compute_dtype(weights.dtype)).dtype)
    arguments = table.integers, reals, empty_array(weights.dtype), empty_array(grad.dtype)
    work = sum(job.where.count for job in jobs)
    table.run(lambda stage: launch(_run_stage, work, stage, *arguments), sum_over_shards)
