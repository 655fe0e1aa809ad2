"""AdamW on all entries or on a selection."""

import triton
import triton.language as tl
from torch import Tensor

from memopt_core.kernels import interface, noise
from memopt_core.kernels.interface import AdamStep, SparseMoments, gradient_limit
from memopt_core.kernels.layout import Selection
from memopt_core.kernels.triton.formats import load, noise_bits, scalar, store
from memopt_core.kernels.triton.runtime import compute_type, launch_tiles, slot_positions, tile_indices

_MAX_AGE = tl.constexpr(interface.MAX_AGE)
_MOMENT_STREAM = tl.constexpr(noise.MOMENT_STREAM)


@triton.jit
def bounded(value: tl.tensor, limit: tl.tensor, REAL: tl.constexpr) -> tl.tensor:
    bound = scalar(limit, REAL)
    return tl.minimum(tl.maximum(value, -bound), bound) + (value - value)  # the second term turns an infinity into NaN


@triton.jit
def _advance_moments(
    grad: tl.tensor,
    exp_avg: tl.tensor,
    exp_avg_sq: tl.tensor,
    valid: tl.tensor,
    correction1: tl.tensor,
    correction2: tl.tensor,
    beta1: tl.tensor,
    beta2: tl.tensor,
    eps: tl.tensor,
    limit: tl.tensor,
    noise: tl.tensor,
    REAL: tl.constexpr,
) -> tl.tensor:
    """Update the moments and return Adam's direction."""
    grad = bounded(grad, limit, REAL)
    first = scalar(beta1, REAL) * load(exp_avg, valid, REAL) + scalar(1 - beta1, REAL) * grad
    second = scalar(beta2, REAL) * load(exp_avg_sq, valid, REAL) + scalar(1 - beta2, REAL) * grad * grad
    store(exp_avg, first, valid, noise)
    store(exp_avg_sq, second, valid, noise >> 16)
    return first / (correction1 * (tl.sqrt(second / correction2) + scalar(eps, REAL)))


