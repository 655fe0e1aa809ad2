"""Adam's updates: AdamW on all entries, on a selection or on some columns, and AdaHessian with its probe."""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from memopt_core.kernels import interface, noise
from memopt_core.kernels import jobs as job_table
from memopt_core.kernels.interface import Curvature, SparseMoments, gradient_limit
from memopt_core.kernels.jobs import AdamJob, AdamStep, decays, written_by
from memopt_core.kernels.layout import BlockSelection
from memopt_core.kernels.triton.formats import load, noise_bits, scalar, store
from memopt_core.kernels.triton.runtime import (
    TILE,
    address,
    compute_type,
    launch,
    launch_jobs,
    launch_tiles,
    own_job,
    real,
    slot_positions,
    tile_indices,
    type_of,
)

_MAX_AGE = tl.constexpr(interface.MAX_AGE)
_MOMENT_STREAM = tl.constexpr(noise.MOMENT_STREAM)
_INDICES = tl.constexpr(job_table.INDICES)
_AGES = tl.constexpr(job_table.AGES)
_NUMEL = tl.constexpr(job_table.NUMEL)
_COUNT = tl.constexpr(job_table.COUNT)
_IS_DENSE_GRAD = tl.constexpr(job_table.IS_DENSE_GRAD)
_KEY = tl.constexpr(job_table.KEY)
_BLOCK_SIZE = tl.constexpr(job_table.BLOCK_SIZE)
_PER_BLOCK = tl.constexpr(job_table.PER_BLOCK)
_WIDTH = tl.constexpr(job_table.WIDTH)
_CHOSEN = tl.constexpr(job_table.CHOSEN)
_INNER = tl.constexpr(job_table.INNER)
_FIRST_COLUMN = tl.constexpr(job_table.FIRST_COLUMN)
_ORIGIN = tl.constexpr(job_table.ORIGIN)
_GUARD = tl.constexpr(job_table.GUARD)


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
    row: tl.tensor,
    noise: tl.tensor,
    REAL: tl.constexpr,
) -> tl.tensor:
    """Update the moments and return Adam's direction."""
    limit = real(row, 5, REAL)
    grad = tl.minimum(tl.maximum(grad, -limit), limit) + (grad - grad)
    first = real(row, 0, REAL) * load(exp_avg, valid, REAL) + real(row, 1, REAL) * grad
    second = real(row, 2, REAL) * load(exp_avg_sq, valid, REAL) + real(row, 3, REAL) * grad * grad
    store(exp_avg, first, valid, noise)
    store(exp_avg_sq, second, valid, noise >> 16)
    return first / (correction1 * (tl.sqrt(second / correction2) + real(row, 4, REAL)))


