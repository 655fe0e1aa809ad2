"""Advice on runs that are allowed, but would save nothing or learn badly. Each method lists the kinds it needs."""

import difflib
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from memopt_core.distributed.shards import local
from memopt_core.engine.groups import peak_rate
from memopt_core.engine.roles import in_frozen_blocks, quantised_tensors, roles_in, was_frozen
from memopt_core.options import OptionError
from memopt_core.state.member import Member, Members, Owner, Part
from memopt_core.stats.recording import format_bytes

MAX_RELATIVE_STEP = 0.05  # the most that a step should change weights, as a share of their RMS
_MANY = 0.25  # the share of the column-trained weights that it takes for a warning
_RISE = 1.25  # how far a rate may rise before it is looked at again
_PLATEAU = 10  # steps without a higher rate, after which a warm-up is taken to be over
_SAMPLE = 256
_KINDS = {"adapter": "adapters", "delta": "adapters", "embedding": "embeddings", "norm": "norms", "pooler": "poolers"}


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


def refuse_untrainable(model: nn.Module, method: str) -> None:
    """Refuse quantised matrices that have neither overlays nor adapters, unless the user meant them to stay."""
    if not (packed := quantised_tensors(model)) or {"adapter", "delta"} & set((roles := roles_in(model)).values()):
        return
    plain: dict[Tensor, bool] = {
        param: param.requires_grad for param in model.parameters() if param.is_floating_point() and param.dim() < 2
    }
    plain |= {
        module.weight: module.weight.requires_grad
        for module in model.modules()
        if isinstance(module, nn.Embedding) and module not in packed.values()
    }
    left_out = in_frozen_blocks(model, layers := set(packed.values()), plain) | set(filter(was_frozen, layers))
    if any(each.requires_grad and each.dim() > 1 and roles[name] == "other" for name, each in model.named_parameters()):
        # A layer that the user has quantised by hand, beside others that train, shows no sign of freezing.
        loaded = (each for each in model.modules() if hasattr(type(each), "base_model_prefix"))
        left_out |= layers.difference(*(part.modules() for part in loaded))
    if not any(param.requires_grad for param in model.parameters()):  # as after `prepare_model_for_kbit_training`
        left_out = set()
    if names := [name for name, layer in packed.items() if layer not in left_out]:
        raise OptionError(
            f"{len(names)} of this model's matrices are quantised, such as {names[0]}, and {method} cannot train them "
            "here. Choose stream_adafactor or column_adafactor by name, as in optim= or create_optimizer(), or add "
            "peft's adapters, or freeze their blocks."
        )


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
        refuse_untrainable(model, self.owner.method)
        roles = {member.role for member in self.owner.members() if member.param.requires_grad}
        if "delta" not in roles and (size := _upcast_bytes(model)):
            self.owner.warn(
                f"This model's weights were saved in bf16 but loaded in fp32, and take {format_bytes(size)} for "
                f"{format_bytes(size // 2)}. memopt trains bf16 weights, with stochastic rounding. Load them with "
                "dtype=torch.bfloat16; in LLaMA-Factory, set pure_bf16: true."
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
    cap: float  # `max_relative_step`
    uncapped: float | None  # the rate without that cap, unless `lr_scale` replaces it
    gain: float = 1.0  # the method's, at a rate that is low enough

    @property
    def is_below_its_most(self) -> bool:
        """Whether a lower `lr` would get a higher scale."""
        return self.uncapped is not None and self.rate < 0.999 * max(self.uncapped, self.gain * self.lr)

    @property
    def is_capped(self) -> bool:
        return self.uncapped is not None and self.rate < 0.999 * self.uncapped

    @property
    def has_gain(self) -> bool:
        return self.uncapped is not None and self.rate > 1.001 * self.uncapped

    @property
    def is_too_high(self) -> bool:
        return self.rate > 2 * max(self.cap, MAX_RELATIVE_STEP) * self.rms > 0

    @property
    def remedy(self) -> str:
        highest = MAX_RELATIVE_STEP * self.rms
        if self.uncapped is None and self.lr <= 2 * highest:
            return "Remove lr_scale, so that the rate is capped."
        return f"Use AdamW's rate for full fine-tuning, not LoRA's: at most {highest:.1g}."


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
            if is_low and any(each.is_below_its_most and each.member.group is group for each in self._rates()):
                self.owner.warn(
                    f"The columns' scale was capped for a learning rate of {peak_rate(group):.2g}, but the rate has "
                    f"stopped rising at {highest:.2g}, so they learn more slowly than they should. Create the "
                    "optimizer with the highest rate of your schedule."
                )

    def summary(self) -> str:
        rates = [each for each in self._rates() if each.uncapped is not None]
        sentences = []
        if capped := [each for each in rates if each.is_capped]:
            sentences.append(
                f"max_relative_step caps the scale in {len(capped)} of {len(rates)} matrices: their columns get a rate "
                f"of {_span([each.rate for each in capped])}, where scaling lr for their density would give "
                f"{_span([each.uncapped for each in capped])}."
            )
        if raised := [each.rate for each in rates if each.has_gain]:
            sentences.append(
                f"To move about as far as under AdamW, {len(raised)} of {len(rates)} matrices have a gain, which makes "
                f"their rate {_span(raised)}."
            )
        return " ".join(sentences)
