"""Adafactor's second moments by row and by column, whichever way the matrix lies in memory."""

from typing import Any

import numpy as np

from memopt_core.kernels import adafactor as field
from memopt_core.kernels.adafactor import TINY
from memopt_core.kernels.cpu.intrinsics import array_at
from memopt_core.kernels.cpu.runtime import Array, helper, inline, serial


@helper(fastmath={"reassoc"})
def _sum(values: Array) -> Any:
    total = values.dtype.type(0)
    for index in range(len(values)):
        total += values[index]
    return total


@inline
def part_of(job: Array, place: int, number: int, size: int, like: Array) -> Any:
    """Return the `number`-th run of `size` entries at one of the job's addresses."""
    return array_at(job[place] + number * size * like.itemsize, size, like.dtype)


@serial
def column_offsets(job: Array) -> Any:
    """Return where each selected column lies from its row's start, or -1 if it is on another rank."""
    columns = array_at(job[field.COLUMNS], job[field.CHOSEN], np.int32)
    offsets = np.empty(len(columns), np.int64)
    for index in range(len(columns)):
        column = columns[index] - job[field.FIRST_COLUMN]
        offsets[index] = column * job[field.INNER] if 0 <= column < job[field.WIDTH] else -1
    return offsets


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
def column_moments(job: Array, reals: Array, matrix: int) -> None:
    chosen, bands, tiny = job[field.CHOSEN], job[field.BANDS], reals.dtype.type(TINY)
    col_var, line, unused = part_of(job, field.COL_VAR, matrix, chosen, reals), np.zeros(chosen, reals.dtype), 0
    for band in range(bands):
        means = part_of(job, field.COLUMN_MEANS, matrix * bands + band, chosen, reals)
        for index in range(chosen):
            line[index] += means[index]
    for index in range(chosen):
        col_var[index] = reals[field.BETA] * col_var[index] + reals[field.REST] * (line[index] + tiny)
        line[index] = col_var[index] * reals[field.PER_COLUMN]
        unused += col_var[index] <= 2 * tiny
    summary = part_of(job, field.MEAN_AND_MEDIAN, matrix, 2, reals)
    summary[0], summary[1] = _sum(line), _ranked(col_var, (chosen + unused - 1) // 2)


@serial
def column_roots(job: Array, reals: Array, matrix: int, place: int) -> Any:
    """Return the roots of the column moments over their mean (0) or median (1)."""
    col_var = part_of(job, field.COL_VAR, matrix, job[field.CHOSEN], reals)
    roots, typical = np.empty_like(col_var), part_of(job, field.MEAN_AND_MEDIAN, matrix, 2, reals)[place]
    for index in range(len(roots)):
        roots[index] = np.sqrt(col_var[index] / typical)
    return roots


@serial
def column_rates(job: Array, reals: Array, matrix: int) -> Any:
    rates, rate = column_roots(job, reals, matrix, 1), reals[field.LR] * part_of(job, field.SCALE, 0, 1, reals)[0]
    for index in range(len(rates)):
        rates[index] = rate / max(rates[index], reals.dtype.type(1))
    return rates


@inline
def row_root(reals: Array, row_var: Array, row_means: Array, row: int, advances: bool) -> Any:
    """Return the root of a row's corrected moment. With `advances`, this step's mean square enters it first."""
    if advances:
        row_var[row] = reals[field.BETA] * row_var[row] + reals[field.REST] * (row_means[row] + reals.dtype.type(TINY))
    return np.sqrt(row_var[row] / reals[field.CORRECTION])


@inline
def clipping(reals: Array, mean_square: Any) -> Any:
    one = reals.dtype.type(1)
    return one / max(np.sqrt(mean_square) / reals[field.CLIP], one)
