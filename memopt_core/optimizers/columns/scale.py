"""How much faster than AdamW the columns move, and what to say when that is too fast for their weights."""

import math
from collections import defaultdict
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from memopt_core.engine.roles import is_token_table
from memopt_core.kernels.interface import compute_dtype
from memopt_core.kernels.layout import chunks
from memopt_core.optimizers.columns.layout import base_of, layer_width
from memopt_core.optimizers.columns.selection import count_of
from memopt_core.options import Group
from memopt_core.state import Buffer, Declaration, Replicated
from memopt_core.state.member import Member
from memopt_core.state.part import Members, Owner, Part

MAX_RELATIVE_STEP = 0.05

_CONSTRUCTED = "constructed_lr"
_MANY = 0.25  # the share of the column-trained weights that it takes for a warning
_RISE = 1.25  # how far a rate may rise before it is looked at again
_PLATEAU = 10  # steps without a higher rate, after which a warm-up is taken to be over


def peak_rate(group: Group) -> float:
    """Return a group's rate before any scheduler. torch's leave theirs in the group."""
    planned = next((group[key] for key in ("max_lr", "initial_lr", _CONSTRUCTED) if key in group), 0)
    return max(float(planned), float(group["lr"]))


def _sum_of_squares(weights: Tensor) -> Tensor:
    rows = torch.atleast_1d(weights.detach())
    dtype = torch.float64 if rows.is_cpu else compute_dtype(rows.dtype)  # a CPU's long sums drift in fp32
    total: Tensor = rows.new_zeros((), dtype=dtype)
    for part in chunks(len(rows), math.prod(rows.shape[1:]), beside=rows):
        total += torch.linalg.vector_norm(rows[part], dtype=dtype).square()
    return total


def _squares_of(member: Member[Any]) -> Tensor:
    """Return the sum of this rank's squared weights. A `ColumnDelta` is taken to have the RMS of its layer."""
    if (base := base_of(member)) is None:
        return _sum_of_squares(member.weights)
    return _sum_of_squares(member.weights[:0]) + base[1] ** 2 * member.weights.numel()


class Rate(NamedTuple):
    """What one tensor's columns get at the peak of the schedule, and the size of its weights."""

    member: Member[Any]
    rate: float
    rms: float


def _span(values: list[float]) -> str:
    return " to ".join(dict.fromkeys(f"{value:.2g}" for value in (min(values), max(values))))


