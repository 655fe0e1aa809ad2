"""AdaHessian: Adam with the Hessian's diagonal for the squared gradient. Yao and others, arXiv 2006.00719."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from memopt_core.dense import AdamOptions, adam_step
from memopt_core.hessian.optimizer import ProbingOptimizer
from memopt_core.kernels.interface import Curvature, compute_dtype
from memopt_core.member import Member
from memopt_core.options import option
from memopt_core.state import Buffer, Declaration, State, flat, write_back


@dataclass(frozen=True)
class AdaHessianOptions(AdamOptions):
    block_length: int = option(1, "Consecutive entries of a matrix that share one curvature", at_least=1)
    hessian_power: float = option(1.0, "Exponent of the curvature; 0 gives momentum SGD", at_least=0, at_most=1)
    hessian_interval: int = option(1, "Steps between estimates of the curvature", at_least=1)


HessianMember = Member[AdaHessianOptions]


def _run_length(member: HessianMember) -> int:
    shape = member.param.shape
    return max(1, min(member.options.block_length, shape.numel()) if len(shape) == 2 else math.prod(shape[2:]))


class AdaHessian(ProbingOptimizer[AdaHessianOptions]):
    """Call `optimizer.backward(loss)` in place of `loss.backward()`."""

    method = "adahessian"
    schema = AdaHessianOptions
    averageable_state = True

    def _estimates_next(self, member: HessianMember) -> bool:
        return member.steps_taken % member.options.hessian_interval == 0

    def _declare(self, member: HessianMember) -> Declaration:
        param, dtype = member.param, compute_dtype(member.param.dtype)
        runs = -(-param.numel() // _run_length(member))
        return {"exp_avg": Buffer(tuple(param.shape), dtype), "exp_avg_sq": Buffer((runs,), dtype)}

    def _new_state(self, member: HessianMember) -> State:
        return super()._new_state(member) | {"estimates": 0}

    def _update(self, members: Sequence[HessianMember]) -> None:
        for member in members:
            state, options, weights = member.state, member.options, flat(member.param)
            estimate = None
            if (state["step"] - 1) % options.hessian_interval == 0:
                estimate = self._estimate_of(member.param).view(-1)
                state["estimates"] += 1
            curvature = Curvature(
                state["exp_avg_sq"], estimate, _run_length(member), state["estimates"], options.hessian_power
            )
            moment, step = state["exp_avg"].view(-1), adam_step(member)
            self._kernels(member).hessian_update(weights, flat(member.grad), moment, curvature, state["step"], step)
            write_back(member.param, weights)
