"""Adafactor on some columns. A program takes one band of rows, a few columns at a time."""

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
_MEAN_AND_MEDIAN, _ROWS, _BANDS = map(tl.constexpr, (field.MEAN_AND_MEDIAN, field.ROWS, field.BANDS))
_CHOSEN, _WIDTH, _INNER, _ORIGIN = map(tl.constexpr, (field.CHOSEN, field.WIDTH, field.INNER, field.ORIGIN))
_FIRST_COLUMN, _IS_DENSE_GRAD, _KEY = map(tl.constexpr, (field.FIRST_COLUMN, field.IS_DENSE_GRAD, field.KEY))
_BETA, _REST, _CORRECTION, _EPS = map(tl.constexpr, (field.BETA, field.REST, field.CORRECTION, field.EPS))
_LIMIT, _LR, _DECAY, _CLIP = map(tl.constexpr, (field.LIMIT, field.LR, field.DECAY, field.CLIP))
_PER_ROW, _PER_COLUMN = map(tl.constexpr, (field.PER_ROW, field.PER_COLUMN))

_ACROSS = tl.constexpr(32)  # the columns of a band that are read at once
_LINE = tl.constexpr(256)  # the entries of a vector that are read at once
_WARPS = 8


@triton.jit
def _real(job: tl.tensor, PLACE: tl.constexpr, REAL: tl.constexpr) -> tl.tensor:
    return real_at(job + _INTEGERS + PLACE, REAL)


@triton.jit
def _own_band(table: tl.tensor, jobs: tl.tensor) -> tuple[tl.tensor, ...]:
    """Return this program's job, its tile and matrix there, and its rows with whether each exists."""
    job, tile = own_tile(table, jobs, _ROW)
    height, bands = tl.load(job + _ROWS), tl.load(job + _BANDS)
    within = tile % bands * _BAND + tl.arange(0, _BAND)
    return job, tile, tile // bands, tile // bands * height + within, within < height


@triton.jit
def _is_for_the_other_launch(job: tl.tensor, TRANSPOSED: tl.constexpr) -> tl.tensor:
    return (tl.load(job + _INNER) > 1) != TRANSPOSED


@triton.jit
def _turned(tile: tl.tensor, TRANSPOSED: tl.constexpr) -> tl.tensor:
    """A warp's threads lie along a tile's last dimension, which must be the contiguous one when memory is touched."""
    if TRANSPOSED:
        tile = tl.trans(tile)
    return tile


@triton.jit
def _load_tile(pointers: tl.tensor, valid: tl.tensor, REAL: tl.constexpr, TRANSPOSED: tl.constexpr) -> tl.tensor:
    return _turned(load(_turned(pointers, TRANSPOSED), _turned(valid, TRANSPOSED), REAL), TRANSPOSED)


