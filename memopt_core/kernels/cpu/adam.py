"""Adam's updates: AdamW on all entries, on a selection or on some columns, and AdaHessian with its probe."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from memopt_core.kernels import jobs as field
from memopt_core.kernels.cpu.formats import load, noise_bits, store
from memopt_core.kernels.cpu.intrinsics import array_at
from memopt_core.kernels.cpu.runtime import (
    MIN_WORK_PER_THREAD,
    Array,
    Kernel,
    ceil,
    empty_array,
    fused,
    inline,
    launch,
    part_range,
    serial,
)
from memopt_core.kernels.interface import MAX_AGE, Curvature, SparseMoments, gradient_limit
from memopt_core.kernels.jobs import AdamJob, AdamStep, integers_of, reals_of, written_by
from memopt_core.kernels.layout import BlockSelection
from memopt_core.kernels.noise import MOMENT_STREAM

_BATCH_SLOTS = 2048
_RECIPROCALS = tuple(1 / term for term in range(10, 1, -1))
_BATCH_RUNS = 1024


def _real(dtype: torch.dtype) -> Any:
    """Return the dtype for an array of scalars. Python floats would widen all arithmetic to fp64."""
    return np.float64 if dtype == torch.float64 else np.float32


@inline
def _unpack_scalars(scalars: Array) -> Any:
    return (scalars[0], scalars[1], scalars[2], scalars[3], scalars[4], scalars[5]), scalars[6], scalars[7]


@inline
def bounded(value: Any, limit: Any) -> Any:
    return min(max(value, -limit), limit) + (value - value)  # the second term turns an infinity into NaN


@inline
def _advance_moments(
    grad: Any, exp_avg: Array, exp_avg_sq: Array, index: int, corrections: Any, adam: Any, noise: Any
) -> Any:
    """Update one entry's moments and return Adam's direction."""
    beta1, rest1, beta2, rest2, eps, limit = adam
    grad = bounded(grad, limit)
    first = beta1 * load(exp_avg, index) + rest1 * grad
    second = beta2 * load(exp_avg_sq, index) + rest2 * grad * grad
    store(exp_avg, index, first, noise)
    store(exp_avg_sq, index, second, noise >> 16)
    return first / (corrections[0] * (np.sqrt(second / corrections[1]) + eps))


@inline
def _dense_range(
    first: int, last: int, weights: Array, grad: Array, exp_avg: Array, exp_avg_sq: Array, scalars: Array, key: int
) -> None:
    adam, lr, decay = _unpack_scalars(scalars)
    corrections = scalars[8], scalars[9]
    for index in range(first, last):
        noise = noise_bits(key ^ MOMENT_STREAM, index)
        direction = _advance_moments(load(grad, index), exp_avg, exp_avg_sq, index, corrections, adam, noise)
        store(weights, index, load(weights, index) * decay - lr * direction, noise_bits(key, index))


@fused
def _correction(exponent: Any, real: Any) -> Any:
    """`1 - exp(exponent)` for a negative exponent, to full precision, in arithmetic that vectorises."""
    small = max(exponent, real(-40)) * real(1 / 256)
    series = real(1)
    for reciprocal in _RECIPROCALS:
        series = real(1) + series * (small * real(reciprocal))
    result = small * series
    for _ in range(8):
        result *= result + real(2)  # expm1 of twice the argument
    return -result


@serial
def _decay(start: int, stop: int, weights: Array, decay: Any, key: int) -> None:
    for index in range(start, stop):
        store(weights, index, load(weights, index) * decay, noise_bits(key, index) >> 16)


@serial
def _update_gathered(
    positions: Array,
    weights: Array,
    grad: Array,
    updated: Array,
    exp_avg: Array,
    exp_avg_sq: Array,
    ages: Array,
    scalars: Array,
    key: int,
) -> None:
    (adam, lr, _), decay = _unpack_scalars(scalars), scalars[11]
    real, log_beta1, log_beta2, elapsed = scalars.dtype.type, scalars[8], scalars[9], scalars[10]
    for index in range(len(ages)):
        age = real(np.int32(ages[index] & MAX_AGE)) + elapsed
        corrections = _correction(age * log_beta1, real), _correction(age * log_beta2, real)
        noise = noise_bits(key ^ MOMENT_STREAM, positions[index])
        direction = _advance_moments(load(grad, index), exp_avg, exp_avg_sq, index, corrections, adam, noise)
        store(updated, index, load(weights, index) * decay - lr * direction, noise_bits(key, positions[index]))


@inline
def _sparse_range(
    first: int, last: int, weights: Array, grad: Array, exp_avg: Array, exp_avg_sq: Array, row: Array, scalars: Array
) -> None:
    """Gather, compute, scatter. A bare gather keeps many cache misses in flight, and the rest vectorises."""
    offsets = array_at(row[field.INDICES], row[field.COUNT], np.int16)
    ages = array_at(row[field.AGES], row[field.COUNT], np.int16)
    block_size, per_block, key = row[field.BLOCK_SIZE], row[field.PER_BLOCK], row[field.KEY]
    decay, dense_grad = _unpack_scalars(scalars)[2], row[field.IS_DENSE_GRAD] != 0
    batch_blocks = max(1, _BATCH_SLOTS // per_block)
    room = batch_blocks * per_block
    positions, grads = np.empty(room, np.int64), np.empty(room, grad.dtype)
    gathered, updated = np.empty(room, weights.dtype), np.empty(room, weights.dtype)
    for first_block in range(first, last, batch_blocks):
        last_block = min(first_block + batch_blocks, last)
        start, stop = first_block * per_block, min(last_block * per_block, len(offsets))
        for block in range(first_block, last_block):
            for slot in range(block * per_block, min((block + 1) * per_block, stop)):
                positions[np.uintp(slot - start)] = block * block_size + offsets[np.uintp(slot)]
        if decay != 1:
            _decay(first_block * block_size, min(last_block * block_size, len(weights)), weights, decay, key)
        for index in range(stop - start):
            position = np.uintp(positions[index])
            gathered[index] = weights[position]
            grads[index] = grad[position if dense_grad else np.uintp(start + index)]
        _update_gathered(
            positions, gathered, grads, updated,
            exp_avg[start:stop], exp_avg_sq[start:stop], ages[start:stop], scalars, key,
        )  # fmt: skip
        for index in range(stop - start):
            weights[np.uintp(positions[index])] = updated[index]


@serial
def _update_columns(
    positions: Array, weights: Array, grad: Array, exp_avg: Array, exp_avg_sq: Array, scalars: Array, key: int
) -> None:
    adam, lr, decay = _unpack_scalars(scalars)
    corrections = scalars[8], scalars[9]
    for index in range(len(exp_avg)):
        noise = noise_bits(key ^ MOMENT_STREAM, positions[index])
        direction = _advance_moments(load(grad, index), exp_avg, exp_avg_sq, index, corrections, adam, noise)
        store(weights, index, load(weights, index) * decay - lr * direction, noise_bits(key, positions[index]))


@inline
def _column_range(
    first: int, last: int, weights: Array, grad: Array, exp_avg: Array, exp_avg_sq: Array, row: Array, scalars: Array
) -> None:
    """Gather, compute, scatter, as for single entries. A slot whose column is on another rank has position -1."""
    width, chosen, inner, origin = row[field.WIDTH], row[field.CHOSEN], row[field.INNER], row[field.ORIGIN]
    columns, dense_grad = array_at(row[field.INDICES], chosen, np.int32), row[field.IS_DENSE_GRAD] != 0
    positions, noisy = np.empty(_BATCH_SLOTS, np.int64), np.empty(_BATCH_SLOTS, np.int64)
    grads, gathered = np.empty(_BATCH_SLOTS, grad.dtype), np.empty(_BATCH_SLOTS, weights.dtype)
    line, place, depth = first // (chosen * inner), first // inner % chosen, first % inner
    for start in range(first, last, _BATCH_SLOTS):
        size = min(_BATCH_SLOTS, last - start)
        for index in range(size):
            column = columns[np.uintp(place)] - row[field.FIRST_COLUMN]
            positions[index] = (line * width + column) * inner + depth if 0 <= column < width else -1
            depth += 1
            if depth == inner:
                depth, place = 0, place + 1
                if place == chosen:
                    place, line = 0, line + 1
        for index in range(size):
            position, noisy[index] = np.uintp(max(positions[index], 0)), positions[index] + origin
            gathered[index] = weights[position]
            own = grad[position if dense_grad else np.uintp(start + index)]
            grads[index] = own if positions[index] >= 0 else grad.dtype.type(0)
        moments = exp_avg[start : start + size], exp_avg_sq[start : start + size]
        _update_columns(noisy, gathered, grads, *moments, scalars, row[field.KEY])
        for index in range(size):
            if positions[index] >= 0:
                weights[np.uintp(positions[index])] = gathered[index]


@inline
def _tensors_of(row: Array, weights: Array, grad: Array, moments: Array) -> Any:
    """Return a job's tensors. The other arguments are empty, and only give the dtypes."""
    return (
        array_at(row[field.WEIGHTS], row[field.NUMEL], weights.dtype),
        array_at(row[field.GRAD], row[field.NUMEL] if row[field.IS_DENSE_GRAD] else row[field.COUNT], grad.dtype),
        array_at(row[field.EXP_AVG], row[field.COUNT], moments.dtype),
        array_at(row[field.EXP_AVG_SQ], row[field.COUNT], moments.dtype),
    )


