"""Adafactor on some columns. A program takes one band of rows, a few columns at a time.

A tile's last dimension is the one that is contiguous in memory: the columns, or the rows if it is `TRANSPOSED`.
"""

from collections.abc import Sequence
from typing import Any

import triton
import triton.language as tl

from memopt_core.kernels import adafactor as field
from memopt_core.kernels.adafactor import AdafactorJob, SumOverShards, Table
from memopt_core.kernels.matrices import RUN
from memopt_core.kernels.triton.formats import load, noise_bits, store
from memopt_core.kernels.triton.runtime import (
    MOST_JOBS,
    address,
    compute_type,
    device_table,
    launch,
    own_tile,
    real_at,
    type_of,
)

_BAND, _TINY, _INTEGERS = map(tl.constexpr, (field.BAND, field.TINY, field.INTEGERS))
_ROW = tl.constexpr(field.INTEGERS + field.REALS)
_WEIGHTS, _GRAD, _ROW_VAR, _COL_VAR = map(tl.constexpr, (field.WEIGHTS, field.GRAD, field.ROW_VAR, field.COL_VAR))
_COLUMNS, _SCALE, _ROW_MEANS = map(tl.constexpr, (field.COLUMNS, field.SCALE, field.ROW_MEANS))
_COLUMN_MEANS, _GRAD_SCALES, _RUN = map(tl.constexpr, (field.COLUMN_MEANS, field.GRAD_SCALES, RUN))
_HISTORY, _NORMS, _TALLY, _LOW_BITS = map(tl.constexpr, (field.HISTORY, field.NORMS, field.TALLY, field.LOW_BITS))
_SUMMARY, _ROWS, _BANDS = map(tl.constexpr, (field.SUMMARY, field.ROWS, field.BANDS))
_MEAN, _MEDIAN, _FACTOR, _WEIGHT = map(tl.constexpr, (field.MEAN, field.MEDIAN, field.FACTOR, field.WEIGHT))
_CHOSEN, _WIDTH, _INNER, _ORIGIN = map(tl.constexpr, (field.CHOSEN, field.WIDTH, field.INNER, field.ORIGIN))
_FIRST_COLUMN, _IS_DENSE_GRAD, _KEY = map(tl.constexpr, (field.FIRST_COLUMN, field.IS_DENSE_GRAD, field.KEY))
_BETA, _REST, _CORRECTION, _EPS = map(tl.constexpr, (field.BETA, field.REST, field.CORRECTION, field.EPS))
_LIMIT, _LR, _DECAY, _CLIP = map(tl.constexpr, (field.LIMIT, field.LR, field.DECAY, field.CLIP))
_PER_ROW, _PER_COLUMN, _LOSS_SCALE = map(tl.constexpr, (field.PER_ROW, field.PER_COLUMN, field.LOSS_SCALE))
_TO_NORM, _MOST_GROWTH, _LEAST_SHARE = map(tl.constexpr, (field.TO_NORM, field.MOST_GROWTH, field.LEAST_SHARE))
_FAINT, _DEAD = map(tl.constexpr, (field.FAINT, field.DEAD))
_LIVE_ROUNDS, _OUTLIERS_ONE_IN = map(tl.constexpr, (field.LIVE_ROUNDS, field.OUTLIERS_ONE_IN))

# How a launch's matrices lie in memory. `_WHOLE` ones have every column, in rows that are aligned for wide loads.
_GATHERED, _TRANSPOSED, _WHOLE = map(tl.constexpr, range(3))
_ALIGNMENT = tl.constexpr(8)  # entries
_LINE = tl.constexpr(256)  # the entries of a vector that are read at once
_WARPS = 16


@triton.jit
def _real(job: tl.tensor, PLACE: tl.constexpr, REAL: tl.constexpr) -> tl.tensor:
    return real_at(job + _INTEGERS + PLACE, REAL)


@triton.jit
def _summary(job: tl.tensor, matrix: tl.tensor, REAL: tl.constexpr) -> tl.tensor:
    return address(job, _SUMMARY, REAL, False) + 4 * matrix


