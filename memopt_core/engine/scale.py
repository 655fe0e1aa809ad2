"""How much faster than AdamW a method moves the few weights that it trains, where the host must know that."""

import math
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from memopt_core.engine.groups import CONSTRUCTED_LR, RISEN_LR, peak_rate, recorded_peak
from memopt_core.kernels.interface import compute_dtype
from memopt_core.kernels.layout import chunks
from memopt_core.options import Group
from memopt_core.state.member import Member, Members, Part

_CAPS = "scale_caps"  # a list beside each group's parameters
_ROUNDING = 1.001  # a schedule's own arithmetic may put its peak a little above the planned rate


def sum_of_squares(weights: Tensor) -> Tensor:
    rows = torch.atleast_1d(weights.detach())
    dtype = torch.float64 if rows.is_cpu else compute_dtype(rows.dtype)  # a CPU's long sums drift in fp32
    total: Tensor = rows.new_zeros((), dtype=dtype)
    for part in chunks(len(rows), math.prod(rows.shape[1:]), beside=rows):
        total += torch.linalg.vector_norm(rows[part], dtype=dtype).square()
    return total


def root_mean_squares(
    members: Members, squares_of: Callable[[Member[Any]], Tensor]
) -> list[tuple[Member[Any], Tensor]]:
    """Return the RMS of each whole tensor, given the sum of this rank's squares."""
    alike, found = defaultdict(list), []
    for member in members:
        alike[member.shard, member.param.device].append(member)
    for (shard, _), some in alike.items():
        sums = torch.stack([squares_of(member) for member in some])
        totals = zip(some, sums if shard is None else shard.summed(sums), strict=True)
        found += [(member, (total / member.param.numel()).sqrt()) for member, total in totals]
    return found


def cap_for(member: Member[Any], rms: float) -> float:
    """Return the scale at which a step is `max_relative_step` of this RMS, but at least 1."""
    lr = peak_rate(member.group)
    return max(1.0, member.options.max_relative_step * rms / lr) if lr else math.inf


def cap_of(member: Member[Any]) -> float | None:
    cap: float | None = member.group[_CAPS][member.place] if _CAPS in member.group else None
    return cap


class ForPeakRate(Part):
    """Keeps scales that depend on each group's highest rate, which a schedule may show only by reaching it."""

    def renew(self, group: Group) -> None:
        """Called when the group's rate has risen past the one that its scales were set for."""
        raise NotImplementedError

    def admit(self, members: Members) -> None:
        for group in self.owner.param_groups:
            group.setdefault(CONSTRUCTED_LR, group["lr"])  # a warm-up may write to `lr` and leave no other trace
            group.setdefault(RISEN_LR, 0.0)  # a sharded load fills in only the keys that exist

    def prepare(self, members: Members) -> None:
        for group in {id(member.group): member.group for member in members}.values():
            if group["lr"] > _ROUNDING * recorded_peak(group):
                group[RISEN_LR] = float(group["lr"])
                self.renew(group)

    before_update = prepare  # which comes first where weights move in the backward pass


class ScaleCaps(ForPeakRate):
    """Sets each tensor's cap before its first step, which waits for the device."""

    def renew(self, group: Group) -> None:
        group[_CAPS] = [None] * len(group["params"])

    def admit(self, members: Members) -> None:
        super().admit(members)
        for group in self.owner.param_groups:
            group.setdefault(_CAPS, [None] * len(group["params"]))

    def begin(self, members: Members) -> None:
        new = [
            each
            for each in members
            if each.compressed and cap_of(each) is None and each.options.max_relative_step and each.param.numel()
        ]
        for member, rms in root_mean_squares(new, lambda member: sum_of_squares(member.weights)):
            caps = member.group.setdefault(_CAPS, [None] * len(member.group["params"]))
            caps[member.place] = cap_for(member, float(rms) if type(rms) is Tensor and not rms.is_meta else 0.0)