@inline
def _share(part: int, parts: int, job: int, pieces: int, work: int) -> Any:
    """Return one thread's range of a job: all share a large tensor, and they take the small ones in turn."""
    if work >= MIN_WORK_PER_THREAD:
        return part_range(part, parts, pieces)
    return 0, pieces if job % parts == part else 0


@Kernel
def _dense(part: int, parts: int, table: Array, reals: Array, weights: Array, grad: Array, moments: Array) -> None:
    for job in range(len(table)):
        row = table[job]
        if row[field.GUARD] and not np.isfinite(array_at(row[field.GUARD], 1, reals.dtype)[0]):
            continue
        first, last = _share(part, parts, job, row[field.COUNT], row[field.COUNT])
        _dense_range(first, last, *_tensors_of(row, weights, grad, moments), reals[job], row[field.KEY])


@Kernel
def _sparse(part: int, parts: int, table: Array, reals: Array, weights: Array, grad: Array, moments: Array) -> None:
    for job in range(len(table)):
        row = table[job]
        first, last = _share(part, parts, job, ceil(row[field.NUMEL], row[field.BLOCK_SIZE]), row[field.NUMEL])
        _sparse_range(first, last, *_tensors_of(row, weights, grad, moments), row, reals[job])


@Kernel
def _columns(part: int, parts: int, table: Array, reals: Array, weights: Array, grad: Array, moments: Array) -> None:
    for job in range(len(table)):
        row = table[job]
        first, last = _share(part, parts, job, row[field.COUNT], row[field.COUNT])
        if first < last and row[field.NUMEL]:
            _column_range(first, last, *_tensors_of(row, weights, grad, moments), row, reals[job])