@triton.jit
def _band_rows(job: tl.tensor, tile: tl.tensor, STRIDE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Return every `STRIDE`-th row of a band, and whether each exists."""
    height, bands = tl.load(job + _ROWS), tl.load(job + _BANDS)
    within = tile % bands * _BAND + tl.arange(0, _BAND // STRIDE) * STRIDE
    return tile // bands * height + within, within < height


@triton.jit
def _is_for_the_other_launch(job: tl.tensor, FORM: tl.constexpr) -> tl.tensor:
    return (tl.load(job + _INNER) > 1) != (FORM == _TRANSPOSED)


@triton.jit
def _by_row(values: tl.tensor, FORM: tl.constexpr) -> tl.tensor:
    return tl.expand_dims(values, 0 if FORM == _TRANSPOSED else 1)


@triton.jit
def _by_column(values: tl.tensor, FORM: tl.constexpr) -> tl.tensor:
    return tl.expand_dims(values, 1 if FORM == _TRANSPOSED else 0)


@triton.jit
def _lined_up(tile: tl.tensor, FORM: tl.constexpr) -> tl.tensor:
    """Flatten a tile whose order in memory the compiler cannot see, or it may spread a warp along the wrong side."""
    if FORM != _WHOLE:
        tile = tl.reshape(tile, (tile.shape[0] * tile.shape[1],))
    return tile


@triton.jit
def _load_tile(pointers: tl.tensor, valid: tl.tensor, REAL: tl.constexpr, FORM: tl.constexpr) -> tl.tensor:
    return tl.reshape(load(_lined_up(pointers, FORM), _lined_up(valid, FORM), REAL), pointers.shape)


@triton.jit
def _locate(
    job: tl.tensor, rows: tl.tensor, exists: tl.tensor, places: tl.tensor, FORM: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """Return the slots of these rows and selected columns, their weights' positions, and which this rank holds."""
    chosen = tl.load(job + _CHOSEN)
    if FORM == _WHOLE:
        chosen = chosen // _ALIGNMENT * _ALIGNMENT  # which it is, and now the compiler knows
        slots = rows[:, None] * chosen + places[None, :]
        positions, valid = slots, exists[:, None] & (places < chosen)[None, :]
    else:
        width, inner = tl.load(job + _WIDTH), tl.load(job + _INNER)
        columns = tl.load(address(job, _COLUMNS, tl.int32, False) + places, mask=places < chosen, other=-1)
        columns -= tl.load(job + _FIRST_COLUMN).to(tl.int32)
        valid = _by_row(exists, FORM) & _by_column((columns >= 0) & (columns < width), FORM)
        outer, depth = rows // inner * inner, rows % inner
        slots = _by_row(outer * chosen + depth, FORM) + _by_column(places * inner, FORM)
        positions = _by_row(outer * width + depth, FORM) + _by_column(columns * inner, FORM)
    return slots, positions, valid


@triton.jit
def _read(
    job: tl.tensor,
    rows: tl.tensor,
    exists: tl.tensor,
    places: tl.tensor,
    GRAD: tl.constexpr,
    REAL: tl.constexpr,
    FORM: tl.constexpr,
) -> tl.tensor:
    """Return the gradient at these rows and selected columns."""
    slots, positions, valid = _locate(job, rows, exists, places, FORM)
    if FORM != _WHOLE:
        slots = tl.where(tl.load(job + _IS_DENSE_GRAD) != 0, positions, slots)
    grad = _load_tile(address(job, _GRAD, GRAD, FORM == _WHOLE) + slots, valid, REAL, FORM)
    if tl.int8 == GRAD:
        chosen, inner = tl.load(job + _CHOSEN), tl.load(job + _INNER)
        if FORM == _TRANSPOSED:
            runs = tl.cdiv(inner, _RUN)
            by_row, by_column = rows // inner * chosen * runs + rows % inner // _RUN, places * runs
        else:
            by_row, by_column = rows * tl.cdiv(chosen, _RUN), places // _RUN
        scales = address(job, _GRAD_SCALES, tl.float32, False) + _by_row(by_row, FORM) + _by_column(by_column, FORM)
        grad *= _load_tile(scales, valid, REAL, FORM)
    limit = _real(job, _LIMIT, REAL)
    return tl.minimum(tl.maximum(grad, -limit), limit) + (grad - grad)  # the second term turns an infinity into NaN


@triton.jit(do_not_specialize=["jobs"])
def _squares(
    table: tl.tensor, jobs: tl.tensor, GRAD: tl.constexpr, REAL: tl.constexpr, FORM: tl.constexpr, ACROSS: tl.constexpr
) -> None:
    job, tile = own_tile(table, jobs, _ROW)
    if _is_for_the_other_launch(job, FORM):
        return
    rows, exists = _band_rows(job, tile, 1)
    chosen, row_means, first = tl.load(job + _CHOSEN), tl.zeros((_BAND,), REAL), 0
    while first < chosen:
        places = tl.multiple_of(first, ACROSS) + tl.arange(0, ACROSS)
        grad = _read(job, rows, exists, places, GRAD, REAL, FORM)
        means = tl.sum(grad * grad * _real(job, _PER_ROW, REAL), 1 if FORM == _TRANSPOSED else 0)
        tl.store(address(job, _COLUMN_MEANS, REAL, False) + tile * chosen + places, means, mask=places < chosen)
        row_means += tl.sum(grad * grad * _real(job, _PER_COLUMN, REAL), 0 if FORM == _TRANSPOSED else 1)
        first += ACROSS
    tl.store(address(job, _ROW_MEANS, REAL, False) + rows, row_means, mask=exists)


@triton.jit
def _ranked(values: tl.tensor, count: tl.tensor, rank: tl.tensor, REAL: tl.constexpr) -> tl.tensor:
    """Return the entry that sorting would put at this place, found four bits at a time."""
    BITS: tl.constexpr = tl.uint64 if tl.float64 == REAL else tl.uint32
    found, digits = tl.zeros((), BITS), tl.arange(0, 16).to(BITS)
    for shift in tl.static_range(BITS.primitive_bitwidth - 4, -1, -4):
        trials, below, first = found + (digits << shift), tl.zeros((16,), tl.int32), 0
        while first < count:
            places = first + tl.arange(0, _LINE)
            bits = tl.load(values + places, mask=places < count, other=0.0).to(BITS, bitcast=True)
            below += tl.sum(((bits[None, :] < trials[:, None]) & (places < count)[None, :]).to(tl.int32), 1)
            first += _LINE
        found = tl.max(tl.where(below <= rank, trials, found))
    return found.to(REAL, bitcast=True)


@triton.jit
def _live_median(job: tl.tensor, values: tl.tensor, count: tl.tensor, used: tl.tensor, REAL: tl.constexpr) -> tl.tensor:
    live, median, rounds = used.to(tl.int32), tl.zeros((), REAL), tl.zeros((), tl.int32)
    while (rounds == 0) | ((rounds <= _LIVE_ROUNDS) & (live > 0)):
        median = _ranked(values, count, (2 * count - live - 1) // 2, REAL)
        high, huge, first = tl.zeros((), tl.int32), tl.zeros((), tl.int32), 0
        while first < count:
            places = first + tl.arange(0, _LINE)
            moments = tl.load(values + places, mask=places < count, other=0.0)
            high += tl.sum((moments * _real(job, _FAINT, REAL) > median).to(tl.int32))
            huge += tl.sum((moments * _real(job, _DEAD, REAL) > median).to(tl.int32))
            first += _LINE
        live = tl.where(high > tl.maximum(used // _OUTLIERS_ONE_IN, 1), high, huge)
        rounds += 1
    return median


@triton.jit
def _add_up_bands(job: tl.tensor, partial: tl.tensor, REAL: tl.constexpr) -> tl.tensor:
    """Leave each column's mean square in the first band's place, and return the whole matrix's."""
    chosen, bands, total, first = tl.load(job + _CHOSEN), tl.load(job + _BANDS), tl.zeros((), REAL), 0
    while first < chosen:
        places, means, band = first + tl.arange(0, _LINE), tl.zeros((_LINE,), REAL), 0
        while band < bands:
            some = (band + tl.arange(0, 16))[:, None]
            means += tl.sum(tl.load(partial + some * chosen + places, (some < bands) & (places < chosen), 0.0), 0)
            band += 16
        tl.debug_barrier()  # every thread has read the first band
        tl.store(partial + places, means, mask=places < chosen)
        total += tl.sum(means * _real(job, _PER_COLUMN, REAL))
        first += _LINE
    return total


@triton.jit
def _clip_by_history(job: tl.tensor, matrix: tl.tensor, scaled: tl.tensor, REAL: tl.constexpr) -> tuple[tl.tensor, ...]:
    """Enter a streamed gradient of this RMS. Return its factor, which is 0 to skip it, and the bias correction."""
    history, norm = address(job, _HISTORY, REAL, False) + 3 * matrix, address(job, _NORMS, REAL, False) + matrix
    tally, places = address(job, _TALLY, tl.int32, False) + 3 * matrix, tl.arange(0, 4)
    typical, count, weight, before = tl.load(history), tl.load(history + 1), tl.load(history + 2), tl.load(norm)
    counts = tl.load(tally + places, mask=places < 3)
    rms, own = scaled / _real(job, _LOSS_SCALE, REAL), scaled * _real(job, _TO_NORM, REAL)
    is_usable = (rms > 0) & (rms - rms == 0)
    clipped = tl.where(count > 0, tl.minimum(rms, _MOST_GROWTH * typical), rms)
    weight = _real(job, _BETA, REAL) * weight + _real(job, _REST, REAL)
    tl.debug_barrier()  # every thread has read the old values
    tl.store(history, typical + tl.maximum(1 / (count + 1), _LEAST_SHARE) * (clipped - typical), mask=is_usable)
    tl.store(history + 1, count + 1, mask=is_usable)
    tl.store(history + 2, weight, mask=is_usable)
    tl.store(norm, tl.sqrt(before.to(tl.float64) * before + own.to(tl.float64) * own).to(REAL))
    event = tl.where(is_usable, (clipped < rms).to(tl.int32), 2)
    tl.store(tally + places, counts + ((places == 0) | (places == event)).to(tl.int32), mask=places < 3)
    return tl.where(is_usable, clipped / scaled, 0.0), weight


@triton.jit(do_not_specialize=["jobs"])
def _column_moments(table: tl.tensor, jobs: tl.tensor, REAL: tl.constexpr) -> None:
    job, tile = own_tile(table, jobs, _ROW)
    chosen, matrix = tl.load(job + _CHOSEN), tile // tl.load(job + _BANDS)
    if tile != matrix * tl.load(job + _BANDS):
        return
    col_var = address(job, _COL_VAR, REAL, False) + matrix * chosen
    means, summary = address(job, _COLUMN_MEANS, REAL, False) + tile * chosen, _summary(job, matrix, REAL)
    total, factor, weight = _add_up_bands(job, means, REAL), tl.full((), 1, REAL), _real(job, _CORRECTION, REAL)
    if tl.load(job + _HISTORY) != 0:
        factor, weight = _clip_by_history(job, matrix, tl.sqrt(total), REAL)
    tl.store(summary + _FACTOR, factor)
    tl.store(summary + _WEIGHT, weight)
    if factor == 0:
        return
    tl.debug_barrier()  # other threads now read the means
    mean, unused, first = tl.zeros((), REAL), tl.zeros((), tl.int32), 0
    while first < chosen:
        places = first + tl.arange(0, _LINE)
        valid = places < chosen
        moments = _real(job, _BETA, REAL) * tl.load(col_var + places, mask=valid, other=0.0)
        moments += _real(job, _REST, REAL) * (tl.load(means + places, mask=valid, other=0.0) * factor * factor + _TINY)
        tl.debug_barrier()  # every thread has read the old moments
        tl.store(col_var + places, moments, mask=valid)
        mean += tl.sum(tl.where(valid, moments * _real(job, _PER_COLUMN, REAL), 0.0))
        unused += tl.sum((valid & (moments <= 2 * _TINY)).to(tl.int32))
        first += _LINE
    tl.debug_barrier()  # other threads now read the moments
    tl.store(summary + _MEAN, mean)
    tl.store(summary + _MEDIAN, _live_median(job, col_var, chosen, chosen - unused, REAL))


@triton.jit
def _column_roots(
    job: tl.tensor, matrix: tl.tensor, places: tl.tensor, PLACE: tl.constexpr, REAL: tl.constexpr, FORM: tl.constexpr
) -> tl.tensor:
    """Return the roots of the column moments over their mean or their median."""
    chosen, typical = tl.load(job + _CHOSEN), tl.load(_summary(job, matrix, REAL) + PLACE)
    moments = tl.load(address(job, _COL_VAR, REAL, False) + matrix * chosen + places, mask=places < chosen, other=0.0)
    return _by_column(tl.sqrt(moments / typical), FORM)


@triton.jit
def _low_bytes(
    job: tl.tensor, tile: tl.tensor, first: tl.tensor, BITS: tl.constexpr, FORM: tl.constexpr, ACROSS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Return pointers to the bytes that hold a tile's low bits, and which of them this rank holds."""
    DOWN: tl.constexpr = 8 // BITS if FORM == _TRANSPOSED else 1
    ALONG: tl.constexpr = 1 if FORM == _TRANSPOSED else 8 // BITS
    rows, exists = _band_rows(job, tile, DOWN)
    slots, _, valid = _locate(job, rows, exists, first + tl.arange(0, ACROSS // ALONG) * ALONG, FORM)
    pointers = address(job, _LOW_BITS, tl.uint8, False) + slots // (8 // BITS)
    return _lined_up(pointers, _GATHERED), _lined_up(valid, _GATHERED)


@triton.jit
def _with_low_bits(weights: tl.tensor, packed: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    fields = packed.to(tl.int32)[:, None] << (32 - BITS - BITS * tl.arange(0, 8 // BITS))[None, :]
    low = tl.reshape(fields >> (32 - BITS) << (16 - BITS), weights.shape)
    return tl.where(weights == 0, weights, (weights.to(tl.int32, bitcast=True) + low).to(tl.float32, bitcast=True))


@triton.jit
def _split_low_bits(values: tl.tensor, noise: tl.tensor, BITS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Round stochastically. Return the nearest bf16 values to the result, in fp32, and the packed differences."""
    bits = values.to(tl.int32, bitcast=True) + ((noise & 0xFFFF) >> BITS).to(tl.int32)
    bits = tl.where(values != values, 0x7FC00000, bits)
    COUNT: tl.constexpr = values.shape[0] * values.shape[1] * BITS // 8
    low = tl.reshape(bits >> (16 - BITS) & ((1 << BITS) - 1), (COUNT, 8 // BITS))
    packed = tl.sum(low << (BITS * tl.arange(0, 8 // BITS))[None, :], 1)
    return ((bits + 0x8000) >> 16 << 16).to(tl.float32, bitcast=True), packed.to(tl.uint8)


@triton.jit(do_not_specialize=["jobs"])
def _update(
    table: tl.tensor,
    jobs: tl.tensor,
    WEIGHTS: tl.constexpr,
    GRAD: tl.constexpr,
    REAL: tl.constexpr,
    BITS: tl.constexpr,
    FORM: tl.constexpr,
    ACROSS: tl.constexpr,
    MEASURES: tl.constexpr,
    APPLIES: tl.constexpr,
) -> None:
    """Run `ROW_MOMENTS`, `APPLY` or both."""
    job, tile = own_tile(table, jobs, _ROW)
    chosen, matrix = tl.load(job + _CHOSEN), tile // tl.load(job + _BANDS)
    factor = tl.load(_summary(job, matrix, REAL) + _FACTOR)
    if _is_for_the_other_launch(job, FORM) | (factor == 0):
        return
    rows, exists = _band_rows(job, tile, 1)
    row_var, row_means = address(job, _ROW_VAR, REAL, False) + rows, address(job, _ROW_MEANS, REAL, False) + rows
    moments, means = tl.load(row_var, mask=exists, other=0.0), tl.load(row_means, mask=exists, other=0.0)
    if MEASURES:
        moments = _real(job, _BETA, REAL) * moments + _real(job, _REST, REAL) * (means * factor * factor + _TINY)
    # Dividing the denominator by the factor saves multiplying the gradient.
    roots = _by_row(tl.sqrt(moments / tl.load(_summary(job, matrix, REAL) + _WEIGHT)) / factor, FORM)
    eps = _real(job, _EPS, REAL) / factor

    if MEASURES:
        means, first = tl.zeros((_BAND,), REAL), 0
        while first < chosen:
            places = tl.multiple_of(first, ACROSS) + tl.arange(0, ACROSS)
            update = _read(job, rows, exists, places, GRAD, REAL, FORM)
            update /= roots * _column_roots(job, matrix, places, _MEAN, REAL, FORM) + eps
            means += tl.sum(update * update * _real(job, _PER_COLUMN, REAL), 0 if FORM == _TRANSPOSED else 1)
            first += ACROSS
        tl.debug_barrier()  # every thread has read the old moments and means
        tl.store(row_means, means, mask=exists)
        tl.store(row_var, moments, mask=exists)

    if APPLIES:
        rate = _real(job, _LR, REAL) * tl.load(address(job, _SCALE, REAL, False))
        rate /= _by_row(tl.maximum(tl.sqrt(means) / _real(job, _CLIP, REAL), 1), FORM)
        key, first = tl.load(job + _KEY).to(tl.int32), 0
        while first < chosen:
            places = tl.multiple_of(first, ACROSS) + tl.arange(0, ACROSS)
            update = _read(job, rows, exists, places, GRAD, REAL, FORM)
            update /= roots * _column_roots(job, matrix, places, _MEAN, REAL, FORM) + eps
            update *= rate / tl.maximum(_column_roots(job, matrix, places, _MEDIAN, REAL, FORM), 1)
            _, positions, valid = _locate(job, rows, exists, places, FORM)
            pointers = address(job, _WEIGHTS, WEIGHTS, FORM == _WHOLE) + positions
            weights, noise = (
                _load_tile(pointers, valid, REAL, FORM),
                noise_bits(key, positions + tl.load(job + _ORIGIN)),
            )
            if BITS:
                low, is_held = _low_bytes(job, tile, first, BITS, FORM, ACROSS)
                weights = _with_low_bits(weights, tl.load(low, mask=is_held, other=0), BITS)
            weights = weights * _real(job, _DECAY, REAL) - update
            if BITS:
                weights, packed = _split_low_bits(weights, noise, BITS)
                tl.store(low, packed, mask=is_held)
            store(_lined_up(pointers, FORM), _lined_up(weights, FORM), _lined_up(valid, FORM), _lined_up(noise, FORM))
            first += ACROSS


def _is_whole(job: AdafactorJob) -> bool:
    where, is_aligned = job.where, not (job.weights.data_ptr() % 16 or job.grad.data_ptr() % 16)
    return (
        is_aligned and where.columns.numel() == where.width and not where.width % _ALIGNMENT.value and not where.is_cut
    )


def _forms(jobs: Sequence[AdafactorJob]) -> list[dict[str, Any]]:
    """Return each launch's form, with the widest tiles that spill no registers."""
    plain = [job for job in jobs if job.where.inner == 1]
    forms = [(_WHOLE, 64) if all(map(_is_whole, plain)) else (_GATHERED, 16)] * bool(plain)
    forms += [(_TRANSPOSED, 16)] * (len(plain) < len(jobs))
    return [{"FORM": form.value, "ACROSS": across} for form, across in forms]


def adafactor_many(jobs: Sequence[AdafactorJob], sum_over_shards: SumOverShards | None = None) -> None:
    if len(jobs) > MOST_JOBS:
        adafactor_many(jobs[MOST_JOBS:], sum_over_shards)
        jobs = jobs[:MOST_JOBS]
    table, weights, forms = Table(jobs), jobs[0].weights, _forms(jobs)
    rows, programs = device_table(table.integers, table.reals, table.tiles, weights.device), int(table.tiles.sum())
    real = {"REAL": compute_type(weights)}
    reading = real | {"GRAD": type_of(jobs[0].grad)}
    writing = reading | {"WEIGHTS": type_of(weights), "BITS": jobs[0].extra_bits}

    def run(stage: int) -> None:
        if stage == field.COLUMN_MOMENTS:
            launch(_column_moments, programs, rows, len(jobs), num_warps=8, **real)
            return
        parts = {"MEASURES": stage != field.APPLY, "APPLIES": stage != field.ROW_MOMENTS}
        kernel, constants = (_squares, reading) if stage == field.SQUARES else (_update, writing | parts)
        for form in forms:
            launch(kernel, programs, rows, len(jobs), num_warps=_WARPS, **constants, **form)

    table.run(run, sum_over_shards)
