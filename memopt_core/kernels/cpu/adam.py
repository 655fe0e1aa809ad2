"""AdamW on all entries or on a selection."""

from typing import Any

import numpy as np
import torch
from numba import prange
from torch import Tensor

from memopt_core.kernels.cpu.formats import load, noise_bits, store
from memopt_core.kernels.cpu.intrinsics import prefetch
from memopt_core.kernels.cpu.runtime import Array, inline, launch, parallel, part_range, serial
from memopt_core.kernels.interface import MAX_AGE, AdamStep, SparseMoments, gradient_limit
from memopt_core.kernels.layout import Selection
from memopt_core.kernels.noise import MOMENT_STREAM

_PREFETCH_SLOTS = 32


def _scalars(step: AdamStep, dtype: torch.dtype, *more: float) -> Array:
    """In an array of the arithmetic's dtype, since Python floats would widen it all to fp64."""
    betas = (step.beta1, 1 - step.beta1, step.beta2, 1 - step.beta2)
    values = (*betas, step.eps, gradient_limit(dtype), step.lr, step.decay, *more)
    return np.array(values, np.float64 if dtype == torch.float64 else np.float32)


@inline
def _unpack(scalars: Array) -> Any:
    return (scalars[0], scalars[1], scalars[2], scalars[3], scalars[4], scalars[5]), scalars[6], scalars[7]


@inline
def _advance_moments(
    grad: Any, exp_avg: Array, exp_avg_sq: Array, index: int, corrections: Any, adam: Any, noise: Any
) -> Any:
    """Update one entry's moments and return Adam's direction."""
    beta1, rest1, beta2, rest2, eps, limit = adam
    grad = min(max(grad, -limit), limit) + (grad - grad)  # the second term keeps an infinity from passing as finite
    first = beta1 * load(exp_avg, index) + rest1 * grad
    second = beta2 * load(exp_avg_sq, index) + rest2 * grad * grad
    store(exp_avg, index, first, noise)
    store(exp_avg_sq, index, second, noise >> 16)
    return first / (corrections[0] * (np.sqrt(second / corrections[1]) + eps))


@serial
def _dense_range(
    first: int, last: int, weights: Array, grad: Array, exp_avg: Array, exp_avg_sq: Array, scalars: Array, key: int
) -> None:
    adam, lr, decay = _unpack(scalars)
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


def dense_adamw(
    weights: Tensor, grad: Tensor, exp_avg: Tensor, exp_avg_sq: Tensor, age: int, step: AdamStep
) -> None:
    scalars = _scalars(step, weights.dtype, *step.corrections(age))
    arguments = (weights, grad, exp_avg, exp_avg_sq, scalars, step.noise_key)
    launch(_dense, len(weights), *arguments, writes=(weights, exp_avg, exp_avg_sq))


@serial
def _power_table(beta: float, elapsed: int) -> Array:
    """`beta ** (age + elapsed)` is `table[age & 255] * table[256 + (age >> 8)]`, far cheaper than `pow`."""
    table = np.empty(512)
    table[0], table[256], stride = beta ** float(elapsed), 1.0, beta**256.0
    for index in range(1, 256):
        table[index] = table[index - 1] * beta
        table[256 + index] = table[255 + index] * stride
    for index in range(512):
        if table[index] < 1e-20:  # invisible beside 1, and products of such would be slow subnormals
            table[index] = 0.0
    return table


@inline
def _correction(table: Array, age: int) -> Any:
    return 1.0 - table[np.uintp(age & 255)] * table[np.uintp(256 + (age >> 8))]


@serial
def _sparse_range(
    first: int,
    last: int,
    weights: Array,
    grad: Array,
    offsets: Array,
    exp_avg: Array,
    exp_avg_sq: Array,
    ages: Array,
    block_size: int,
    per_block: int,
    scalars: Array,
    powers1: Array,
    powers2: Array,
    key: int,
) -> None:
    adam, lr, decay = _unpack(scalars)
    real = scalars.dtype.type
    dense_grad = len(grad) == len(weights)
    blocks_ahead = (_PREFETCH_SLOTS + per_block - 1) // per_block
    for block in range(first, last):
        start = block * block_size
        if decay != 1:
            for index in range(start, min(start + block_size, len(weights))):
                store(weights, index, load(weights, index) * decay, noise_bits(key, index) >> 16)
        for slot in range(block * per_block, min((block + 1) * per_block, len(offsets))):
            # The step waits on memory, and no hardware prefetcher can guess these addresses.
            later_slot = np.uintp(min(slot + blocks_ahead * per_block, len(offsets) - 1))
            later = start + blocks_ahead * block_size + offsets[later_slot]
            prefetch(weights, later)
            if dense_grad:
                prefetch(grad, later)
            position = start + offsets[np.uintp(slot)]
            age = ages[np.uintp(slot)] & MAX_AGE
            corrections = real(_correction(powers1, age)), real(_correction(powers2, age))
            value = load(grad, position if dense_grad else slot)
            noise = noise_bits(key ^ MOMENT_STREAM, position)
            direction = _advance_moments(value, exp_avg, exp_avg_sq, slot, corrections, adam, noise)
            store(weights, position, load(weights, position) - lr * direction, noise_bits(key, position))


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
    beta1: float,
    beta2: float,
    elapsed: int,
    key: int,
) -> None:
    powers1, powers2 = _power_table(beta1, elapsed), _power_table(beta2, elapsed)
    for part in prange(parts):
        first, last = part_range(part, parts, blocks)
        _sparse_range(
            first, last, weights, grad, offsets, exp_avg, exp_avg_sq, ages,
            block_size, per_block, scalars, powers1, powers2, key,
        )  # fmt: skip


def sparse_adamw(
    weights: Tensor, grad: Tensor, selection: Selection, moments: SparseMoments, elapsed: int, step: AdamStep
) -> None:
    layout = selection.layout
    tensors = (weights, grad, selection.offsets, *moments)
    scalars = (_scalars(step, weights.dtype), float(step.beta1), float(step.beta2), elapsed, step.noise_key)
    arguments = (layout.blocks, *tensors, layout.block_size, layout.per_block, *scalars)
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
