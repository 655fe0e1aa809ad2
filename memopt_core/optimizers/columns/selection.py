"""Which columns train. Each matrix has one random order of its columns, and a *round* trains the next few."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from memopt_core.gradients.columns import Columns
from memopt_core.gradients.selection import Selector
from memopt_core.kernels.adafactor import code_width
from memopt_core.kernels.layout import ColumnLayout
from memopt_core.kernels.noise import noise_key
from memopt_core.kernels.reference.rounding import noise_bits
from memopt_core.optimizers.columns.layout import axis_of, is_new, sides_of, width_of
from memopt_core.options import AdamOptions, Fragments, option
from memopt_core.state import Buffer, Declaration, Replicated, Scalar, State
from memopt_core.state.member import Member


@dataclass(frozen=True)
class ColumnOptions(AdamOptions):
    exclude_layers: Fragments = option((), "Name fragments that stay dense")
    compact_grads: bool = option(
        False, "Keep only the selected columns of each gradient; integrations turn it on", per_group=False, saved=False
    )

    def columns_among(self, width: int) -> int:
        """Return how many of a matrix's columns train at a time."""
        raise NotImplementedError


def count_of(member: Member[Any]) -> int:
    return (
        width_of(member) if member.role == "delta" or is_new(member) else member.options.columns_among(width_of(member))
    )


def random_columns(seed: int, index: int, width: int, count: int, number: int = 0) -> Tensor:
    """Return round `number`'s sorted columns of a matrix. They depend only on these numbers, so every rank agrees."""
    order = noise_bits(noise_key(seed, 0, index), torch.arange(width, device="cpu")).argsort(stable=True)
    return order.roll(-(number * count % max(width, 1)))[:count].sort().values.int()


def columns_of_round(member: Member[Any], number: int) -> Tensor:
    columns = random_columns(member.options.seed, member.index, width_of(member), count_of(member), number)
    return (columns.pin_memory() if member.param.is_cuda else columns).to(member.param.device, non_blocking=True)


class FixedColumns(Selector[Columns]):
    """Selects the first round's columns for the whole run."""

    chooses_ahead = spans_shards = True

    def round_at(self, member: Member[Any], step: int) -> int:
        return 0

    def declare(self, member: Member[Any]) -> Declaration:
        """Return the state that the selection keeps."""

        def is_safe() -> bool:
            columns = member.state["columns"]
            in_order = ((columns >= 0) & (columns < width_of(member))).all() & (columns.diff() > 0).all()
            return not member.state["selected_at"] or bool(in_order)

        columns = Buffer((count_of(member),), torch.int32, is_safe, Replicated())
        return {"columns": columns, "round": Scalar(), "selected_at": Scalar(at_most=member.steps_taken)}

    def choose(self, member: Member[Any], step: int) -> Columns:
        state, number, shard, axis = member.state, self.round_at(member, step), member.shard, axis_of(member)
        is_held = state.get("selected_at") and state["round"] == number
        columns = state["columns"] if is_held else columns_of_round(member, number)
        first_row = 0 if shard is None else shard.span(len(member.param)).start
        is_cut, origin = shard is not None and axis == 0, first_row * math.prod(member.param.shape[1:])
        layout = ColumnLayout(*sides_of(member), columns, first_row * is_cut, origin, is_cut)
        return Columns(layout, member.weights.shape, axis, number)

    def lasts(self, selection: Columns, state: State) -> bool:
        return state.get("columns") is selection.layout.columns and bool(state.get("selected_at"))

    def advance(self, member: Member[Any], columns: Columns) -> bool:
        """Record this step's columns in the state, and return whether they begin a round."""
        state = member.state
        is_new = not state["selected_at"] or state["round"] != columns.round
        if is_new:
            state.update(columns=columns.layout.columns, round=columns.round, selected_at=state["step"])
        return is_new

    def count(self, member: Member[Any]) -> int:
        outer, _, inner = sides_of(member)
        return outer * count_of(member) * inner

    def row_length(self, member: Member[Any]) -> int:
        return code_width(count_of(member), sides_of(member)[2])

    def selects_all(self, member: Member[Any]) -> bool:
        return count_of(member) == width_of(member)

    def kept_inputs(self, member: Member[Any], side: int) -> int | None:
        return count_of(member) if axis_of(member) == member.param.dim() - 2 + side else None


class RotatingColumns(FixedColumns):
    """Moves on to the next columns, wrapping round. The method's options must say how often, as `interval`."""

    def round_at(self, member: Member[Any], step: int) -> int:
        interval: int = member.options.interval
        return (step - 1) // interval if interval else 0

    def lasts(self, selection: Columns, state: State) -> bool:
        return False
