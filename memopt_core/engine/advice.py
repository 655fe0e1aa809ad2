"""Advice on runs that are allowed, but would save nothing or learn badly. Each method lists the kinds it needs."""

import difflib
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from memopt_core.distributed.shards import local
from memopt_core.engine.groups import peak_rate
from memopt_core.engine.roles import quantised_tensors
from memopt_core.kernels.layout import BlockLayout
from memopt_core.state import flat
from memopt_core.state.member import Member, Members, Owner, Part
from memopt_core.stats.recording import format_bytes

MAX_RELATIVE_STEP = 0.05  # the most that a step should change weights, as a share of their RMS
_MANY = 0.25  # the share of the column-trained weights that it takes for a warning
_RISE = 1.25  # how far a rate may rise before it is looked at again
_PLATEAU = 10  # steps without a higher rate, after which a warm-up is taken to be over
_SAMPLE = 256
_KINDS = {"adapter": "adapters", "delta": "adapters", "embedding": "embeddings", "norm": "norms", "pooler": "poolers"}
# The best rates were from this to 1, over the density, times AdamW's. docs/choosing.md gives the grounds.
_LEAST_BOOST = 0.35
_LEAST_ADAMW_RATE = 1e-5
_PATIENCE = 10  # steps; at first, a zero-initialised layer further on may hold a gradient back
_REMEDY = "Name such layers in exclude_layers to train them densely, or set largest=true."


