"""The target of a column rule over a quantised base: an overlay, all of whose entries train."""

import re
import weakref
from typing import Any

from torch import Tensor, nn

from memopt_core.distributed.averaging import world_size
from memopt_core.optimizers.columns.layout import BASES, base_of
from memopt_core.optimizers.columns.quantised.overlay import CHILD, Overlay, overlays_in, whole_modules
from memopt_core.optimizers.columns.quantised.trainable import note_flags
from memopt_core.options import OptionError
from memopt_core.state.checkpoint import CheckpointError
from memopt_core.state.member import Member, Members, Owner, Part

_HAVE_MOVED = "deltas_have_moved"  # a key of saved groups
_TRAINS = "trains"  # another, with each parameter's `requires_grad`


def _pattern(member: Member[Any]) -> str:
    return re.sub(r"\.\d+\.", ".*.", member.label).removesuffix(f".{CHILD}.weight")


def _flags_to_restore(members: Members) -> list[tuple[Member[Any], bool]]:
    """Return where `requires_grad` differs from a saved run's. Before format 3, only a tensor's state shows that."""
    if not any(member.role == "delta" and member.state for member in members) and not any(
        _TRAINS in each.group for each in members
    ):
        return []
    saved = (
        (member, member.group[_TRAINS][member.place] if _TRAINS in member.group else bool(member.state))
        for member in members
        if _TRAINS in member.group or member.role != "delta"
    )
    return [(member, trains) for member, trains in saved if trains != member.param.requires_grad]


class OverlayTarget(Part):
    """Tells the rule about the layer beneath each overlay, and checks that none is left out of a run."""

    def __init__(self, owner: Owner) -> None:
        super().__init__(owner)
        self._overlays: dict[Tensor, Overlay] = {}
        self._model: weakref.ref[nn.Module] | None = None
        self._frozen_weights = 0
        self._saved_flags: list[tuple[Member[Any], bool]] = []
        self._has_stepped = self._has_updated = False

    def _members(self) -> list[Member[Any]]:
        return [member for member in self.owner.members() if member.role == "delta"]

    def _record_bases(self) -> None:
        for member in self._members():
            if (overlay := self._overlays.get(member.param)) is not None and not member.state:
                bases = member.group.setdefault(BASES, [None] * len(member.group["params"]))
                has_value = type(overlay.rms) is Tensor and not overlay.rms.is_meta
                bases[member.place] = overlay.width, float(overlay.rms) if has_value else 0.0

    def attach(self, model: nn.Module) -> None:
        self._overlays = {overlay.weight: overlay for overlay in overlays_in(model).values()}
        if not self._overlays:
            return
        self._record_bases()
        self._model = weakref.ref(model)
        layers = {model.get_submodule(name) for name in overlays_in(model)}
        others = {param for module in set(model.modules()) - layers for param in module.parameters(recurse=False)}
        self._frozen_weights = sum(param.numel() for param in others if not param.requires_grad)
        for name, module in whole_modules(model).items():
            if "expert" in name.lower() and not any(param.requires_grad for param in module.parameters()):
                self.owner.warn(
                    f"The experts, such as {name}, are not quantised and stay frozen, since a LoRA adapter cannot "
                    "hold their change. With layers=all they train, and are saved whole."
                )
                break

    def check_loaded(self, members: Members) -> None:
        self._saved_flags = _flags_to_restore(members)  # by `restart()`, the state that shows them is not yet in place
        unfrozen = [member for member, trains in self._saved_flags if trains]
        if unfrozen and world_size(self.owner.process_group) > 1:
            raise CheckpointError(
                f"This checkpoint's run trained {unfrozen[0].label}, which is frozen here, so DDP would leave it out. "
                "Give the options of that run."
            )

    def restart(self) -> None:
        self._has_stepped = self._has_updated = False
        flags, self._saved_flags = self._saved_flags, []
        if flags:
            self.owner.warn(f"Resuming with what the checkpoint's run trained. That differs for {flags[0][0].label}.")
        for member, trains in flags:
            member.param.requires_grad_(trains)
        if flags and self._model is not None and (model := self._model()) is not None:
            note_flags(model)

    def before_saving(self) -> None:
        if members := self._members():
            members[0].group[_HAVE_MOVED] = any(bool(member.param.any()) for member in members)
            for group in self.owner.param_groups:
                group[_TRAINS] = [param.requires_grad for param in group["params"]]

    def before_update(self, members: Members) -> None:
        if self._has_updated or all(member.role != "delta" for member in members):
            return
        overlays = self._members()
        self._record_bases()  # again, since DDP may have changed the buffers
        if unknown := [each for each in overlays if base_of(each) is None]:
            raise OptionError(f"{unknown[0].label} needs its model. Use create_optimizer(), or call attach(model).")
        if overlays[0].group.get(_HAVE_MOVED) and not any(member.param.any() for member in overlays):
            raise CheckpointError(
                "The optimizer was resumed, but not the overlays that it had trained over the quantised layers. "
                "Load the model's state after creating the optimizer, or call load_adapter() and give that run's "
                "seed, rank and density. In Lightning, add MemoptCallback."
            )
        self._has_updated = True

    def _warn_of_unreached(self) -> None:
        trainable = [member for member in self._members() if member.param.requires_grad]
        reached = {_pattern(member) for member in trainable if member.param.grad is not None}
        if missed := sorted(set(map(_pattern, trainable)) - reached):
            self.owner.warn(
                f"These layers got no gradient, and do not train unless they are called: {', '.join(missed[:8])}"
                f"{' and more' * (len(missed) > 8)}. Either the batch does not use them, or the model reads their "
                "weights directly."
            )

    def prepare(self, members: Members) -> None:
        if self._overlays and next(iter(self._overlays.values())).is_replaced:
            raise OptionError("The model has got other overlays since this optimizer was made. Make a new one.")
        if members and not self._has_stepped:
            self._warn_of_unreached()
            self._has_stepped = True

    def summary(self) -> str:
        if not (trained := [overlay for overlay in self._overlays.values() if overlay.weight.requires_grad]):
            return ""
        counts = sorted({len(overlay.columns) for overlay in trained})
        span = f"{counts[0]} to {counts[-1]}" if len(counts) > 1 else counts[0]
        share = sum(each.weight.numel() for each in trained) / sum(each.width * len(each.weight) for each in trained)
        rank = max(len(overlay.columns) + overlay.earlier_rank for overlay in self._overlays.values())
        return (
            f"Over the quantised base, {len(trained)} linear layers train {span} columns each, "
            f"{share:.1%} of their weights, and are saved as a LoRA adapter of rank {rank}."
            + (f" {self._frozen_weights:,} weights of other layers are frozen." if self._frozen_weights else "")
        )
