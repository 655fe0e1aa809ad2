"""Plain AdamW, for the parameters that a method leaves uncompressed."""

from dataclasses import dataclass
from typing import Any

import torch

from memopt_core.kernels import Kernels
from memopt_core.kernels.interface import AdamStep, compute_dtype
from memopt_core.member import Member
from memopt_core.options import Betas, KernelOptions, option
from memopt_core.state import Buffer, Declaration, flat, write_back

MOMENTS = ("exp_avg", "exp_avg_sq")


@dataclass(frozen=True)
class AdamOptions(KernelOptions):
    betas: Betas = option((0.9, 0.999), "Decay rates of the two moments", at_least=0, below=1)
    eps: float = option(1e-8, "Added to the denominator", at_least=1e-30)


def declare_moments(shape: tuple[int, ...], dtype: torch.dtype) -> Declaration:
    return dict.fromkeys(MOMENTS, Buffer(shape, dtype))


def declare_dense(member: Member[Any], dtype: torch.dtype | None = None) -> Declaration:
    return declare_moments(tuple(member.weights.shape), dtype or compute_dtype(member.param.dtype))


def adam_step(member: Member[Any], lr_scale: float = 1.0) -> AdamStep:
    options = member.options
    lr, (beta1, beta2) = options.lr * lr_scale, options.betas
    return AdamStep(lr, float(beta1), float(beta2), options.eps, 1 - lr * options.weight_decay, member.noise_key)


def dense_update(kernels: Kernels, member: Member[Any], lr_scale: float = 1.0) -> None:
    state, weights = member.state, flat(member.weights)
    moments = state["exp_avg"].flatten(), state["exp_avg_sq"].flatten()
    kernels.dense_adamw(weights, flat(member.grad), *moments, state["step"], adam_step(member, lr_scale))
    write_back(member.weights, weights)
