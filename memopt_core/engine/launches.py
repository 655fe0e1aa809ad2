"""AdamW updates wait here until the step's last bucket, so that like ones share a launch whatever their groups."""

from collections import defaultdict
from typing import Any

from torch import Tensor

from memopt_core.kernels.interface import AdamStep
from memopt_core.kernels.jobs import AdamJob
from memopt_core.state import flat, write_back
from memopt_core.state.member import Member


class Launches:
    is_optimizer_state = False

    def __init__(self) -> None:
        self._waiting: dict[tuple[Any, ...], list[AdamJob]] = defaultdict(list)

    def add(
        self, member: Member[Any], grad: Tensor, age: int, step: AdamStep, where: Any = None, ages: Tensor | None = None
    ) -> None:
        """The moments are the member's `exp_avg` and `exp_avg_sq`."""
        weights, first, second = member.weights, member.state["exp_avg"], member.state["exp_avg_sq"]
        if weights.is_contiguous() and grad.is_contiguous():
            alike = member.kernels, type(where), weights.device, weights.dtype, grad.dtype, first.dtype
            self._waiting[alike].append(AdamJob(weights, grad, first, second, age, step, where, ages))
        else:  # at once, so that only one copy is alive
            entries = flat(weights)
            member.kernels.adamw_many([AdamJob(entries, flat(grad), first, second, age, step, where, ages)])
            write_back(weights, entries)

    def add_dense(self, member: Member[Any]) -> None:
        self.add(member, member.grad, member.state["step"], member.adam_step(*member.options.dense_adam))

    def run(self) -> None:
        while self._waiting:
            (kernels, *_), jobs = self._waiting.popitem()
            kernels.adamw_many(jobs)
