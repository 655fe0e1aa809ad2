"""AdamW's state and updates: for the parameters that a method leaves dense, and for methods built on Adam."""

from collections import defaultdict
from typing import Any

import torch

from memopt_core.kernels.jobs import AdamJob, AdamStep
from memopt_core.state import Buffer, Declaration, flat
from memopt_core.state.member import Member

MOMENTS = ("exp_avg", "exp_avg_sq")


def declare_moments(shape: tuple[int, ...], dtype: torch.dtype, **sharding: Any) -> Declaration:
    return dict.fromkeys(MOMENTS, Buffer(shape, dtype, **sharding))


def declare_dense(member: Member[Any], dtype: torch.dtype | None = None) -> Declaration:
    dtype = dtype or member.options.moment_dtype(member.param.dtype)
    return declare_moments(tuple(member.weights.shape), dtype, shard_axis=0)


def adam_step(member: Member[Any], lr_scale: float = 1.0) -> AdamStep:
    options = member.options
    return member.adam_step(options.lr * lr_scale, options.betas, options.eps)


class Launches:
    """Queues AdamW updates until the step's last bucket, so that like ones share a launch whatever their groups."""

    is_optimizer_state = False

    def __init__(self) -> None:
        self._waiting: dict[tuple[Any, ...], list[AdamJob]] = defaultdict(list)

    def add(self, member: Member[Any], grad: torch.Tensor, age: int, step: AdamStep, **selection: Any) -> None:
        """Queue an update of the member's weights, `exp_avg` and `exp_avg_sq`. `selection` goes to `AdamJob`."""
        weights, state = member.weights, member.state
        job = AdamJob(weights, grad, state["exp_avg"], state["exp_avg_sq"], age, step, **selection)
        if weights.is_contiguous() and grad.is_contiguous():
            alike = member.kernels, type(job.where), weights.device, weights.dtype, grad.dtype, job.exp_avg.dtype
            self._waiting[alike].append(job)
        else:  # at once, so that only one copy is alive
            with member.flat_weights() as entries:
                member.kernels.adamw_many([job._replace(weights=entries, grad=flat(grad))])

    def add_dense(self, member: Member[Any]) -> None:
        self.add(member, member.grad, member.state["step"], member.adam_step(*member.options.dense_adam))

    def run(self) -> None:
        while self._waiting:
            (kernels, *_), jobs = self._waiting.popitem()
            kernels.adamw_many(jobs)
