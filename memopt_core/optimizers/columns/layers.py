"""What kind of layer each parameter belongs to, and freezing all but the linear ones."""

import weakref
from typing import Any

import torch
from torch import Tensor, nn

from memopt_core.engine.roles import layer_kinds
from memopt_core.gradients.hooks import HookSet
from memopt_core.optimizers.columns.layout import has_chosen_columns, is_excluded, is_new, new_parts
from memopt_core.options import OptionError
from memopt_core.state.member import Member, Members, Owner, Part

_KINDS = "layer_kinds"  # a list beside each group's parameters
_FROZEN_BY: "weakref.WeakValueDictionary[int, LinearOnly]" = weakref.WeakValueDictionary()


def kind_of(member: Member[Any]) -> str:
    """Return `linear`, `experts` or `other`. Without a model, any matrix is taken for a linear layer's."""
    kinds = member.group.get(_KINDS)
    return kinds[member.place] if kinds else "linear" if member.param.dim() == 2 else "other"


def is_stacked(member: Member[Any]) -> bool:
    return member.param.dim() == 3 and kind_of(member) == "experts"


class LayerKinds(Part):
    """Reads each parameter's kind from the model, and keeps it in the groups so that checkpoints have it."""

    def admit(self, members: Members) -> None:
        for member, kind in [(member, kind_of(member)) for member in members if _KINDS not in member.group]:
            member.group.setdefault(_KINDS, []).append(kind)

    def attach(self, model: nn.Module) -> None:
        kinds = layer_kinds(model)
        for member in self.owner.members():
            if not has_chosen_columns(member) and member.param in kinds:
                member.group[_KINDS][member.place] = kinds[member.param]

    def check_loaded(self, members: Members) -> str | None:
        for group in (member.group for member in members if not member.place):
            if not isinstance(group.get(_KINDS), list) or len(group[_KINDS]) != len(group["params"]):
                return f"a group's `{_KINDS}` does not match its parameters"
        return None


def _is_left_out(member: Member[Any]) -> bool:
    if (
        member.options.layers != "linear"
        or member.role in ("adapter", "delta", "task_head")
        or is_new(member)
        or new_parts(member).only_rows
    ):
        return False
    is_linear = kind_of(member) == "linear" and member.role in ("other", "pooler")
    return not (is_linear or is_excluded(member.name, member.options.exclude_layers))


def start_graph(module: nn.Module, args: Any, output: Any) -> Any:
    """Make a frozen layer's output require a gradient. Reentrant checkpointing trains no block whose input does not."""
    if torch.compiler.is_compiling() or not torch.is_grad_enabled() or not isinstance(output, Tensor):
        return None
    return None if output.requires_grad else output.detach().requires_grad_().clone()


def _unfreeze(groups: list[Any], frozen: set[int]) -> None:
    params = [param for group in groups for param in group["params"]]
    for index in frozen:
        if index < len(params):
            params[index].requires_grad_()
    frozen.clear()


class LinearOnly(Part):
    """With `layers="linear"`, freezes what a LoRA server could not load, for as long as the optimizer has its hooks."""

    def __init__(self, owner: Owner) -> None:
        super().__init__(owner)
        self._hooks = HookSet()
        self._frozen: set[int] = set()  # by index, since FSDP2 replaces the parameters
        self._groups: list[Any] = []
        weakref.finalize(self, _unfreeze, self._groups, self._frozen).atexit = False

    def _freeze(self) -> None:
        _unfreeze(self._groups, self._frozen)
        self._groups[:], members = self.owner.param_groups, list(self.owner.members())
        for earlier in {_FROZEN_BY.get(id(member.param)) for member in members} - {self}:
            if earlier is not None:  # it would otherwise unfreeze them later, or leave them frozen for us
                earlier.remove_hooks()
        left_out = [member for member in members if member.param.requires_grad and _is_left_out(member)]
        if left_out and len(left_out) == sum(member.param.requires_grad for member in members):
            raise OptionError("layers='linear' leaves nothing to train, since no linear layer is trainable. Remove it.")
        for member in left_out:
            member.param.requires_grad_(False).grad = None
            _FROZEN_BY[id(member.param)] = self
            self._frozen.add(member.index)

    def admit(self, members: Members) -> None:
        if members and not any(name for group in self.owner.param_groups for name in group["names"]):
            members[0].options.refuse_idle(["layers"], "pass model.named_parameters() so that it can tell them apart")
        self._freeze()

    def restart(self) -> None:
        self._freeze()

    def attach(self, model: nn.Module) -> None:
        self._hooks.remove()
        self._freeze()
        matrices = {member.param for member in self._members() if member.param.dim() > 1}
        for module in model.modules() if matrices else ():
            if not matrices.isdisjoint(module.parameters(recurse=False)):
                self._hooks.add(module.register_forward_hook(start_graph))

    def remove_hooks(self) -> None:
        self._hooks.remove()
        _unfreeze(self._groups, self._frozen)

    def _members(self) -> Members:
        return [member for member in self.owner.members() if member.index in self._frozen]

    def prepare(self, members: Members) -> None:
        if stray := next(filter(_is_left_out, members), None):
            raise OptionError(
                f"{stray.label} has a gradient, but layers='linear' does not train it. Leave it frozen, or add it to "
                "exclude_layers. After remove_hooks(), call attach(model)."
            )

    def summary(self) -> str:
        weights = sum(member.param.numel() for member in self._members())
        return f"layers=linear freezes the other {weights:,} weights." if weights else ""
