"""Adafactor's second moments by row and by column, whichever way the matrix lies in memory."""

from typing import Any

import numpy as np
from numba import float32, int32, uint32

from memopt_core.kernels import adafactor as field
from memopt_core.kernels.adafactor import TINY
from memopt_core.kernels.cpu.intrinsics import array_at, bits_of_float, float_from_bits, never_inlined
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
def _live_median(values: Array, used: int, reals: Array) -> Any:
    live, median = used, 0.0
    for _ in range(field.LIVE_ROUNDS + 1):
        median, high, huge = _ranked(values, (2 * len(values) - live - 1) // 2), 0, 0
        for index in range(len(values)):
            high += values[index] * reals[field.FAINT] > median
            huge += values[index] * reals[field.DEAD] > median
        live = high if high > max(1, used // field.OUTLIERS_ONE_IN) else huge
        if not live:
            break
    return median


@inline
def summary_of(job: Array, reals: Array, matrix: int) -> Any:
    return part_of(job, field.SUMMARY, matrix, 4, reals)


@serial
def _clip_by_history(job: Array, reals: Array, matrix: int, scaled: Any) -> None:
    """Enter a streamed gradient of this RMS, and set its factor and the bias correction."""
    history, norm = part_of(job, field.HISTORY, matrix, 3, reals), part_of(job, field.NORMS, matrix, 1, reals)
    tally, summary = array_at(job[field.TALLY] + 12 * matrix, 3, np.int32), summary_of(job, reals, matrix)
    rms, norm[0] = scaled / reals[field.LOSS_SCALE], np.hypot(norm[0], scaled * reals[field.TO_NORM])
    tally[0] += 1
    if not 0 < rms < np.inf:
        tally[2] += 1
        summary[field.FACTOR] = 0
        return
    clipped = min(rms, field.MOST_GROWTH * history[0]) if history[1] else rms
    tally[1] += clipped < rms
    history[1] += 1
    history[0] += max(field.LEAST_SHARE, 1 / history[1]) * (clipped - history[0])
    history[2] = reals[field.BETA] * history[2] + reals[field.REST]
    summary[field.FACTOR], summary[field.WEIGHT] = clipped / scaled, history[2]


@serial
def column_moments(job: Array, reals: Array, matrix: int) -> None:
    chosen, bands, tiny = job[field.CHOSEN], job[field.BANDS], reals.dtype.type(TINY)
    col_var, line, unused = part_of(job, field.COL_VAR, matrix, chosen, reals), np.zeros(chosen, reals.dtype), 0
    summary, total = summary_of(job, reals, matrix), 0.0
    for band in range(bands):
        means = part_of(job, field.COLUMN_MEANS, matrix * bands + band, chosen, reals)
        for index in range(chosen):
            line[index] += means[index]
    summary[field.FACTOR], summary[field.WEIGHT] = 1, reals[field.CORRECTION]
    if job[field.HISTORY]:
        for index in range(chosen):
            total += line[index] * reals[field.PER_COLUMN]
        _clip_by_history(job, reals, matrix, np.sqrt(total))
    factor = summary[field.FACTOR]
    if factor == 0:
        return
    for index in range(chosen):
        col_var[index] = reals[field.BETA] * col_var[index] + reals[field.REST] * (line[index] * factor * factor + tiny)
        line[index] = col_var[index] * reals[field.PER_COLUMN]
        unused += col_var[index] <= 2 * tiny
    summary[field.MEAN], summary[field.MEDIAN] = _sum(line), _live_median(col_var, chosen - unused, reals)


@serial
def column_roots(job: Array, reals: Array, matrix: int, place: int) -> Any:
    """Return the roots of the column moments over their `MEAN` or their `MEDIAN`."""
    col_var = part_of(job, field.COL_VAR, matrix, job[field.CHOSEN], reals)
    roots, typical = np.empty_like(col_var), summary_of(job, reals, matrix)[place]
    for index in range(len(roots)):
        roots[index] = np.sqrt(col_var[index] / typical)
    return roots


@serial
def column_rates(job: Array, reals: Array, matrix: int) -> Any:
    rates, rate = (
        column_roots(job, reals, matrix, field.MEDIAN),
        reals[field.LR] * part_of(job, field.SCALE, 0, 1, reals)[0],
    )
    for index in range(len(rates)):
        rates[index] = rate / max(rates[index], reals.dtype.type(1))
    return rates


@inline
def row_root(reals: Array, summary: Array, row_var: Array, row_means: Array, row: int, advances: bool) -> Any:
    """Return the root of a row's corrected moment. With `advances`, this step's mean square enters it first.

    The root is divided by the gradient's factor, as `eps` must be, which saves multiplying the gradient.
    """
    factor = summary[field.FACTOR]
    if advances:
        square = row_means[row] * factor * factor + reals.dtype.type(TINY)
        row_var[row] = reals[field.BETA] * row_var[row] + reals[field.REST] * square
    return np.sqrt(row_var[row] / summary[field.WEIGHT]) / factor


@inline
def clipping(reals: Array, mean_square: Any) -> Any:
    one = reals.dtype.type(1)
    return one / max(np.sqrt(mean_square) / reals[field.CLIP], one)


@inline
def _change_finely(address: int, packed: Array, bits: int, changes: Array, noise: Array, decay: Any) -> None:
    """It is inlined once with the default `bits` as a constant, so that those loops vectorise. `noise` is spent."""
    per_byte, halves = 8 // bits, array_at(address, len(changes), np.uint16)
    for byte in range(len(packed)):  # each weight's low bits go to the top of its noise, which rounding never reads
        for place in range(per_byte):
            slot = np.uintp(byte * per_byte + place)
            noise[slot] = (noise[slot] & 0xFFFF) | (packed[byte] >> (bits * place) << (32 - bits))
    for index in range(len(changes)):
        half = halves[index]
        exact = uint32((uint32(half) << 16) + ((int32(noise[index]) >> 16) if half & 0x7FFF else 0))
        value = float32(float_from_bits(exact) * decay - changes[index])
        rounded = (
            uint32(0x7FC00000) if value != value else uint32(bits_of_float(value) + ((noise[index] & 0xFFFF) >> bits))
        )
        halves[index], noise[index] = uint32(rounded + 0x8000) >> 16, (rounded >> (16 - bits)) & ((1 << bits) - 1)
    for byte in range(len(packed)):
        total = 0
        for place in range(per_byte):
            total |= noise[np.uintp(byte * per_byte + place)] << (bits * place)
        packed[byte] = total


@helper(_nrt=True)  # it would inherit an uncounted caller's setting, under which `array_at` does not compile
def change_with_low_bits(job: Array, halves: int, slot: int, changes: Array, noise: Array, decay: Any) -> None:
    """Decay the bf16 weights at the address `halves`, whose slots begin at `slot`, and subtract `changes`."""
    never_inlined()
    bits, count = job[field.BITS], len(changes)
    packed = array_at(job[field.LOW_BITS] + slot * bits // 8, count * bits // 8, np.uint8)
    if bits == 2:
        _change_finely(halves, packed, 2, changes, noise, decay)
    else:
        _change_finely(halves, packed, bits, changes, noise, decay)
