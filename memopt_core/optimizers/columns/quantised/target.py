"""The target of a column rule over a quantised base: an overlay, all of whose entries train."""

import re
from typing import Any

from torch import Tensor, nn

from memopt_core.optimizers.columns.layout import BASES, base_of
from memopt_core.optimizers.columns.quantised.adapter import unsavable
from memopt_core.optimizers.columns.quantised.overlay import CHILD, Overlay, overlays_in, whole_modules
from memopt_core.options import OptionError
from memopt_core.state.checkpoint import CheckpointError
from memopt_core.state.member import Member, Members, Owner, Part

_HAVE_MOVED = "deltas_have_moved"  # a key of saved groups


def _pattern(member: Member[Any]) -> str:
    return re.sub(r"\.\d+\.", ".*.", member.label).removesuffix(f".{CHILD}.weight")


class OverlayTarget(Part):
    """Tells the rule about the layer beneath each overlay, and checks that none is left out of a run."""

    def __init__(self, owner: Owner) -> None:
        super().__init__(owner)
        self._overlays: dict[Tensor, Overlay] = {}
        self._unsaved: set[Tensor] = set()  # what no adapter could hold
        self._frozen_weights = 0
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
        self._unsaved = unsavable(model)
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

    def restart(self) -> None:
        self._has_stepped = self._has_updated = False

    def before_saving(self) -> None:
        if members := self._members():
            members[0].group[_HAVE_MOVED] = any(bool(member.param.any()) for member in members)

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
                "Load the model's state after creating the optimizer, or call load_adapter(). In Lightning, add "
                "MemoptCallback."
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
        if stray := next((member for member in members if member.param in self._unsaved), None):
            raise OptionError(f"{stray.label} has a gradient, but no adapter could hold it. Leave it frozen.")
        if members and not self._has_stepped:
            self._warn_of_unreached()
            self._has_stepped = True

    def summary(self) -> str:
        if not self._overlays:
            return ""
        counts = sorted({len(overlay.columns) for overlay in self._overlays.values()})
        span = f"{counts[0]} to {counts[-1]}" if len(counts) > 1 else counts[0]
        size = sum(overlay.width * len(overlay.weight) for overlay in self._overlays.values())
        share = sum(map(Tensor.numel, self._overlays)) / size
        return (
            f"Over the quantised base, {len(self._overlays)} linear layers train {span} columns each, "
            f"{share:.1%} of their weights, and are saved as a LoRA adapter of rank {counts[-1]}."
            + (f" {self._frozen_weights:,} weights of other layers are frozen." if self._frozen_weights else "")
        )
