"""Lion: steps by the sign of a blend of momentum and gradient. Chen and others, arXiv 2302.06675."""

from dataclasses import dataclass

from memopt_core import MemoptOptimizer
from memopt_core.options import Betas, KernelOptions, option


@dataclass(frozen=True)
class LionOptions(KernelOptions):
    betas: Betas = option((0.9, 0.99), "Momentum's weight in the step, and its decay", at_least=0, below=1)


class Lion(MemoptOptimizer[LionOptions]):
    method = "lion"
    schema = LionOptions

    def declare(self, member):
        return {"exp_avg": member.like_weights()}

    def update(self, bucket):
        for member in bucket:
            beta1, beta2 = member.options.betas
            grad, momentum = member.read_grad(), member.state["exp_avg"]
            blend = momentum.lerp(grad, 1 - beta1)
            member.apply(blend.sign().where(blend.isfinite(), blend))  # sign() would hide a NaN
            momentum.lerp_(grad, 1 - beta2)
