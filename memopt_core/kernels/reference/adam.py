"""Adam's updates: AdamW on all entries, on a selection or on some columns, and AdaHessian with its probe."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from memopt_core.kernels.interface import MAX_AGE, Curvature, SparseMoments, compute_dtype
from memopt_core.kernels.jobs import AdamJob, AdamStep, decays
from memopt_core.kernels.layout import BlockSelection, ColumnLayout, chunks
from memopt_core.kernels.noise import MOMENT_STREAM
from memopt_core.kernels.reference.columns import add_to_columns, selected_columns, slot_positions
from memopt_core.kernels.reference.rounding import bounded, noise_bits, rounded


def _advance_moments(
    grad: Tensor,
    exp_avg: Tensor,
    exp_avg_sq: Tensor,
    corrections: tuple[Tensor, Tensor] | tuple[float, float],
    step: AdamStep,
    where: Tensor | slice,
) -> Tensor:
    """Update the moments in place and return Adam's direction."""
    grad = bounded(grad)
    first = step.beta1 * exp_avg.to(grad.dtype) + (1 - step.beta1) * grad
    second = step.beta2 * exp_avg_sq.to(grad.dtype) + (1 - step.beta2) * grad * grad
    key = step.noise_key ^ MOMENT_STREAM
    exp_avg.copy_(rounded(first, exp_avg.dtype, key, where))
    exp_avg_sq.copy_(rounded(second, exp_avg_sq.dtype, key, where, high=True))
    return first / corrections[0] / ((second / corrections[1]).sqrt() + step.eps)


def _dense_adamw(job: AdamJob, weights: Tensor, grad: Tensor, exp_avg: Tensor, exp_avg_sq: Tensor) -> None:
    step, dtype = job.step, compute_dtype(weights.dtype)
    for part in chunks(len(weights), beside=weights):
        direction = _advance_moments(
            grad[part].to(dtype), exp_avg[part], exp_avg_sq[part], step.corrections(job.age), step, part
        )
        updated = weights[part].to(dtype) * step.decay - step.lr * direction
        weights[part] = rounded(updated, weights.dtype, step.noise_key, part)


def _sparse_adamw(job: AdamJob, selection: BlockSelection, weights: Tensor, grad: Tensor, *moments: Tensor) -> None:
    assert job.ages is not None
    step = job.step
    dtype, (decay, selected_decay) = compute_dtype(weights.dtype), decays(step, selection)
    if decay != 1:
        for part in chunks(len(weights), beside=weights):
            decayed = weights[part].to(dtype) * decay
            weights[part] = rounded(decayed, weights.dtype, step.noise_key, part, high=True)
    log_beta1, log_beta2 = step.log_betas()
    for slots in chunks(selection.layout.count, beside=weights):
        positions = selection.positions(slots.start, slots.stop)
        ages = (job.ages[slots].int() & MAX_AGE).to(dtype) + job.age
        direction = _advance_moments(
            grad[slots if job.is_compact else positions].to(dtype),
            moments[0][slots],
            moments[1][slots],
            (-torch.expm1(ages * log_beta1), -torch.expm1(ages * log_beta2)),
            step,
            positions,
        )
        updated = weights[positions].to(dtype) * selected_decay - step.lr * direction
        weights[positions] = rounded(updated, weights.dtype, step.noise_key, positions)


def _column_adamw(job: AdamJob, layout: ColumnLayout, weights: Tensor, grad: Tensor, *moments: Tensor) -> None:
    step, thin = job.step, grad if job.is_compact else selected_columns(grad, layout).view(-1)
    where = slot_positions(layout, slice(0, layout.count))[0] + layout.origin
    thin, corrections = thin.to(compute_dtype(weights.dtype)), step.corrections(job.age)
    direction = _advance_moments(thin, moments[0], moments[1], corrections, step, where)
    add_to_columns(weights, layout, direction, step.lr, step.decay, step.noise_key)


def adamw_many(jobs: Sequence[AdamJob]) -> None:
    for job in jobs:
        weights, grad, *moments = (tensor.detach().view(-1) for tensor in job[:4])
        if isinstance(job.where, ColumnLayout):
            _column_adamw(job, job.where, weights, grad, *moments)
        elif job.where is not None:
            _sparse_adamw(job, job.where, weights, grad, *moments)
        elif job.guard is None:
            _dense_adamw(job, weights, grad, *moments)
        else:
            before = [(each, each.clone()) for each in (weights, *moments)]
            _dense_adamw(job, weights, grad, *moments)
            for tensor, earlier in before:
                tensor.copy_(tensor.where(job.guard.isfinite(), earlier))


def move_moments(moments: SparseMoments, old: BlockSelection, new: BlockSelection, elapsed: int) -> SparseMoments:
    moved = SparseMoments(*(field.new_empty(new.layout.count) for field in moments))
    for blocks in chunks(new.layout.blocks, max(old.layout.per_block, new.layout.per_block), beside=new.offsets):
        first_old = blocks.start * old.layout.per_block
        slots = slice(blocks.start * new.layout.per_block, blocks.stop * new.layout.per_block)
        before = old.positions(first_old, blocks.stop * old.layout.per_block)
        after = new.positions(slots.start, slots.stop)
        found = torch.searchsorted(before, after).clamp(max=len(before) - 1)
        stays, source = before[found] == after, found + first_old
        ages = ((moments.ages[source].long() & MAX_AGE) + elapsed).clamp(max=MAX_AGE)
        moved.exp_avg[slots] = moments.exp_avg[source].where(stays, 0)
        moved.exp_avg_sq[slots] = moments.exp_avg_sq[source].where(stays, 0)
        moved.ages[slots] = ages.where(stays, 0).to(torch.int16)
    return moved


def fill_signs(out: Tensor, key: int) -> None:
    for part in chunks(len(out), beside=out):
        out[part] = 1 - 2 * (noise_bits(key, torch.arange(part.start, part.stop, device=out.device)) >> 31)


def hessian_update(
    weights: Tensor, grad: Tensor, exp_avg: Tensor, curvature: Curvature, age: int, step: AdamStep
) -> None:
    run, dtype = curvature.run, exp_avg.dtype
    correction1 = step.corrections(age)[0]
    for runs in chunks(len(curvature.exp_avg_sq), run, beside=weights):
        part = slice(runs.start * run, min(runs.stop * run, len(weights)))
        size, second = part.stop - part.start, curvature.exp_avg_sq[runs]
        if curvature.estimate is not None:
            sums = functional.pad(curvature.estimate[part].abs(), (0, -size % run)).view(-1, run).sum(1)
            means = sums / (size - run * torch.arange(len(sums), device=sums.device)).clamp(max=run)
            second.mul_(step.beta2).add_(bounded(means).square(), alpha=1 - step.beta2)
        denominators = (second / step.corrections(curvature.estimates)[1]) ** (curvature.power / 2) + step.eps
        first = exp_avg[part].mul_(step.beta1).add_(bounded(grad[part].to(dtype)), alpha=1 - step.beta1)
        direction = first / (correction1 * denominators.repeat_interleave(run)[:size])
        updated = weights[part].to(dtype) * step.decay - step.lr * direction
        weights[part] = rounded(updated, weights.dtype, step.noise_key, part)