@triton.jit
def _read(
    job: tl.tensor,
    rows: tl.tensor,
    exists: tl.tensor,
    places: tl.tensor,
    GRAD: tl.constexpr,
    REAL: tl.constexpr,
    TRANSPOSED: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """Return the gradient at these rows and selected columns, their weights' positions, and which this rank holds."""
    chosen, width, inner = tl.load(job + _CHOSEN), tl.load(job + _WIDTH), tl.load(job + _INNER)
    columns = tl.load(address(job, _COLUMNS, tl.int32, False) + places, mask=places < chosen, other=-1)
    columns -= tl.load(job + _FIRST_COLUMN).to(tl.int32)
    valid = exists[:, None] & ((columns >= 0) & (columns < width))[None, :]
    is_dense, outer, depth = tl.load(job + _IS_DENSE_GRAD) != 0, rows // inner * inner, rows % inner
    starts, offsets = outer * tl.where(is_dense, width, chosen) + depth, tl.where(is_dense, columns, places) * inner
    grad = _load_tile(address(job, _GRAD, GRAD, False) + starts[:, None] + offsets[None, :], valid, REAL, TRANSPOSED)
    if tl.int8 == GRAD:
        runs = tl.cdiv(inner, _RUN)
        by_row = tl.where(inner == 1, rows * tl.cdiv(chosen, _RUN), rows // inner * chosen * runs + depth // _RUN)
        by_column = tl.where(inner == 1, places // _RUN, places * runs)
        scales = address(job, _GRAD_SCALES, tl.float32, False) + by_row[:, None] + by_column[None, :]
        grad *= _load_tile(scales, valid, REAL, TRANSPOSED)
    limit = _real(job, _LIMIT, REAL)
    grad = tl.minimum(tl.maximum(grad, -limit), limit) + (grad - grad)  # the second term turns an infinity into NaN
    return grad, (outer * width + depth)[:, None] + (columns * inner)[None, :], valid


@triton.jit(do_not_specialize=["jobs"])
def _squares(
    table: tl.tensor, jobs: tl.tensor, GRAD: tl.constexpr, REAL: tl.constexpr, TRANSPOSED: tl.constexpr
) -> None:
    job, tile, _, rows, exists = _own_band(table, jobs)
    if _is_for_the_other_launch(job, TRANSPOSED):
        return
    chosen, row_means, first = tl.load(job + _CHOSEN), tl.zeros((_BAND,), REAL), 0
    while first < chosen:
        places = first + tl.arange(0, _ACROSS)
        grad, _positions, _valid = _read(job, rows, exists, places, GRAD, REAL, TRANSPOSED)
        means = tl.sum(grad * grad * _real(job, _PER_ROW, REAL), 0)
        tl.store(address(job, _COLUMN_MEANS, REAL, False) + tile * chosen + places, means, mask=places < chosen)
        row_means += tl.sum(grad * grad * _real(job, _PER_COLUMN, REAL), 1)
        first += _ACROSS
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


@triton.jit(do_not_specialize=["jobs"])
def _column_moments(table: tl.tensor, jobs: tl.tensor, REAL: tl.constexpr) -> None:
    job, tile, matrix, _rows, _exists = _own_band(table, jobs)
    chosen, bands = tl.load(job + _CHOSEN), tl.load(job + _BANDS)
    if tile == matrix * bands:
        col_var = address(job, _COL_VAR, REAL, False) + matrix * chosen
        partial = address(job, _COLUMN_MEANS, REAL, False) + tile * chosen
        mean, unused, first = tl.zeros((), REAL), tl.zeros((), tl.int32), 0
        while first < chosen:
            places, means, band = first + tl.arange(0, _LINE), tl.zeros((_LINE,), REAL), 0
            valid = places < chosen
            while band < bands:
                some = (band + tl.arange(0, 16))[:, None]
                means += tl.sum(tl.load(partial + some * chosen + places, mask=(some < bands) & valid, other=0.0), 0)
                band += 16
            moments = _real(job, _BETA, REAL) * tl.load(col_var + places, mask=valid, other=0.0)
            moments += _real(job, _REST, REAL) * (means + _TINY)
            tl.store(col_var + places, moments, mask=valid)
            mean += tl.sum(tl.where(valid, moments * _real(job, _PER_COLUMN, REAL), 0.0))
            unused += tl.sum((valid & (moments <= 2 * _TINY)).to(tl.int32))
            first += _LINE
        tl.debug_barrier()  # other threads now read the moments
        summary = address(job, _MEAN_AND_MEDIAN, REAL, False) + 2 * matrix
        tl.store(summary, mean)
        tl.store(summary + 1, _ranked(col_var, chosen, (chosen + unused - 1) // 2, REAL))


@triton.jit
def _column_roots(
    job: tl.tensor, matrix: tl.tensor, places: tl.tensor, PLACE: tl.constexpr, REAL: tl.constexpr
) -> tl.tensor:
    """Return the roots of the column moments over their mean (0) or median (1)."""
    chosen, typical = tl.load(job + _CHOSEN), tl.load(address(job, _MEAN_AND_MEDIAN, REAL, False) + 2 * matrix + PLACE)
    moments = tl.load(address(job, _COL_VAR, REAL, False) + matrix * chosen + places, mask=places < chosen, other=0.0)
    return tl.sqrt(moments / typical)[None, :]


@triton.jit(do_not_specialize=["jobs"])
def _row_moments(
    table: tl.tensor, jobs: tl.tensor, GRAD: tl.constexpr, REAL: tl.constexpr, TRANSPOSED: tl.constexpr
) -> None:
    job, _, matrix, rows, exists = _own_band(table, jobs)
    if _is_for_the_other_launch(job, TRANSPOSED):
        return
    row_var, means = address(job, _ROW_VAR, REAL, False) + rows, address(job, _ROW_MEANS, REAL, False) + rows
    moments = _real(job, _BETA, REAL) * tl.load(row_var, mask=exists, other=0.0)
    moments += _real(job, _REST, REAL) * (tl.load(means, mask=exists, other=0.0) + _TINY)
    roots = tl.sqrt(moments / _real(job, _CORRECTION, REAL))[:, None]
    chosen, squares, first = tl.load(job + _CHOSEN), tl.zeros((_BAND, _ACROSS), REAL), 0
    while first < chosen:
        places = first + tl.arange(0, _ACROSS)
        grad, _positions, _valid = _read(job, rows, exists, places, GRAD, REAL, TRANSPOSED)
        update = grad / (roots * _column_roots(job, matrix, places, 0, REAL) + _real(job, _EPS, REAL))
        squares += update * update * _real(job, _PER_COLUMN, REAL)
        first += _ACROSS
    tl.debug_barrier()  # every thread has read the old moments and means
    tl.store(means, tl.sum(squares, 1), mask=exists)
    tl.store(row_var, moments, mask=exists)


@triton.jit(do_not_specialize=["jobs"])
def _apply(
    table: tl.tensor,
    jobs: tl.tensor,
    WEIGHTS: tl.constexpr,
    GRAD: tl.constexpr,
    REAL: tl.constexpr,
    TRANSPOSED: tl.constexpr,
) -> None:
    job, _, matrix, rows, exists = _own_band(table, jobs)
    if _is_for_the_other_launch(job, TRANSPOSED):
        return
    chosen, squares = tl.load(job + _CHOSEN), tl.load(address(job, _ROW_MEANS, REAL, False) + rows, exists, 0.0)
    rate = _real(job, _LR, REAL) * tl.load(address(job, _SCALE, REAL, False))
    rate /= tl.maximum(tl.sqrt(squares) / _real(job, _CLIP, REAL), 1)[:, None]
    moments = tl.load(address(job, _ROW_VAR, REAL, False) + rows, mask=exists, other=0.0)
    roots, key, first = tl.sqrt(moments / _real(job, _CORRECTION, REAL))[:, None], tl.load(job + _KEY).to(tl.int32), 0
    while first < chosen:
        places = first + tl.arange(0, _ACROSS)
        grad, positions, valid = _read(job, rows, exists, places, GRAD, REAL, TRANSPOSED)
        update = grad / (roots * _column_roots(job, matrix, places, 0, REAL) + _real(job, _EPS, REAL))
        rates = rate / tl.maximum(_column_roots(job, matrix, places, 1, REAL), 1)
        weights = address(job, _WEIGHTS, WEIGHTS, False) + positions
        changed = _load_tile(weights, valid, REAL, TRANSPOSED) * _real(job, _DECAY, REAL) - rates * update
        noise = noise_bits(key, _turned(positions, TRANSPOSED) + tl.load(job + _ORIGIN))
        store(_turned(weights, TRANSPOSED), _turned(changed, TRANSPOSED), _turned(valid, TRANSPOSED), noise)
        first += _ACROSS


def adafactor_many(jobs: Sequence[AdafactorJob], sum_over_shards: SumOverShards | None = None) -> None:
    if len(jobs) > MOST_JOBS:
        adafactor_many(jobs[MOST_JOBS:], sum_over_shards)
        jobs = jobs[:MOST_JOBS]
    table, weights = Table(jobs), jobs[0].weights
    rows = device_table(table.integers, table.reals, table.tiles, weights.device)
    real = {"REAL": compute_type(weights)}
    reading = real | {"GRAD": type_of(jobs[0].grad)}
    writing = reading | {"WEIGHTS": type_of(weights)}
    stages = (_squares, reading), (_column_moments, real), (_row_moments, reading), (_apply, writing)
    layouts: list[dict[str, Any]] = [{"TRANSPOSED": each} for each in {job.where.inner > 1 for job in jobs}]

    def run(stage: int) -> None:
        kernel, dtypes = stages[stage]
        for layout in [{}] if stage == field.COLUMN_MOMENTS else layouts:
            launch(kernel, int(table.tiles.sum()), rows, len(jobs), num_warps=_WARPS, **dtypes, **layout)

    table.run(run, sum_over_shards)