def _upcast_bytes(model: nn.Module) -> int:
    """Return the size of the fp32 matrices, if they are most of the model and a sample shows them to be bf16 values."""
    matrices = [param for param in model.parameters() if param.dim() > 1]
    wide = [local(param) for param in matrices if param.dtype == torch.float32]
    wide = [each for each in wide if type(each) in (Tensor, nn.Parameter) and each.numel() and not each.is_meta]
    if 2 * sum(map(Tensor.numel, wide)) <= sum(local(param).numel() for param in matrices):
        return 0
    sample = torch.cat([each.detach()[-1].flatten()[:_SAMPLE].cpu() for each in wide[:: len(wide) // 8 + 1]])
    values = sample.unique()  # zeros and constants say nothing, and a new head has not been rounded
    is_upcast = len(values) > 16 and (values.bfloat16() == values).float().mean() > 0.5
    return sum(each.nbytes for each in wide) if is_upcast else 0


class GeneralAdvice(Part):
    def admit(self, members: Members) -> None:
        trainable = [member for member in members if member.param.requires_grad]
        is_everything = len(members) == sum(len(group["params"]) for group in self.owner.param_groups)
        if is_everything and trainable and not any(member.compressed for member in trainable):
            kinds = {
                "vectors"
                if member.param.dim() < 2
                else "heads"
                if member.role.endswith("head")
                else _KINDS.get(member.role, "matrices that are excluded or too small")
                for member in trainable
            }
            self.owner.warn(
                f"{self.owner.method} compresses nothing here, and is plain AdamW: all that is trainable is "
                f"{', '.join(sorted(kinds))}. To save memory, let it train the model's own matrices"
                f"{', with a rank below their dimensions' * ('compress_heads' in self.owner.defaults)}."
            )

    def attach(self, model: nn.Module) -> None:
        roles = {member.role for member in self.owner.members() if member.param.requires_grad}
        if roles.isdisjoint(("adapter", "delta")) and (layers := list(quantised_tensors(model))):
            self.owner.warn(
                f"{len(layers)} of this model's matrices are quantised, such as {layers[0]}, and {self.owner.method} "
                "will not train them. Only the rest, such as embeddings and norms, will move. To train them, choose "
                "column_adafactor by name, as in optim= or create_optimizer()."
            )
        if "delta" not in roles and (size := _upcast_bytes(model)):
            self.owner.warn(
                f"This model's weights were saved in bf16 but loaded in fp32, and take {format_bytes(size)} for "
                f"{format_bytes(size // 2)}. memopt trains bf16 weights, with stochastic rounding. Load them with "
                "dtype=torch.bfloat16: in TRL, model_init_kwargs={'dtype': 'bfloat16'}; in LLaMA-Factory, "
                "pure_bf16: true."
            )


class FragmentAdvice(Part):
    """Refuses `exclude_layers` where parameters have no names, and warns of a fragment that matches none."""

    def _refuse_unnamed(self, members: Members) -> None:
        for member in (each for each in members if each.compressed and each.param.requires_grad):
            if member.options.exclude_layers and not any(member.group["names"]) and "sparse" not in member.group:
                member.options.refuse_idle(["exclude_layers"], "pass model.named_parameters() so that it has names")

    def admit(self, members: Members) -> None:
        self._refuse_unnamed(members)
        asked = {fragment for member in members for fragment in member.options.exclude_layers}
        asked -= set(members[0].options.spec("exclude_layers").default) if members else set()
        names = [name.lower() for group in self.owner.param_groups for name in group["names"]] if asked else []
        for fragment in sorted(asked):
            if any(names) and not any(fragment in name for name in names):
                parts = {part for name in names for part in name.split(".") if not part.isdigit()}
                close = difflib.get_close_matches(fragment, [*parts, *names], n=1, cutoff=0)
                self.owner.warn(f"exclude_layers={fragment!r} matches no parameter. Did you mean {close[0]!r}?")


class Rate(NamedTuple):
    """The learning rate that one tensor's columns get at the peak of the schedule, and the size of its weights."""

    member: Member[Any]
    lr: float  # the group's
    rate: float
    rms: float
    cap: float | None = None  # `max_relative_step`, for a method that has one
    uncapped: float | None = None  # the rate without that cap, unless `lr_scale` replaces it

    @property
    def is_capped(self) -> bool:
        return self.uncapped is not None and self.rate < 0.999 * self.uncapped

    @property
    def is_too_high(self) -> bool:
        limit = MAX_RELATIVE_STEP if self.cap is None else 2 * max(self.cap, MAX_RELATIVE_STEP)
        return self.rate > limit * self.rms > 0

    @property
    def remedy(self) -> str:
        highest = MAX_RELATIVE_STEP * self.rms
        if self.cap is None:
            return f"Use column_adafactor, which caps that rate, or keep lr times lr_scale below {highest:.1g}."
        if self.uncapped is None:
            return "Remove lr_scale, so that the rate is capped."
        if self.lr > 2 * highest:
            return f"Use AdamW's rate for full fine-tuning, not LoRA's: at most {highest:.1g}."
        return "The cap was set for a lower rate. Create the optimizer with the highest rate of your schedule."


def _span(values: list[Any]) -> str:
    return " to ".join(dict.fromkeys(f"{value:.2g}" for value in (min(values), max(values))))


class RateAdvice(Part):
    """Warns if the columns' learning rate is too high for their weights, or was capped for one that never comes."""

    def __init__(self, owner: Owner, rates: Callable[[Members], list[Rate]]) -> None:
        super().__init__(owner)
        self._rates_of = rates
        self._checked_up_to: dict[int, float] = {}  # by the group's place
        self._highest: dict[int, tuple[float, int]] = {}  # each group's rate and its step, if its first was seen
        self._has_warned = False

    def _rates(self) -> list[Rate]:
        return self._rates_of(list(self.owner.members()))

    def _warn_if_too_high(self) -> None:
        peaks = dict(enumerate(map(peak_rate, self.owner.param_groups)))
        if self._has_warned or all(peaks[place] <= _RISE * self._checked_up_to.get(place, 0) for place in peaks):
            return
        if not (rates := self._rates()):
            return
        self._checked_up_to |= peaks
        high = sorted((each for each in rates if each.is_too_high), key=lambda each: each.rms)
        share = sum(each.member.param.numel() for each in high) / sum(each.member.param.numel() for each in rates)
        if share >= _MANY:
            typical, self._has_warned = high[len(high) // 2], True
            self.owner.warn(
                f"The learning rate {typical.lr:.2g} is too high for {share:.0%} of the matrices' weights under "
                f"{self.owner.method}: a step changes those that train in {typical.member.label} by "
                f"{typical.rate:.2g}, which is {typical.rate / typical.rms:.0%} of their size, and may wreck the "
                f"model. {typical.remedy}"
            )

    def admit(self, members: Members) -> None:
        if not self._checked_up_to:  # groups that come later wait for the step, and are then measured together
            self._warn_if_too_high()

    def attach(self, model: nn.Module) -> None:
        if any(member.role == "delta" for member in self.owner.members()):  # only now are their layers' sizes known
            self._checked_up_to.clear()
            self._warn_if_too_high()

    def prepare(self, members: Members) -> None:
        self._warn_if_too_high()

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
            if is_low and any(each.is_capped and each.member.group is group for each in self._rates()):
                self.owner.warn(
                    f"The columns' scale was capped for a learning rate of {peak_rate(group):.2g}, but the rate has "
                    f"stopped rising at {highest:.2g}, so they learn more slowly than they should. Create the "
                    "optimizer with the highest rate of your schedule."
                )

    def summary(self) -> str:
        rates = [each for each in self._rates() if each.uncapped is not None]
        if not (capped := [each for each in rates if each.is_capped]):
            return ""
        return (
            f"max_relative_step caps the scale in {len(capped)} of {len(rates)} matrices: their columns get a rate of "
            f"{_span([each.rate for each in capped])}, where scaling lr for their density would give "
            f"{_span([each.uncapped for each in capped])}."
        )


def _labels(members: Members) -> str:
    return members[0].label + (f" and {len(members) - 1} more" if len(members) > 1 else "")


def _selects_zeros(member: Member[Any]) -> bool:
    """Return whether ties among zeros, and not magnitudes, decide most of the selection."""
    options = member.options
    if options.largest or options.mask_criterion != "weights" or options.k_init == 1:
        return False
    weights = flat(member.weights)
    selection = member.kernels.select_blocks(
        weights, BlockLayout(len(weights), options.block_size, options.k_init), False
    )
    return bool(2 * torch.count_nonzero(weights[selection.positions()]) < selection.layout.count)


def _is_check_due(member: Member[Any]) -> bool:
    is_pruned = member.name.endswith("_orig")  # torch's pruning keeps the weights, and masks their gradients
    return member.steps_taken == (1 if is_pruned else _PATIENCE)


def _sparse(members: Members) -> Members:
    return [member for member in members if member.compressed and member.weights.numel()]


class SmallWeightsAdvice(Part):
    """Warns of the runs in which NanoAdam would barely learn."""

    _pending: tuple[Members, Tensor, Any] | None = None  # a check whose result is still being copied from a GPU

    def admit(self, members: Members) -> None:
        trainable = [member for member in members if member.param.requires_grad]
        sparse = [member for member in trainable if member.compressed]
        if sparse and any(member.role == "adapter" for member in trainable):
            self.owner.warn(
                f"nanoadam trains only a few weights of {_labels(sparse)}, which will barely learn at a learning rate "
                "that suits the adapters. Name such layers in exclude_layers to train them densely."
            )
        else:
            self._check_rate(sparse)

    def _check_rate(self, sparse: Members) -> None:
        if not sparse:
            return
        options = max((member.options for member in sparse), key=lambda options: options.lr * options.k_init)
        lr, density, boost = options.lr, options.k_init, _LEAST_BOOST / options.k_init
        if boost > 2 and 0 < lr < 0.999 * boost * _LEAST_ADAMW_RATE:
            self.owner.warn(
                f"nanoadam will barely learn at lr={lr:g}. It trains {density:.1%} of the weights, and needs "
                f"{boost:.3g} to {1 / density:.3g} times AdamW's learning rate. If that is AdamW's, try "
                f"lr={lr / density / 2:.2g}."
            )

    def begin(self, members: Members) -> None:
        """Warn if a selection is mostly zeros. This waits for the device, on a parameter's first step only."""
        if zeros := [member for member in _sparse(members) if member.steps_taken == 1 and _selects_zeros(member)]:
            self.owner.warn(
                f"nanoadam selects mostly zeros in {_labels(zeros)}, as in a pruned or zero-initialised matrix, "
                f"which will barely learn. {_REMEDY}"
            )

    def end(self, members: Members) -> None:
        if due := [member for member in _sparse(members) if _is_check_due(member)]:
            flags = torch.stack([member.state["exp_avg_sq"].any().to(due[0].param.device) for member in due])
            copied = flags.to("cpu", non_blocking=flags.is_cuda)
            event = torch.cuda.current_stream(flags.device).record_event() if flags.is_cuda else None
            self._pending = due, copied, event
        if self._pending is None or not (self._pending[2] is None or self._pending[2].query()):
            return
        (checked, copied, _), self._pending = self._pending, None
        if starved := [member for member, has_grad in zip(checked, copied.tolist(), strict=True) if not has_grad]:
            self.owner.warn(
                f"No weight that nanoadam selects in {_labels(starved)} has had a gradient, as in a pruned matrix, "
                f"which will not learn. {_REMEDY}"
            )