@triton.jit
def _update_at(
    row: tl.tensor,
    positions: tl.tensor,
    grad_positions: tl.tensor,
    slots: tl.tensor,
    noisy: tl.tensor,
    valid: tl.tensor,
    correction1: tl.tensor,
    correction2: tl.tensor,
    decay: tl.tensor,
    WEIGHTS: tl.constexpr,
    GRAD: tl.constexpr,
    MOMENTS: tl.constexpr,
    REAL: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> tl.tensor:
    key, weights = tl.load(row + _KEY).to(tl.int32), address(row, 0, WEIGHTS, ALIGNED) + positions
    direction = _advance_moments(
        load(address(row, 1, GRAD, ALIGNED) + grad_positions, valid, REAL),
        address(row, 2, MOMENTS, ALIGNED) + slots, address(row, 3, MOMENTS, ALIGNED) + slots,
        valid, correction1, correction2, row, noise_bits(key ^ _MOMENT_STREAM, noisy), REAL,
    )  # fmt: skip
    store(weights, load(weights, valid, REAL) * decay - real(row, 6, REAL) * direction, valid, noise_bits(key, noisy))
    return direction


@triton.jit(do_not_specialize=["jobs"])
def _dense(
    table: tl.tensor,
    jobs: tl.tensor,
    WEIGHTS: tl.constexpr,
    GRAD: tl.constexpr,
    MOMENTS: tl.constexpr,
    REAL: tl.constexpr,
    ALIGNED: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    row, start = own_job(table, jobs, TILE)
    guard = tl.load(address(row, _GUARD, REAL, False), mask=tl.load(row + _GUARD) != 0, other=0.0)
    if guard - guard != 0:
        return
    slots, count = start + tl.arange(0, TILE), tl.load(row + _COUNT)
    correction1, correction2, decay = real(row, 8, REAL), real(row, 9, REAL), real(row, 7, REAL)
    if start + TILE <= count:  # with a mask that is known to be full, loads and stores are wide
        _update_at(
            row, slots, slots, slots, slots, tl.full((TILE,), 1, tl.int1), correction1, correction2, decay,
            WEIGHTS, GRAD, MOMENTS, REAL, ALIGNED,
        )  # fmt: skip
    else:
        _update_at(
            row, slots, slots, slots, slots, slots < count, correction1, correction2, decay,
            WEIGHTS, GRAD, MOMENTS, REAL, ALIGNED,
        )  # fmt: skip


@triton.jit
def _decay_at(
    row: tl.tensor, weights: tl.tensor, positions: tl.tensor, valid: tl.tensor, REAL: tl.constexpr
) -> tl.tensor:
    decayed = load(weights + positions, valid, REAL) * real(row, 7, REAL)
    store(weights + positions, decayed, valid, noise_bits(tl.load(row + _KEY).to(tl.int32), positions) >> 16)
    return decayed


@triton.jit(do_not_specialize=["jobs"])
def _decay(
    table: tl.tensor,
    jobs: tl.tensor,
    WEIGHTS: tl.constexpr,
    REAL: tl.constexpr,
    ALIGNED: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    row, start = own_job(table, jobs, TILE)
    positions, numel, weights = start + tl.arange(0, TILE), tl.load(row + _NUMEL), address(row, 0, WEIGHTS, ALIGNED)
    if start + TILE <= numel:
        _decay_at(row, weights, positions, tl.full((TILE,), 1, tl.int1), REAL)
    else:
        _decay_at(row, weights, positions, positions < numel, REAL)


@triton.jit(do_not_specialize=["jobs"])
def _sparse(
    table: tl.tensor,
    jobs: tl.tensor,
    WEIGHTS: tl.constexpr,
    GRAD: tl.constexpr,
    MOMENTS: tl.constexpr,
    REAL: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    row, start = own_job(table, jobs, TILE)
    slots = start + tl.arange(0, TILE)
    valid, offsets = slots < tl.load(row + _COUNT), address(row, _INDICES, tl.int16, False)
    positions = slot_positions(offsets, slots, valid, tl.load(row + _BLOCK_SIZE), tl.load(row + _PER_BLOCK))
    # In fp32, 1 - beta ** age would keep only a few digits for a newcomer.
    ages = tl.load(address(row, _AGES, tl.int16, False) + slots, mask=valid, other=0).to(tl.int32) & _MAX_AGE
    age = ages.to(tl.float64) + real(row, 10, tl.float64)
    correction1 = (1 - tl.exp(age * real(row, 8, tl.float64))).to(REAL)
    correction2 = (1 - tl.exp(age * real(row, 9, tl.float64))).to(REAL)
    _update_at(
        row, positions, tl.where(tl.load(row + _IS_DENSE_GRAD) != 0, positions, slots), slots, positions, valid,
        correction1, correction2, real(row, 11, REAL), WEIGHTS, GRAD, MOMENTS, REAL, False,
    )  # fmt: skip


@triton.jit(do_not_specialize=["jobs"])
def _columns(
    table: tl.tensor,
    jobs: tl.tensor,
    WEIGHTS: tl.constexpr,
    GRAD: tl.constexpr,
    MOMENTS: tl.constexpr,
    REAL: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    row, start = own_job(table, jobs, TILE)
    width, chosen, inner = tl.load(row + _WIDTH), tl.load(row + _CHOSEN), tl.load(row + _INNER)
    slots = start + tl.arange(0, TILE)
    valid = slots < tl.load(row + _COUNT)
    # One 64-bit division for the tile, and 32-bit ones for its entries.
    line, length = start // (chosen * inner), (chosen * inner).to(tl.uint32)
    within = (start - line * chosen * inner).to(tl.uint32) + tl.arange(0, TILE).to(tl.uint32)
    place, depth = within % length // inner.to(tl.uint32), within % inner.to(tl.uint32)
    column = tl.load(address(row, _INDICES, tl.int32, False) + place.to(tl.int32)) - tl.load(row + _FIRST_COLUMN)
    positions = ((line + (within // length).to(tl.int64)) * width + column) * inner + depth.to(tl.int64)
    _update_at(
        row, positions, tl.where(tl.load(row + _IS_DENSE_GRAD) != 0, positions, slots), slots,
        positions + tl.load(row + _ORIGIN), valid & (column >= 0) & (column < width),
        real(row, 8, REAL), real(row, 9, REAL), real(row, 7, REAL), WEIGHTS, GRAD, MOMENTS, REAL, False,
    )  # fmt: skip


def adamw_many(jobs: Sequence[AdamJob]) -> None:
    first, writes = jobs[0], written_by(jobs)
    dtypes = {"WEIGHTS": type_of(first.weights), "REAL": compute_type(first.weights)}
    more = {"GRAD": type_of(first.grad), "MOMENTS": type_of(first.exp_avg)}
    if first.where is None:
        launch_jobs(_dense, jobs, job_table.COUNT, aligned=4, writes=writes, **dtypes, **more)
    elif isinstance(first.where, BlockSelection):
        decaying = [job for job in jobs if decays(job.step, job.where)[0] != 1]
        launch_jobs(_decay, decaying, job_table.NUMEL, aligned=1, **dtypes)
        launch_jobs(_sparse, jobs, job_table.COUNT, writes=writes, **dtypes, **more)
    else:
        launch_jobs(_columns, jobs, job_table.COUNT, writes=writes, **dtypes, **more)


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


def move_moments(moments: SparseMoments, old: BlockSelection, new: BlockSelection, elapsed: int) -> SparseMoments:
    moved = SparseMoments(*(field.new_empty(new.layout.count) for field in moments))
    before = (old.offsets, *moments, old.layout.count, old.layout.per_block)
    after = (new.offsets, *moved, new.layout.count, new.layout.per_block)
    launch_tiles(_move, new.layout.count, *before, *after, elapsed, HALVINGS=old.layout.per_block.bit_length())
    return moved


@triton.jit(do_not_specialize=["key"])
def _signs(out: tl.tensor, numel: tl.tensor, key: tl.tensor, TILE: tl.constexpr) -> None:
    positions = tile_indices(TILE)
    bits = noise_bits(key, positions)
    store(out + positions, tl.where(bits >> 31 == 1, -1.0, 1.0), positions < numel, bits * 0)


def fill_signs(out: Tensor, key: int) -> None:
    launch_tiles(_signs, len(out), out, len(out), key, writes=(out,))


@triton.jit(do_not_specialize=["key"])
def _hessian_update(
    weights: tl.tensor, grad: tl.tensor, exp_avg: tl.tensor, exp_avg_sq: tl.tensor, estimate: tl.tensor,
    numel: tl.tensor, run: tl.tensor,
    lr: tl.float64, beta1: tl.float64, beta2: tl.float64, eps: tl.float64, decay: tl.float64,
    key: tl.tensor, limit: tl.float64, correction1: tl.float64, correction2: tl.float64,
    POWER: tl.constexpr, REAL: tl.constexpr, RUNS: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    runs = tile_indices(RUNS)[:, None]
    sizes = tl.minimum(numel - runs * run, run)
    second = load(exp_avg_sq + runs, sizes > 0, REAL)
    if estimate is not None:
        sums = tl.zeros((RUNS, WIDTH), REAL)
        for start in range(0, run, WIDTH):
            places = start + tl.arange(0, WIDTH)[None, :]
            sums += tl.abs(load(estimate + runs * run + places, places < sizes, REAL))
        mean = bounded(tl.sum(sums, 1, keep_dims=True) / tl.maximum(sizes, 1).to(REAL), limit, REAL)
        second = scalar(beta2, REAL) * second + scalar(1 - beta2, REAL) * mean * mean
        tl.debug_barrier()  # several warps may hold one run, and all must have read its old value
        tl.store(exp_avg_sq + runs, second, mask=sizes > 0)
    root = tl.sqrt(second / scalar(correction2, REAL))
    if POWER == 0:
        root = tl.full((RUNS, 1), 1, REAL)
    elif POWER != 1:
        root = tl.exp(tl.log(root) * scalar(POWER, REAL))
    denominator = scalar(correction1, REAL) * (root + scalar(eps, REAL))
    for start in range(0, run, WIDTH):
        places = start + tl.arange(0, WIDTH)[None, :]
        positions, valid = runs * run + places, places < sizes
        value = bounded(load(grad + positions, valid, REAL), limit, REAL)
        first = scalar(beta1, REAL) * load(exp_avg + positions, valid, REAL) + scalar(1 - beta1, REAL) * value
        tl.store(exp_avg + positions, first, mask=valid)
        updated = load(weights + positions, valid, REAL) * scalar(decay, REAL) - scalar(lr, REAL) * (
            first / denominator
        )
        store(weights + positions, updated, valid, noise_bits(key, positions))


def hessian_update(
    weights: Tensor, grad: Tensor, exp_avg: Tensor, curvature: Curvature, age: int, step: AdamStep
) -> None:
    width = min(TILE, triton.next_power_of_2(curvature.run))
    launch(
        _hessian_update,
        triton.cdiv(len(curvature.exp_avg_sq), TILE // width),
        *(weights, grad, exp_avg, curvature.exp_avg_sq, curvature.estimate, len(weights), curvature.run),
        *(*step, gradient_limit(weights.dtype), step.corrections(age)[0], step.corrections(curvature.estimates)[1]),
        POWER=curvature.power,
        REAL=compute_type(weights),
        RUNS=TILE // width,
        WIDTH=width,
        writes=(weights, exp_avg, curvature.exp_avg_sq),
    )
