"""ColumnAdam: Adam on a few input features of each matrix at a time.

It builds on NanoAdam's moving selection (Zhou and others, "Pay Attention to Small Weights") and on PaCA's fixed
columns (Woo and others, "Partial Connection Adaptation").
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor, nn

from memopt_core.engine.advice import FragmentAdvice
from memopt_core.engine.dense import declare_moments
from memopt_core.engine.optimizer import MemoptOptimizer
from memopt_core.engine.parts import Parts
from memopt_core.engine.roles import input_axes, is_new_or_small
from memopt_core.gradients.columns import Columns
from memopt_core.gradients.compact.store import SelectedStore
from memopt_core.kernels.layout import ColumnLayout, selected_count
from memopt_core.kernels.noise import noise_key
from memopt_core.kernels.reference.rounding import noise_bits
from memopt_core.options import AdamOptions, Fragments, Group, option
from memopt_core.state import Buffer, Declaration, Replicated, Scalar
from memopt_core.state.member import Member, Role
from memopt_core.state.part import Members
from memopt_core.stats.recording import Observer, Record

_AXES = "column_axes"  # a list beside each group's parameters


@dataclass(frozen=True)
class ColumnAdamOptions(AdamOptions):
    density: float = option(
        0.05, "The share of each matrix's columns that a round trains", above=0, at_most=1, fixed=True
    )
    interval: int = option(100, "Steps in a round; 0 never moves to other columns", at_least=0)
    lr_scale: float | None = option(None, "Multiplies `lr` for the columns; by default `1 / density`", above=0)
    exclude_layers: Fragments = option((), "Name fragments that stay dense")
    state_dtype: Literal["float32", "bfloat16"] = option("float32", "Precision of the moments")
    compact_grads: bool = option(
        False, "Keep only the selected columns of each gradient; integrations turn it on", per_group=False, saved=False
    )

    @property
    def column_lr(self) -> float:
        return self.lr * (1 / self.density if self.lr_scale is None else self.lr_scale)

    def round_at(self, step: int) -> int:
        return (step - 1) // self.interval if self.interval else 0

    def moment_dtype(self, weights: torch.dtype) -> torch.dtype:
        return torch.bfloat16 if self.state_dtype == "bfloat16" else super().moment_dtype(weights)


ColumnMember = Member[ColumnAdamOptions]


def _axis(member: ColumnMember) -> int:
    axis: int = member.group[_AXES][member.place] if _AXES in member.group else 1
    return min(axis, member.param.dim() - 1)


def _width(member: ColumnMember) -> int:
    return member.param.shape[_axis(member)] if member.param.dim() else 1


def _chosen(member: ColumnMember) -> int:
    return selected_count(_width(member), member.options.density)


def _sides(member: ColumnMember) -> tuple[int, int, int]:
    shape, axis = member.weights.shape or (1,), max(_axis(member), 0)
    return math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])


def _columns_of_round(member: ColumnMember, number: int) -> Tensor:
    """Weights and gradients play no part, so zeros, ties and shards change nothing."""
    width, chosen = _width(member), _chosen(member)
    places = torch.arange(width, device="cpu")
    order = noise_bits(noise_key(member.options.seed, 0, member.index), places).argsort(stable=True)
    columns = order.roll(-(number * chosen % max(width, 1)))[:chosen].sort().values.int()
    return (columns.pin_memory() if member.param.is_cuda else columns).to(member.param.device, non_blocking=True)


def _sharding_of_moments(member: ColumnMember) -> dict[str, Any]:
    if _axis(member) > 0:
        return {"shard_axis": 0, "run": math.prod(member.param.shape[1 : _axis(member)])}

    def in_use() -> Tensor:
        """Shards are cut across the columns, and every rank has a slot for each chosen one."""
        assert member.shard is not None
        columns, own = member.state["columns"], member.shard.span(len(member.param))
        is_own: Tensor = (columns >= own.start) & (columns < own.stop)
        return is_own[:, None]

    return {"shard_axis": Replicated(in_use)}


class _InTurn:
    chooses_ahead = spans_shards = True

    def choose(self, member: ColumnMember, step: int) -> Columns:
        state, number, shard = member.state, member.options.round_at(step), member.shard
        is_held = state.get("selected_at") and state["round"] == number
        columns = state["columns"] if is_held else _columns_of_round(member, number)
        first_row = 0 if shard is None else shard.span(len(member.param)).start
        is_cut, origin = shard is not None and _axis(member) == 0, first_row * math.prod(member.param.shape[1:])
        layout = ColumnLayout(*_sides(member), columns, first_row * is_cut, origin, is_cut)
        return Columns(layout, member.weights.shape, _axis(member))

    def count(self, member: ColumnMember) -> int:
        outer, _, inner = _sides(member)
        return outer * _chosen(member) * inner

    def kept_inputs(self, member: ColumnMember, side: int) -> int | None:
        return _chosen(member) if _axis(member) == member.param.dim() - 2 + side else None

    def compact_obstacle(self, group: Group) -> str | None:
        return None


def _unambiguous(grad: Tensor, selection: Columns) -> Tensor:
    """Kernels tell compact from dense by the length, and a cut shard may have as many slots as weights."""
    if not (selection.layout.is_cut and grad.dim() == 1 and len(grad) == selection.shape.numel()):
        return grad
    dense = grad.new_zeros(selection.shape)
    selection.scatter(grad, dense)
    return dense


class _Axes(Observer):
    """Which dimension of each parameter has its input features. Without a model, it is the second."""

    def admit(self, members: Members) -> None:
        for group in self.owner.param_groups:
            group.setdefault(_AXES, [1] * len(group["params"]))

    def attach(self, model: nn.Module) -> None:
        axes = input_axes(model)
        for member in self.owner.members():
            if not member.state and member.param.grad is None and member.param in axes:
                member.group[_AXES][member.place] = axes[member.param]

    def check_loaded(self, members: Members) -> str | None:
        for member in members:
            axes = member.group.get(_AXES)
            if (
                not isinstance(axes, list)
                or len(axes) != len(member.group["params"])
                or axes[member.place] not in range(9)
            ):
                return f"a group's `{_AXES}` does not match its parameters"
        return None

    def measure(self, members: Members, record: Record) -> None:
        for member in (member for member in members if member.compressed):
            share, weights = _chosen(member) / _width(member), member.param.numel()
            record.add_share("density", share * weights, weights)
            record.add_share("ever_updated_share", min(1, share * (member.state["round"] + 1)) * weights, weights)


class ColumnAdam(MemoptOptimizer[ColumnAdamOptions]):
    """Takes AdamW's learning rate. Each round trains the next few columns of every matrix, from fresh moments."""

    method = "column_adam"
    schema = ColumnAdamOptions
    parts = Parts(partial(SelectedStore, selector=_InTurn()), (_Axes, FragmentAdvice))
    store: SelectedStore[Columns]
    group_switch = "sparse"

    def compresses(self, param: Tensor, name: str, role: Role, options: ColumnAdamOptions) -> bool:
        is_excluded = any(fragment in name.lower() for fragment in options.exclude_layers)
        return param.dim() > 1 and role != "norm" and not is_new_or_small(role) and not is_excluded

    def check(self, member: ColumnMember) -> None:
        if not any(member.group["names"]) and "sparse" not in member.group:
            member.options.refuse_idle(["exclude_layers"], "pass model.named_parameters() so that it has names")

    def declare(self, member: ColumnMember) -> Declaration:
        (outer, _, inner), chosen = _sides(member), _chosen(member)

        def is_safe() -> bool:
            columns = member.state["columns"]
            in_order = ((columns >= 0) & (columns < _width(member))).all() & (columns.diff() > 0).all()
            return not member.state["selected_at"] or bool(in_order)

        dtype = member.options.moment_dtype(member.param.dtype)
        moments = declare_moments((outer, chosen, inner), dtype, **_sharding_of_moments(member))
        counts = {"round": Scalar(), "selected_at": Scalar(at_most=member.steps_taken)}
        return moments | {"columns": Buffer((chosen,), torch.int32, is_safe, Replicated())} | counts

    def update(self, bucket: Sequence[ColumnMember]) -> None:
        options = bucket[0].options
        for member in bucket:
            state = member.state
            grad, selection = self.store.selected(member, state["step"])
            if selection.layout.columns is not state["columns"]:
                state["exp_avg"].zero_(), state["exp_avg_sq"].zero_()
                state.update(columns=selection.layout.columns, round=options.round_at(state["step"]))
                state["selected_at"] = state["step"]
            step = member.adam_step(options.column_lr, options.betas, options.eps)
            age = state["step"] - state["selected_at"] + 1
            self.launches.add(member, _unambiguous(grad, selection), age, step, selection.layout)
