"""AdamW on all entries or on a selection."""

from collections.abc import Sequence

import torch
from torch import Tensor

from memopt_core.kernels.interface import MAX_AGE, SparseMoments, compute_dtype
from memopt_core.kernels.jobs import AdamJob, AdamStep, decays
from memopt_core.kernels.layout import BlockSelection, ColumnLayout
from memopt_core.kernels.noise import MOMENT_STREAM
from memopt_core.kernels.reference.chunks import chunks
from memopt_core.kernels.reference.columns import add_to_columns, selected_columns, slot_positions
from memopt_core.kernels.reference.rounding import bounded, rounded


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


def dense_adamw(weights: Tensor, grad: Tensor, exp_avg: Tensor, exp_avg_sq: Tensor, age: int, step: AdamStep) -> None:
    dtype = compute_dtype(weights.dtype)
    for part in chunks(len(weights), beside=weights):
        direction = _advance_moments(
            grad[part].to(dtype), exp_avg[part], exp_avg_sq[part], step.corrections(age), step, part
        )
        updated = weights[part].to(dtype) * step.decay - step.lr * direction
        weights[part] = rounded(updated, weights.dtype, step.noise_key, part)


def sparse_adamw(
    weights: Tensor, grad: Tensor, selection: BlockSelection, moments: SparseMoments, elapsed: int, step: AdamStep
) -> None:
    dtype, (decay, selected_decay) = compute_dtype(weights.dtype), decays(step, selection)
    if decay != 1:
        for part in chunks(len(weights), beside=weights):
            decayed = weights[part].to(dtype) * decay
            weights[part] = rounded(decayed, weights.dtype, step.noise_key, part, high=True)
    log_beta1, log_beta2 = step.log_betas()
    for slots in chunks(selection.layout.count, beside=weights):
        positions = selection.positions(slots.start, slots.stop)
        ages = (moments.ages[slots].int() & MAX_AGE).to(dtype) + elapsed
        direction = _advance_moments(
            grad[positions if len(grad) == len(weights) else slots].to(dtype),
            moments.exp_avg[slots],
            moments.exp_avg_sq[slots],
            (-torch.expm1(ages * log_beta1), -torch.expm1(ages * log_beta2)),
            step,
            positions,
        )
        updated = weights[positions].to(dtype) * selected_decay - step.lr * direction
        weights[positions] = rounded(updated, weights.dtype, step.noise_key, positions)


def _column_adamw(job: AdamJob, layout: ColumnLayout, weights: Tensor, grad: Tensor, *moments: Tensor) -> None:
    step, thin = job.step, selected_columns(grad, layout).view(-1) if job.has_dense_grad else grad
    where = slot_positions(layout, slice(0, layout.count))[0] + layout.origin
    thin, corrections = thin.to(compute_dtype(weights.dtype)), step.corrections(job.age)
    direction = _advance_moments(thin, moments[0], moments[1], corrections, step, where)
    add_to_columns(weights, layout, direction, step.lr, step.decay, step.noise_key)


def adamw_many(jobs: Sequence[AdamJob]) -> None:
    for job in jobs:
        weights, grad, *moments = (tensor.detach().view(-1) for tensor in job[:4])
        if isinstance(job.where, ColumnLayout):
            _column_adamw(job, job.where, weights, grad, *moments)
        elif job.where is not None and job.ages is not None:
            sparse_adamw(weights, grad, job.where, SparseMoments(moments[0], moments[1], job.ages), job.age, job.step)
        else:
            dense_adamw(weights, grad, moments[0], moments[1], job.age, job.step)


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
