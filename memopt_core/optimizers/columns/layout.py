"""Which parameters train by columns, and which dimension of each holds them."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn

from memopt_core.engine.roles import input_axes, is_new_or_small
from memopt_core.gradients.virtual import has_virtual_gradient
from memopt_core.options import Fragments
from memopt_core.state.member import Member, Members, Part, Role

_AXES = "column_axes"  # a list beside each group's parameters
BASES = "delta_bases"  # another, which describes the layer beneath each overlay
NEW = "new_weights"  # another: True, False or a `New`, and None until the model is known


def is_excluded(name: str, exclude_layers: Fragments) -> bool:
    return any(fragment in name.lower() for fragment in exclude_layers)


def has_columns(param: Tensor, name: str, role: Role, exclude_layers: Fragments) -> bool:
    return param.dim() > 1 and role != "norm" and not is_new_or_small(role) and not is_excluded(name, exclude_layers)


def axis_of(member: Member[Any]) -> int:
    """Return the dimension that runs over the input features. Without a model, it is the second."""
    axis: int = member.group[_AXES][member.place] if _AXES in member.group else 1
    return max(0, min(axis, member.param.dim() - 1))


def width_of(member: Member[Any]) -> int:
    """Return how many columns the whole parameter has."""
    return member.param.shape[axis_of(member)] if member.param.dim() else 1


def base_of(member: Member[Any]) -> tuple[int, float] | None:
    """Return the number of columns and the RMS of the layer that this member is the change of, if it is one."""
    bases: list[tuple[int, float] | None] = member.group.get(BASES, [])
    return bases[member.place] if member.place < len(bases) else None


class New(NamedTuple):
    """Which columns and rows of a tensor have never been trained. Groups hold it as a plain tuple."""

    columns: Sequence[int] = ()
    rows: Sequence[int] = ()
    only_rows: bool = False  # whether the rest is to stay as it is


_NOTHING_NEW = New()


def is_new(member: Member[Any]) -> bool:
    """Whether the whole tensor trains, since none of it has been trained."""
    return NEW in member.group and member.group[NEW][member.place] is True


def new_parts(member: Member[Any]) -> New:
    found = member.group[NEW][member.place] if NEW in member.group else None
    return New(*found) if found and found is not True else _NOTHING_NEW


def layer_width(member: Member[Any]) -> int:
    base = base_of(member)
    return width_of(member) if base is None else base[0]


def sides_of(member: Member[Any]) -> tuple[int, int, int]:
    """Return the sizes of this rank's weights before, along and after the columns' dimension."""
    shape, axis = member.weights.shape or (1,), axis_of(member)
    return math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])


def has_chosen_columns(member: Member[Any]) -> bool:
    """Whether state or a waiting gradient already depends on the axis. A dense gradient does not."""
    return bool(member.state) or has_virtual_gradient(member.param)


class ColumnAxes(Part):
    """Reads each parameter's axis from the model, and keeps it in the groups so that checkpoints have it."""

    def admit(self, members: Members) -> None:
        for group in self.owner.param_groups:
            group.setdefault(_AXES, [1] * len(group["params"]))

    def attach(self, model: nn.Module) -> None:
        axes = input_axes(model)
        for member in self.owner.members():
            if not has_chosen_columns(member) and member.param in axes:
                member.group[_AXES][member.place] = axes[member.param]

    def check_loaded(self, members: Members) -> str | None:
        for member in members:
            axes = member.group.get(_AXES)
            fits = isinstance(axes, list) and len(axes) == len(member.group["params"])
            if not fits or member.group[_AXES][member.place] not in range(9):
                return f"a group's `{_AXES}` does not match its parameters"
        return None
