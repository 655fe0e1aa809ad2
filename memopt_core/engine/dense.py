"""Plain AdamW, for the parameters that a method leaves uncompressed."""

from typing import Any

import torch

from memopt_core.kernels import Kernels
from memopt_core.kernels.interface import AdamStep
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


def dense_update(kernels: Kernels, member: Member[Any], lr_scale: float = 1.0) -> None:
    """One parameter's step at once, for a method whose options are Adam's. `Launches` takes many together."""
    state = member.state
    with member.flat_weights() as weights:
        moments = state["exp_avg"].flatten(), state["exp_avg_sq"].flatten()
        kernels.dense_adamw(weights, flat(member.grad), *moments, state["step"], adam_step(member, lr_scale))