def adamw_many(jobs: Sequence[AdamJob]) -> None:
    first, limit = jobs[0], gradient_limit(jobs[0].weights.dtype)
    table = np.array([integers_of(job) for job in jobs], np.int64)
    reals = np.array([reals_of(job, limit) for job in jobs], _real(first.weights.dtype))
    kernel = _dense if first.where is None else _sparse if isinstance(first.where, BlockSelection) else _columns
    dtypes = (empty_array(tensor.dtype) for tensor in first[:3])
    launch(kernel, int(table[:, field.NUMEL].sum()), table, reals, *dtypes, writes=written_by(jobs))


@Kernel
def _move(
    part: int, parts: int, blocks: int,
    old_offsets: Array, old_exp_avg: Array, old_exp_avg_sq: Array, old_ages: Array, old_per_block: int,
    offsets: Array, exp_avg: Array, exp_avg_sq: Array, ages: Array, new_per_block: int,
    elapsed: int,
) -> None:  # fmt: skip
    for block in range(*part_range(part, parts, blocks)):
        source = block * old_per_block
        last_source = min(source + old_per_block, len(old_offsets)) - 1
        for slot in range(block * new_per_block, min((block + 1) * new_per_block, len(offsets))):
            while source < last_source and old_offsets[source] < offsets[slot]:
                source += 1
            if old_offsets[source] == offsets[slot]:
                exp_avg[slot], exp_avg_sq[slot] = old_exp_avg[source], old_exp_avg_sq[source]
                ages[slot] = min((old_ages[source] & MAX_AGE) + elapsed, MAX_AGE)
            else:
                exp_avg[slot], exp_avg_sq[slot], ages[slot] = 0, 0, 0


