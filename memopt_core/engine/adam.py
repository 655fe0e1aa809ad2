"""AdamW's state and updates: for the parameters that a method leaves dense, and for methods built on Adam."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from memopt_core.kernels.jobs import AdamJob, AdamStep
from memopt_core.state import Buffer, Declaration, flat
from memopt_core.state.member import Member, Members

MOMENTS = ("exp_avg", "exp_avg_sq")


def declare_moments(shape: tuple[int, ...], dtype: torch.dtype, **sharding: Any) -> Declaration:
    return dict.fromkeys(MOMENTS, Buffer(shape, dtype, **sharding))


def declare_dense(member: Member[Any], dtype: torch.dtype | None = None) -> Declaration:
    dtype = dtype or member.options.moment_dtype(member.param.dtype)
    return declare_moments(tuple(member.weights.shape), dtype, shard_axis=0)


def adam_step(member: Member[Any], lr_scale: float = 1.0) -> AdamStep:
    options = member.options
    return member.adam_step(options.lr * lr_scale, options.betas, options.eps)


def adam_job(member: Member[Any], grad: Tensor, age: int, step: AdamStep, **selection: Any) -> AdamJob:
    """Describe an update of the member's weights, `exp_avg` and `exp_avg_sq`. `selection` goes to `AdamJob`."""
    return AdamJob(member.weights, grad, member.state["exp_avg"], member.state["exp_avg_sq"], age, step, **selection)


def run_adamw(members: Members, job_of: Callable[[Member[Any]], AdamJob]) -> None:
    """Run each member's job. Like ones share a launch, whatever their groups."""
    alike: dict[tuple[Any, ...], list[AdamJob]] = defaultdict(list)
    for member in members:
        weights, grad = (job := job_of(member)).weights, job.grad
        if weights.is_contiguous() and grad.is_contiguous():
            key = member.kernels, type(job.where), weights.device, weights.dtype, grad.dtype, job.exp_avg.dtype
            alike[key].append(job)
        else:  # at once, so that only one copy is alive
            with member.flat_weights() as entries:
                member.kernels.adamw_many([job._replace(weights=entries, grad=flat(grad))])
    for (kernels, *_), jobs in alike.items():
        kernels.adamw_many(jobs)


def dense_job(member: Member[Any]) -> AdamJob:
    return adam_job(
        member, member.grad, member.steps_taken, member.adam_step(*member.options.dense_adam), guard=member.guard
    )
