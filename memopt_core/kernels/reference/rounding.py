"""Stochastic rounding to bf16 and fp16."""

import torch
from torch import Tensor

from memopt_core.kernels.interface import gradient_limit
from memopt_core.kernels.noise import FIRST_FACTOR, HIGH_WORD_FACTOR, SECOND_FACTOR

_WORD = 0xFFFFFFFF


def bounded(values: Tensor) -> Tensor:
    """Clamp a gradient so that its square stays finite."""
    limit = gradient_limit(values.dtype)
    return values.clamp(-limit, limit) + (values - values)  # the second term turns an infinity into NaN


def noise_bits(key: int, positions: Tensor) -> Tensor:
    """Return 32 random bits for each position, in int64."""
    bits = ((positions ^ key) + (positions >> 32) * HIGH_WORD_FACTOR) & _WORD
    bits = ((bits ^ (bits >> 16)) * FIRST_FACTOR) & _WORD
    bits = ((bits ^ (bits >> 15)) * SECOND_FACTOR) & _WORD
    return bits ^ (bits >> 16)


def rounded(values: Tensor, dtype: torch.dtype, key: int, where: Tensor | slice, high: bool = False) -> Tensor:
    """Round `values` to `dtype` stochastically: up with the probability that makes the result unbiased."""
    if dtype.itemsize > 2:
        return values.to(dtype)
    if isinstance(where, slice):
        where = torch.arange(where.start, where.stop, device=values.device)
    noise = ((noise_bits(key, where) >> (16 if high else 0)) & 0xFFFF).int()
    values = values.float()
    bits = values.view(torch.int32)
    if dtype == torch.bfloat16:
        result = ((bits + noise) & -0x10000).view(torch.float32)
    else:
        # The gap between fp16 neighbours stops shrinking at 2**-24, where small weights live.
        exponent = ((bits >> 23) & 0xFF).clamp(min=113)
        gap = ((exponent - 10) << 23).view(torch.float32)
        result = ((values.abs() / gap + (noise >> 3) / 8192).floor() * gap).copysign(values)
    return torch.where(values.isnan(), values, result).to(dtype)