def move_moments(moments: SparseMoments, old: BlockSelection, new: BlockSelection, elapsed: int) -> SparseMoments:
    moved = SparseMoments(*(field.new_empty(new.layout.count) for field in moments))
    before = (old.offsets, *moments, old.layout.per_block)
    after = (new.offsets, *moved, new.layout.per_block)
    launch(_move, new.layout.count, new.layout.blocks, *before, *after, elapsed)
    return moved


@Kernel
def _signs(part: int, parts: int, out: Array, key: int) -> None:
    for index in range(*part_range(part, parts, len(out))):
        store(out, index, np.float32(-1) if noise_bits(key, index) >> 31 else np.float32(1), 0)


def fill_signs(out: Tensor, key: int) -> None:
    launch(_signs, len(out), out, key, writes=(out,))


@serial
def _denominators(
    out: Array, first: int, count: int, exp_avg_sq: Array, estimate: Array, run: int, scalars: Array
) -> None:
    (_, _, beta2, rest2, eps, limit), _, _ = _unpack_scalars(scalars)
    real, correction1, correction2, power = scalars.dtype.type, scalars[8], scalars[9], scalars[10]
    if len(estimate):
        if run == 1:
            for index in range(count):
                out[index] = abs(load(estimate, first + index))
        else:
            for index in range(count):
                start, total = (first + index) * run, real(0)
                stop = min(start + run, len(estimate))
                for position in range(start, stop):
                    total += abs(load(estimate, position))
                out[index] = total / real(stop - start)
        for index in range(count):
            mean = bounded(out[index], limit)
            store(exp_avg_sq, first + index, beta2 * load(exp_avg_sq, first + index) + rest2 * mean * mean, 0)
    for index in range(count):
        out[index] = np.sqrt(load(exp_avg_sq, first + index) / correction2)
    for index in range(count if power != 1 else 0):
        out[index] **= power
    for index in range(count):
        out[index] = correction1 * (out[index] + eps)


@inline
def _hessian_entry(
    weights: Array, grad: Array, exp_avg: Array, position: int, denominator: Any, settings: Any, key: int
) -> None:
    (beta1, rest1, _, _, _, limit), lr, decay = settings
    first = beta1 * load(exp_avg, position) + rest1 * bounded(load(grad, position), limit)
    store(exp_avg, position, first, 0)
    store(weights, position, load(weights, position) * decay - lr * (first / denominator), noise_bits(key, position))


@Kernel
def _hessian_update(
    part: int, parts: int,
    weights: Array, grad: Array, exp_avg: Array, exp_avg_sq: Array, estimate: Array,
    run: int, scalars: Array, key: int,
) -> None:  # fmt: skip
    denominators, settings = np.empty(_BATCH_RUNS, scalars.dtype), _unpack_scalars(scalars)
    first, last = part_range(part, parts, len(exp_avg_sq))
    for start in range(first, last, _BATCH_RUNS):
        count = min(_BATCH_RUNS, last - start)
        _denominators(denominators, start, count, exp_avg_sq, estimate, run, scalars)
        if run == 1:
            for index in range(count):
                _hessian_entry(weights, grad, exp_avg, start + index, denominators[index], settings, key)
        else:
            for index in range(count):
                denominator = denominators[index]
                for position in range((start + index) * run, min((start + index + 1) * run, len(weights))):
                    _hessian_entry(weights, grad, exp_avg, position, denominator, settings, key)


def hessian_update(
    weights: Tensor, grad: Tensor, exp_avg: Tensor, curvature: Curvature, age: int, step: AdamStep
) -> None:
    corrections = step.corrections(age)[0], step.corrections(curvature.estimates)[1]
    betas, limit = (step.beta1, 1 - step.beta1, step.beta2, 1 - step.beta2), gradient_limit(weights.dtype)
    values = *betas, step.eps, limit, step.lr, step.decay, *corrections, curvature.power
    scalars = np.array(values, _real(weights.dtype))
    estimate = exp_avg[:0] if curvature.estimate is None else curvature.estimate
    arguments = (weights, grad, exp_avg, curvature.exp_avg_sq, estimate, curvature.run, scalars, step.noise_key)
    launch(_hessian_update, len(weights), *arguments, writes=(weights, exp_avg, curvature.exp_avg_sq))
