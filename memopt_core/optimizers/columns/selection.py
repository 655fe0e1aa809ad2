"""Which columns train. Each matrix has one random order of its columns, and a *round* trains the next few."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from memopt_core.distributed.shards import is_sharded
from memopt_core.gradients.columns import Columns, ColumnsAndRows
from memopt_core.gradients.selection import Selector
from memopt_core.kernels.adafactor import code_width
from memopt_core.kernels.layout import ColumnLayout
from memopt_core.kernels.noise import noise_key
from memopt_core.kernels.reference.rounding import noise_bits
from memopt_core.optimizers.columns.layout import axis_of, is_new, new_parts, sides_of, width_of
from memopt_core.options import AdamOptions, Fragments, Indices, option
from memopt_core.state import Buffer, Declaration, Replicated, Scalar, State
from memopt_core.state.member import Member


@dataclass(frozen=True)
class ColumnOptions(AdamOptions):
    exclude_layers: Fragments = option((), "Name fragments that stay dense")
    new_tokens: Indices = option(
        (),
        "Tokens that the base has but never trained. Their rows train whole",
        at_least=0,
        per_group=False,
        fixed=True,
    )
    compact_grads: bool = option(
        False, "Keep only the selected columns of each gradient; integrations turn it on", per_group=False, saved=False
    )

    def columns_among(self, width: int) -> int:
        """Return how many of a matrix's columns train at a time."""
        raise NotImplementedError


def count_of(member: Member[Any]) -> int:
    """Return how many columns train at a time. FSDP2's shards train a tensor with new rows whole."""
    width, (columns, rows, only_rows) = width_of(member), new_parts(member)
    if member.role == "delta" or is_new(member) or (rows and is_sharded(member.param)):
        return width
    count: int = 0 if only_rows else min(width, member.options.columns_among(width) + len(columns))
    return count


def rows_of(member: Member[Any]) -> Sequence[int]:
    """Return the rows that train whole beside the columns."""
    return rows if (rows := new_parts(member).rows) and count_of(member) < width_of(member) else ()


def random_columns(seed: int, index: int, width: int, count: int, number: int = 0, new: Sequence[int] = ()) -> Tensor:
    """Return round `number`'s sorted columns of a matrix, which include the `new` ones. Every rank draws the same."""
    order = noise_bits(noise_key(seed, 0, index), torch.arange(width, device="cpu")).argsort(stable=True)
    always = order.new_tensor(new[:count])
    order, count = order[~torch.isin(order, always)], count - len(always)
    return torch.cat([always, order.roll(-(number * count % max(len(order), 1)))[:count]]).sort().values.int()


def columns_of_round(member: Member[Any], number: int) -> Tensor:
    columns = random_columns(
        member.options.seed, member.index, width_of(member), count_of(member), number, new_parts(member).columns
    )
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
        if rows := rows_of(member):
            return ColumnsAndRows(layout, member.weights.shape, rows, number)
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
        return outer * count_of(member) * inner + len(rows_of(member)) * width_of(member)

    def row_length(self, member: Member[Any]) -> int:
        return code_width(count_of(member), sides_of(member)[2]) or 1

    def selects_all(self, member: Member[Any]) -> bool:
        return count_of(member) == width_of(member)

    def kept_inputs(self, member: Member[Any], side: int) -> int | None:
        return count_of(member) if axis_of(member) == member.param.dim() - 2 + side and not rows_of(member) else None


class RotatingColumns(FixedColumns):
    """Moves on to the next columns, wrapping round. The method's options must say how often, as `interval`."""

    def round_at(self, member: Member[Any], step: int) -> int:
        interval: int = member.options.interval
        return (step - 1) // interval if interval else 0

    def lasts(self, selection: Columns, state: State) -> bool:
        return False
