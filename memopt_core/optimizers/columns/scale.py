"""How much faster than AdamW the columns move."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from memopt_core.engine.advice import Rate
from memopt_core.engine.groups import peak_rate
from memopt_core.engine.roles import is_token_table
from memopt_core.engine.scale import ForPeakRate, root_mean_squares, sum_of_squares
from memopt_core.kernels.interface import compute_dtype
from memopt_core.optimizers.columns.layout import base_of, layer_width
from memopt_core.optimizers.columns.selection import count_of
from memopt_core.options import Group
from memopt_core.state import Buffer, Declaration, Replicated
from memopt_core.state.member import Member, Members

_GAIN_SHARE = 0.2  # of `max_relative_step`. Without momentum, larger steps on every weight can make a run collapse


def _squares_of(member: Member[Any]) -> Tensor:
    """Return the sum of this rank's squared weights. An overlay is taken to have the RMS of its layer."""
    if (base := base_of(member)) is None:
        return sum_of_squares(member.weights)
    return sum_of_squares(member.weights[:0]) + base[1] ** 2 * member.weights.numel()


def _full_scale(member: Member[Any]) -> float:
    share = 0.5 if is_token_table(member.role) else 1
    return max(1, share * layer_width(member) / (count_of(member) or layer_width(member)))


def _scale(member: Member[Any], rms: Tensor) -> Tensor:
    """Return the larger of `n / k` and the method's gain, each capped by the tensor's RMS, but not below 1."""
    options, lr = member.options, peak_rate(member.group)
    if options.lr_scale is not None or not lr:
        return torch.full_like(rms, options.lr_scale or _full_scale(member))
    cap: Tensor = rms * (options.max_relative_step / lr)
    return cap.clamp(1, _full_scale(member)).maximum((_GAIN_SHARE * cap).clamp(max=options.gain))


def measured_sizes(members: Members) -> list[tuple[Member[Any], float]]:
    """Return the RMS of each trained matrix that has values. This waits for the device, and sees only its shard."""
    return [
        (member, math.sqrt(float(_squares_of(member)) / member.weights.numel()))
        for member in members
        if member.compressed and member.param.requires_grad and member.weights.numel()
        if type(member.weights) in (Tensor, nn.Parameter) and not member.weights.is_meta
        if member.role != "delta" or base_of(member)
    ]


def capped_rates(members: Members) -> list[Rate]:
    rates = []
    for member, rms in measured_sizes(members):
        lr, options = peak_rate(member.group), member.options
        scale = member.state["scale"] if member.steps_taken else _scale(member, torch.tensor(rms, device="cpu"))
        uncapped = lr * _full_scale(member) if options.lr_scale is None else None
        rates.append(Rate(member, lr, lr * float(scale), rms, options.max_relative_step, uncapped, options.gain))
    return rates


def _set_scales(members: Members) -> None:
    for member, rms in root_mean_squares(members, _squares_of):
        member.state["scale"].copy_(_scale(member, rms))


class CappedScale(ForPeakRate):
    """Sets each tensor's `scale` before its first step, without waiting for the device."""

    @staticmethod
    def declare(member: Member[Any]) -> Declaration:
        return {"scale": Buffer((1,), compute_dtype(member.param.dtype), shard_axis=Replicated())}

    def renew(self, group: Group) -> None:
        _set_scales([each for each in self.owner.members() if each.group is group and "scale" in each.state])

    @staticmethod
    def set_for(members: Members) -> None:
        """Set the scales of those that are about to get their first update."""
        _set_scales([each for each in members if not each.state["selected_at"]])