class RateAdvice(Part):
    """Warns once, at set-up or when the rate has risen, if many weights would change too much in one step."""

    def __init__(self, owner: Owner) -> None:
        super().__init__(owner)
        self._checked_up_to: dict[int, float] = {}  # by the group's place
        self._has_warned = False

    def column_rate(self, member: Member[Any], rms: float) -> float:
        raise NotImplementedError

    def is_too_high(self, rate: Rate) -> bool:
        raise NotImplementedError

    def remedy(self, highest_rate: float, member: Member[Any]) -> str:
        """Return what to do, given the rate that the cap allows this member's columns."""
        raise NotImplementedError

    def rates(self) -> list[Rate]:
        """Measure the weights that have values, which waits for the device. A shard stands for its whole tensor."""
        members = [
            member
            for member in self.owner.members()
            if member.compressed and member.param.requires_grad and member.weights.numel()
            if type(member.weights) in (Tensor, nn.Parameter) and not member.weights.is_meta
            if member.role != "delta" or base_of(member)
        ]
        sizes = [math.sqrt(float(_squares_of(member)) / member.weights.numel()) for member in members]
        return [Rate(member, self.column_rate(member, rms), rms) for member, rms in zip(members, sizes, strict=True)]

    def _advise(self) -> None:
        peaks = dict(enumerate(map(peak_rate, self.owner.param_groups)))
        if self._has_warned or all(peaks[place] <= _RISE * self._checked_up_to.get(place, 0) for place in peaks):
            return
        if not (rates := self.rates()):
            return
        self._checked_up_to |= peaks
        high = sorted((each for each in rates if each.rms and self.is_too_high(each)), key=lambda each: each.rms)
        share = sum(each.member.param.numel() for each in high) / sum(each.member.param.numel() for each in rates)
        if share >= _MANY:
            member, rate, rms = high[len(high) // 2]
            self._has_warned = True
            self.owner.warn(
                f"The learning rate {peak_rate(member.group):.2g} is too high for {share:.0%} of the weights that "
                f"{self.owner.method} trains by columns: a step changes those of {member.label} by {rate:.2g}, which "
                f"is {rate / rms:.0%} of their size, and may wreck the model. "
                f"{self.remedy(MAX_RELATIVE_STEP * rms, member)}"
            )

    def admit(self, members: Members) -> None:
        if not self._checked_up_to:  # groups that come later wait for the step, and are then measured together
            self._advise()

    def attach(self, model: nn.Module) -> None:
        if any(map(base_of, self.owner.members())):  # only now are their sizes known
            self._checked_up_to.clear()
            self._advise()

    def prepare(self, members: Members) -> None:
        self._advise()


def _full_scale(member: Member[Any]) -> float:
    share = 0.5 if is_token_table(member.role) else 1
    return max(1, share * layer_width(member) / count_of(member))


def _scale(member: Member[Any], rms: Tensor) -> Tensor:
    """Return `n / k`, lowered until the columns' rate is `max_relative_step` of their tensor's RMS, but not below 1."""
    options, lr = member.options, peak_rate(member.group)
    if options.lr_scale is not None or not lr:
        return torch.full_like(rms, options.lr_scale or _full_scale(member))
    return torch.clamp(rms * (options.max_relative_step / lr), 1, _full_scale(member))


def _capped(rates: list[Rate]) -> list[Rate]:
    free = (each for each in rates if each.member.options.lr_scale is None)
    return [each for each in free if each.rate < 0.999 * peak_rate(each.member.group) * _full_scale(each.member)]


class CappedScale(RateAdvice):
    """Sets each tensor's `scale` before its first step, without waiting for the device."""

    def __init__(self, owner: Owner) -> None:
        super().__init__(owner)
        self._highest: dict[int, tuple[float, int]] = {}  # each group's rate and its step, if its first was seen

    @staticmethod
    def declare(member: Member[Any]) -> Declaration:
        return {"scale": Buffer((1,), compute_dtype(member.param.dtype), shard_axis=Replicated())}

    def admit(self, members: Members) -> None:
        for group in self.owner.param_groups:
            group.setdefault(_CONSTRUCTED, group["lr"])  # a warm-up may write to `lr` and leave no other trace
        super().admit(members)

    def begin(self, members: Members) -> None:
        """Warn if the cap was set for a rate that the run stays far below, as when `lr` is lowered after set-up."""
        first_of = {id(member.group): member for member in reversed(members) if member.compressed}
        for place, group in enumerate(self.owner.param_groups):
            member = first_of.get(id(group))
            if member is None or (place not in self._highest and member.steps_taken > 1):
                continue
            if place not in self._highest or group["lr"] > self._highest[place][0]:
                self._highest[place] = float(group["lr"]), member.steps_taken
            highest, step = self._highest[place]
            is_low = member.steps_taken == step + _PLATEAU and 0 < 2 * highest < peak_rate(group)
            if is_low and any(each.member.group is group for each in _capped(self.rates())):
                self.owner.warn(
                    f"The columns' scale was capped for a learning rate of {peak_rate(group):.2g}, but the rate has "
                    f"stopped rising at {highest:.2g}, so they learn more slowly than they should. Create the "
                    "optimizer with the highest rate of your schedule."
                )

    @staticmethod
    def set_for(members: Members) -> None:
        """Set the scales of those that are about to take their first step."""
        alike = defaultdict(list)
        for member in (member for member in members if member.steps_taken == 1):
            alike[member.shard, member.param.device].append(member)
        for (shard, _), new in alike.items():
            sums = torch.stack([_squares_of(member) for member in new])
            for member, total in zip(new, sums if shard is None else shard.summed(sums), strict=True):
                member.state["scale"].copy_(_scale(member, (total / member.param.numel()).sqrt()))

    def column_rate(self, member: Member[Any], rms: float) -> float:
        scale = member.state["scale"] if member.steps_taken else _scale(member, torch.tensor(rms, device="cpu"))
        return peak_rate(member.group) * float(scale)

    def is_too_high(self, rate: Rate) -> bool:
        return bool(rate.rate > 2 * max(rate.member.options.max_relative_step, MAX_RELATIVE_STEP) * rate.rms)

    def remedy(self, highest_rate: float, member: Member[Any]) -> str:
        if member.options.lr_scale is not None:
            return "Remove lr_scale, so that the rate is capped."
        if peak_rate(member.group) > 2 * highest_rate:
            return f"Use AdamW's rate for full fine-tuning, not LoRA's: at most {highest_rate:.1g}."
        return "The cap was set for a lower rate. Create the optimizer with the highest rate of your schedule."

    def summary(self) -> str:
        if not (capped := _capped(rates := [each for each in self.rates() if each.member.options.lr_scale is None])):
            return ""
        uncapped = [peak_rate(each.member.group) * _full_scale(each.member) for each in capped]
        return (
            f"max_relative_step caps the scale in {len(capped)} of {len(rates)} matrices: their columns get a rate of "
            f"{_span([each.rate for each in capped])}, where scaling lr for their density would give {_span(uncapped)}."
        )