@triton.jit(do_not_specialize=["key"])
def _dense(
    weights: tl.tensor,
    grad: tl.tensor,
    exp_avg: tl.tensor,
    exp_avg_sq: tl.tensor,
    numel: tl.tensor,
    lr: tl.float64,
    beta1: tl.float64,
    beta2: tl.float64,
    eps: tl.float64,
    decay: tl.float64,
    key: tl.tensor,
    limit: tl.float64,
    correction1: tl.float64,
    correction2: tl.float64,
    REAL: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    positions = tile_indices(TILE)
    valid = positions < numel
    direction = _advance_moments(
        load(grad + positions, valid, REAL), exp_avg + positions, exp_avg_sq + positions, valid,
        scalar(correction1, REAL), scalar(correction2, REAL), beta1, beta2, eps, limit,
        noise_bits(key ^ _MOMENT_STREAM, positions), REAL,
    )  # fmt: skip
    updated = load(weights + positions, valid, REAL) * scalar(decay, REAL) - scalar(lr, REAL) * direction
    store(weights + positions, updated, valid, noise_bits(key, positions))


def dense_adamw(weights: Tensor, grad: Tensor, exp_avg: Tensor, exp_avg_sq: Tensor, age: int, step: AdamStep) -> None:
    tensors = (weights, grad, exp_avg, exp_avg_sq)
    scalars = (len(weights), *step, gradient_limit(weights.dtype), *step.corrections(age))
    writes = (weights, exp_avg, exp_avg_sq)
    launch_tiles(_dense, len(weights), *tensors, *scalars, REAL=compute_type(weights), writes=writes)


@triton.jit(do_not_specialize=["key"])
def _decay(
    weights: tl.tensor,
    numel: tl.tensor,
    decay: tl.float64,
    key: tl.tensor,
    REAL: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    positions = tile_indices(TILE)
    valid = positions < numel
    decayed = load(weights + positions, valid, REAL) * scalar(decay, REAL)
    store(weights + positions, decayed, valid, noise_bits(key, positions) >> 16)


@triton.jit(do_not_specialize=["key", "elapsed", "count", "per_block"])
def _sparse(
    weights: tl.tensor,
    grad: tl.tensor,
    offsets: tl.tensor,
    exp_avg: tl.tensor,
    exp_avg_sq: tl.tensor,
    ages: tl.tensor,
    count: tl.tensor,
    block_size: tl.tensor,
    per_block: tl.tensor,
    elapsed: tl.tensor,
    lr: tl.float64,
    beta1: tl.float64,
    beta2: tl.float64,
    eps: tl.float64,
    key: tl.tensor,
    limit: tl.float64,
    log_beta1: tl.float64,
    log_beta2: tl.float64,
    DENSE_GRAD: tl.constexpr,
    REAL: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    slots = tile_indices(TILE)
    valid = slots < count
    positions = slot_positions(offsets, slots, valid, block_size, per_block)
    # In fp32, 1 - beta ** age would keep only a few digits for a newcomer.
    age = ((tl.load(ages + slots, mask=valid, other=0).to(tl.int32) & _MAX_AGE) + elapsed).to(tl.float64)
    correction1 = (1 - tl.exp(age * scalar(log_beta1, tl.float64))).to(REAL)
    correction2 = (1 - tl.exp(age * scalar(log_beta2, tl.float64))).to(REAL)
    direction = _advance_moments(
        load(grad + (positions if DENSE_GRAD else slots), valid, REAL), exp_avg + slots, exp_avg_sq + slots,
        valid, correction1, correction2, beta1, beta2, eps, limit,
        noise_bits(key ^ _MOMENT_STREAM, positions), REAL,
    )  # fmt: skip
    updated = load(weights + positions, valid, REAL) - scalar(lr, REAL) * direction
    store(weights + positions, updated, valid, noise_bits(key, positions))


def sparse_adamw(
    weights: Tensor, grad: Tensor, selection: Selection, moments: SparseMoments, elapsed: int, step: AdamStep
) -> None:
    layout, real = selection.layout, compute_type(weights)
    if step.decay != 1:
        launch_tiles(_decay, layout.numel, weights, layout.numel, step.decay, step.noise_key, REAL=real)
    launch_tiles(
        _sparse,
        layout.count,
        *(weights, grad, selection.offsets, *moments),
        *(layout.count, layout.block_size, layout.per_block, elapsed),
        *(step.lr, step.beta1, step.beta2, step.eps, step.noise_key),
        *(gradient_limit(weights.dtype), *step.log_betas()),
        DENSE_GRAD=len(grad) == len(weights),
        REAL=real,
        writes=(weights, moments.exp_avg, moments.exp_avg_sq),
    )


@triton.jit(do_not_specialize=["old_count", "old_per_block", "count", "per_block", "elapsed"])
def _move(
    old_offsets: tl.tensor,
    old_exp_avg: tl.tensor,
    old_exp_avg_sq: tl.tensor,
    old_ages: tl.tensor,
    old_count: tl.tensor,
    old_per_block: tl.tensor,
    offsets: tl.tensor,
    exp_avg: tl.tensor,
    exp_avg_sq: tl.tensor,
    ages: tl.tensor,
    count: tl.tensor,
    per_block: tl.tensor,
    elapsed: tl.tensor,
    HALVINGS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Each new slot looks for its offset among its block's old ones, by binary search."""
    slots = tile_indices(TILE)
    valid = slots < count
    wanted = tl.load(offsets + slots, mask=valid, other=0)
    low = slots // per_block * old_per_block
    high = tl.minimum(low + old_per_block, old_count) - 1
    for _ in range(HALVINGS):
        middle = (low + high) >> 1
        beyond = (low < high) & (tl.load(old_offsets + middle, mask=valid, other=0) < wanted)
        low, high = tl.where(beyond, middle + 1, low), tl.where(beyond, high, middle)
    stays = valid & (tl.load(old_offsets + low, mask=valid, other=0) == wanted)
    age = (tl.load(old_ages + low, mask=stays, other=0).to(tl.int32) & _MAX_AGE) + elapsed
    tl.store(exp_avg + slots, tl.load(old_exp_avg + low, mask=stays, other=0.0), mask=valid)
    tl.store(exp_avg_sq + slots, tl.load(old_exp_avg_sq + low, mask=stays, other=0.0), mask=valid)
    tl.store(ages + slots, tl.where(stays, tl.minimum(age, _MAX_AGE), 0).to(tl.int16), mask=valid)


def move_moments(moments: SparseMoments, old: Selection, new: Selection, elapsed: int) -> SparseMoments:
    moved = SparseMoments(*(field.new_empty(new.layout.count) for field in moments))
    before = (old.offsets, *moments, old.layout.count, old.layout.per_block)
    after = (new.offsets, *moved, new.layout.count, new.layout.per_block)
    launch_tiles(_move, new.layout.count, *before, *after, elapsed, HALVINGS=old.layout.per_block.bit_length())
    return moved
