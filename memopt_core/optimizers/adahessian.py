"""AdaHessian: Adam with the Hessian's diagonal for the squared gradient. Yao and others, arXiv 2006.00719."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch.nn import functional

from memopt_core.engine.adam import adam_step
from memopt_core.engine.method import Parts
from memopt_core.engine.optimizer import MemoptOptimizer
from memopt_core.gradients.probed import ProbedStore
from memopt_core.kernels.interface import Curvature
from memopt_core.kernels.reference.rounding import bounded
from memopt_core.options import AdamOptions, Group, option
from memopt_core.state import Buffer, Declaration, Scalar, flat
from memopt_core.state.member import Member

_FLOOR = 10.0


@dataclass(frozen=True)
class AdaHessianOptions(AdamOptions):
    lr: float = option(0.03, "Learning rate; AdamW's is far too low", at_least=0)
    block_length: int = option(1, "Consecutive entries of a matrix that share one curvature", at_least=1, fixed=True)
    hessian_power: float = option(1.0, "Exponent of the curvature; 0 gives momentum SGD", at_least=0, at_most=1)
    hessian_interval: int = option(1, "Steps between estimates of the curvature", at_least=1)
    min_curvature: float | None = option(
        None,
        f"Keeps the curvature above this multiple of the gradient; None is 0, or {_FLOOR:g} with an interval",
        by_name=_FLOOR,
        at_least=0,
    )

    @classmethod
    def resolved(cls, group: Group) -> Group:
        floor = group["min_curvature"]
        return group | {"min_curvature": _FLOOR * (group["hessian_interval"] > 1) if floor is None else floor}


HessianMember = Member[AdaHessianOptions]


def _run_length(member: HessianMember) -> int:
    shape = member.param.shape
    return max(1, min(member.options.block_length, shape.numel()) if len(shape) == 2 else math.prod(shape[2:]))


def _estimates_next(member: HessianMember) -> bool:
    return member.steps_taken % member.options.hessian_interval == 0


def _raise_to_floor(member: HessianMember) -> None:
    """Bound the step by `lr / min_curvature`, where an estimate has found little curvature or has missed a rare row."""
    if not (floor := AdaHessianOptions.resolved(member.group)["min_curvature"]):
        return
    moment, length, sizes = member.state["exp_avg_sq"], _run_length(member), flat(member.grad).abs()
    largest = functional.pad(sizes, (0, -len(sizes) % length)).view(-1, length).amax(1).to(moment)
    weight = 1 - member.options.betas[1] ** member.state["estimates"]
    moment.clamp_(min=bounded(largest * floor).square() * weight)


class AdaHessian(MemoptOptimizer[AdaHessianOptions]):
    """Adam with the Hessian's diagonal as its curvature. Call `optimizer.backward(loss)`, not `loss.backward()`.

    Args:
        params: Parameters, `(name, parameter)` pairs or groups.
        lr: The learning rate, which is about 30 times AdamW's.
        **options: Any of the method's options, which `memopt list` and its page describe.
    """

    method = "adahessian"
    schema = AdaHessianOptions
    parts = Parts(partial(ProbedStore, estimates_next=_estimates_next))
    store: ProbedStore
    averageable_state = True

    def declare(self, member: HessianMember) -> Declaration:
        moment, runs = member.like_weights(), -(-member.param.numel() // _run_length(member))
        estimates = Scalar(at_most=member.steps_taken)
        return {"exp_avg": moment, "exp_avg_sq": Buffer((runs,), moment.dtype), "estimates": estimates}

    def update(self, bucket: Sequence[HessianMember]) -> None:
        for member in bucket:
            state, options, estimate = member.state, member.options, None
            if (state["step"] - 1) % options.hessian_interval == 0:
                estimate = self.store.estimate_of(member.param).view(-1)
                state["estimates"] += 1
            _raise_to_floor(member)
            curvature = Curvature(
                state["exp_avg_sq"], estimate, _run_length(member), state["estimates"], options.hessian_power
            )
            moment, step = state["exp_avg"].view(-1), adam_step(member)
            with member.flat_weights() as weights:
                member.kernels.hessian_update(weights, flat(member.grad), moment, curvature, state["step"], step)

    def step(
        self, closure: Callable[[], Any] | Sequence[Any] | None = None, gradsH: Sequence[Any] | None = None
    ) -> Any:
        """Take one step. `gradsH`, which may come first as in the authors' code, holds gradients with their graphs."""
        if closure is not None and not callable(closure):
            closure, gradsH = None, closure
        if gradsH is not None:
            grads, params = list(gradsH), [member.param for member in self.members()]
            params = params if len(grads) == len(params) else [param for param in params if param.requires_grad]
            if len(grads) != len(params):
                raise ValueError(f"gradsH has {len(grads)} gradients for {len(params)} trainable parameters.")
            pairs = zip(params, grads, strict=True)
            self.store.take_graphs({param: grad for param, grad in pairs if torch.is_tensor(grad)})
        return self._run_step(closure)
