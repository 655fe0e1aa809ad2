"""AdamW on all entries or on a selection."""

from typing import Any

import numpy as np
import torch
from numba import prange
from torch import Tensor

from memopt_core.kernels.cpu.formats import load, noise_bits, store
from memopt_core.kernels.cpu.runtime import Array, fused, inline, launch, parallel, part_range, serial
from memopt_core.kernels.interface import MAX_AGE, AdamStep, SparseMoments, gradient_limit
from memopt_core.kernels.layout import Selection
from memopt_core.kernels.noise import MOMENT_STREAM

_BATCH_SLOTS = 2048
_RECIPROCALS = tuple(1 / term for term in range(10, 1, -1))


def pack_scalars(step: AdamStep, dtype: torch.dtype, *more: float) -> Array:
    """In an array of the arithmetic's dtype, since Python floats would widen it all to fp64."""
    betas = (step.beta1, 1 - step.beta1, step.beta2, 1 - step.beta2)
    values = (*betas, step.eps, gradient_limit(dtype), step.lr, step.decay, *more)
    return np.array(values, np.float64 if dtype == torch.float64 else np.float32)


@inline
def unpack_scalars(scalars: Array) -> Any:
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


@serial
def _dense_range(
    first: int,
    last: int,
    weights: Array,
    grad: Array,
    exp_avg: Array,
    exp_avg_sq: Array,
    scalars: Array,
    key: int,
) -> None:
    adam, lr, decay = unpack_scalars(scalars)
    corrections = scalars[8], scalars[9]
    for index in range(first, last):
        noise = noise_bits(key ^ MOMENT_STREAM, index)
        direction = _advance_moments(load(grad, index), exp_avg, exp_avg_sq, index, corrections, adam, noise)
        store(weights, index, load(weights, index) * decay - lr * direction, noise_bits(key, index))


@parallel
def _dense(
    parts: int, weights: Array, grad: Array, exp_avg: Array, exp_avg_sq: Array, scalars: Array, key: int
) -> None:
    for part in prange(parts):
        first, last = part_range(part, parts, len(weights))
        _dense_range(first, last, weights, grad, exp_avg, exp_avg_sq, scalars, key)


def dense_adamw(weights: Tensor, grad: Tensor, exp_avg: Tensor, exp_avg_sq: Tensor, age: int, step: AdamStep) -> None:
    scalars = pack_scalars(step, weights.dtype, *step.corrections(age))
    arguments = (weights, grad, exp_avg, exp_avg_sq, scalars, step.noise_key)
    launch(_dense, len(weights), *arguments, writes=(weights, exp_avg, exp_avg_sq))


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
    adam, lr, _ = unpack_scalars(scalars)
    real, log_beta1, log_beta2, elapsed = scalars.dtype.type, scalars[8], scalars[9], scalars[10]
    for index in range(len(ages)):
        age = real(np.int32(ages[index] & MAX_AGE)) + elapsed
        corrections = _correction(age * log_beta1, real), _correction(age * log_beta2, real)
        noise = noise_bits(key ^ MOMENT_STREAM, positions[index])
        direction = _advance_moments(load(grad, index), exp_avg, exp_avg_sq, index, corrections, adam, noise)
        store(updated, index, load(weights, index) - lr * direction, noise_bits(key, positions[index]))


@serial
def _sparse_range(
    first: int,
    last: int,
    weights: Array,
    grad: Array,
    offsets: Array,
    moments: Any,
    block_size: int,
    per_block: int,
    scalars: Array,
    key: int,
) -> None:
    """Gather, compute, scatter. A bare gather keeps many cache misses in flight, and the rest vectorises."""
    exp_avg, exp_avg_sq, ages = moments
    decay, dense_grad = unpack_scalars(scalars)[2], len(grad) == len(weights)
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


@parallel
def _sparse(
    parts: int,
    blocks: int,
    weights: Array,
    grad: Array,
    offsets: Array,
    exp_avg: Array,
    exp_avg_sq: Array,
    ages: Array,
    block_size: int,
    per_block: int,
    scalars: Array,
    key: int,
) -> None:
    for part in prange(parts):
        first, last = part_range(part, parts, blocks)
        moments = exp_avg, exp_avg_sq, ages
        _sparse_range(first, last, weights, grad, offsets, moments, block_size, per_block, scalars, key)


def sparse_adamw(
    weights: Tensor, grad: Tensor, selection: Selection, moments: SparseMoments, elapsed: int, step: AdamStep
) -> None:
    layout, scalars = selection.layout, pack_scalars(step, weights.dtype, *step.log_betas(), elapsed)
    tensors = (weights, grad, selection.offsets, *moments)
    arguments = (layout.blocks, *tensors, layout.block_size, layout.per_block, scalars, step.noise_key)
    launch(_sparse, layout.numel, *arguments, writes=(weights, moments.exp_avg, moments.exp_avg_sq))


@serial
def _move_range(
    first: int, last: int, old: Any, old_per_block: int, new: Any, new_per_block: int, elapsed: int
) -> None:
    old_offsets, old_exp_avg, old_exp_avg_sq, old_ages = old
    offsets, exp_avg, exp_avg_sq, ages = new
    for block in range(first, last):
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


@parallel
def _move(
    parts: int,
    blocks: int,
    old_offsets: Array,
    old_exp_avg: Array,
    old_exp_avg_sq: Array,
    old_ages: Array,
    old_per_block: int,
    offsets: Array,
    exp_avg: Array,
    exp_avg_sq: Array,
    ages: Array,
    per_block: int,
    elapsed: int,
) -> None:
    for part in prange(parts):
        first, last = part_range(part, parts, blocks)
        old = old_offsets, old_exp_avg, old_exp_avg_sq, old_ages
        _move_range(first, last, old, old_per_block, (offsets, exp_avg, exp_avg_sq, ages), per_block, elapsed)


def move_moments(moments: SparseMoments, old: Selection, new: Selection, elapsed: int) -> SparseMoments:
    moved = SparseMoments(*(field.new_empty(new.layout.count) for field in moments))
    before = (old.offsets, *moments, old.layout.per_block)
    after = (new.offsets, *moved, new.layout.per_block)
    launch(_move, new.layout.count, new.layout.blocks, *before, *after, elapsed)
    return moved
