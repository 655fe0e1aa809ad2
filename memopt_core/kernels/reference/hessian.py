"""AdaHessian's probe and update."""

import torch
from torch import Tensor
from torch.nn import functional

from memopt_core.kernels.interface import Curvature
from memopt_core.kernels.jobs import AdamStep
from memopt_core.kernels.reference.chunks import chunks
from memopt_core.kernels.reference.rounding import bounded, noise_bits, rounded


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
