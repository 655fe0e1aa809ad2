"""Running a column method's rule in plain torch, and adding its update to the weights.

This is the definition that fused kernels are tested against.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from memopt_core.engine.advice import FragmentAdvice
from memopt_core.engine.method import Parts
from memopt_core.gradients import store_for
from memopt_core.gradients.columns import Columns
from memopt_core.gradients.selection import SelectedGradient
from memopt_core.kernels.interface import compute_dtype
from memopt_core.kernels.matrices import MatrixSum
from memopt_core.kernels.noise import MOMENT_STREAM
from memopt_core.kernels.reference.columns import add_to_columns, selected_columns, store_slots
from memopt_core.kernels.reference.rounding import bounded
from memopt_core.optimizers.columns.layout import ColumnAxes, axis_of, layer_width, sides_of, width_of
from memopt_core.optimizers.columns.new_weights import NewWeights
from memopt_core.optimizers.columns.selection import FixedColumns, count_of
from memopt_core.state import Buffer, Replicated, State
from memopt_core.state.member import Member, Members, Owner, Part
from memopt_core.stats.recording import Observer, Record

# From the columns' gradient, the state and the options, to the columns' update and the state's new values.
Rule = Callable[[Tensor, State, Any], tuple[Tensor, State]]


def like_columns(member: Member[Any], dtype: torch.dtype) -> Buffer:
    """Declare a buffer with an entry for each selected weight."""
    (outer, _, inner), axis = sides_of(member), axis_of(member)
    shape = outer, count_of(member), inner
    if axis > 0:
        return Buffer(shape, dtype, shard_axis=0, run=math.prod(member.param.shape[1:axis]))

    def in_use() -> Tensor:
        """Shards are cut across the columns, and every rank has a slot for each selected one."""
        assert member.shard is not None
        columns, own = member.state["columns"], member.shard.span(len(member.param))
        is_own: Tensor = (columns >= own.start) & (columns < own.stop)
        return is_own[:, None]

    return Buffer(shape, dtype, shard_axis=Replicated(in_use))


def thin_gradient(member: Member[Any], grad: SelectedGradient[Columns]) -> Tensor:
    """Return the selected columns' gradient in their thin shape, in fp32 or better."""
    layout, values = grad.selection.layout, grad.values
    if grad.scales is not None:
        values = member.kernels.read_sum(MatrixSum(None, values, grad.scales), slice(None), slice(None))
    thin = values.view(layout.thin_shape) if grad.is_compact else selected_columns(values, layout)
    return bounded(thin.to(compute_dtype(member.param.dtype)))


def run_rule(rule: Rule, member: Member[Any], grad: SelectedGradient[Columns]) -> Tensor:
    """Return the rule's update, and store the state that it returns. The rule sees only fp32 or better."""
    layout, dtype = grad.selection.layout, compute_dtype(member.param.dtype)
    halves = [name for name, value in member.state.items() if getattr(value, "dtype", None) == torch.bfloat16]
    state = member.state | {name: member.state[name].to(dtype) for name in halves}
    update, changed = rule(thin_gradient(member, grad), state, member.options)
    for place, (name, value) in enumerate(changed.items()):
        store_slots(member.state[name], value, layout, member.noise_key ^ MOMENT_STREAM, high=place % 2 == 1)
    return update


class WeightTarget(Observer):
    """Adds each update to the weight itself, and reports how many columns have ever changed."""

    def apply(self, member: Member[Any], columns: Columns, update: Tensor, lr: float, decay: float) -> None:
        """`w[I] ← decay·w[I] - lr·update`, rounded stochastically if the weights are in half precision."""
        with member.flat_weights() as weights:
            add_to_columns(weights, columns.layout, update, lr, decay, member.noise_key)

    def measure(self, members: Members, record: Record) -> None:
        for member in (member for member in members if member.compressed):
            share = count_of(member) / layer_width(member)
            weights = member.param.numel() // width_of(member) * layer_width(member)
            record.add_share("density", share * weights, weights)
            record.add_share("ever_updated_share", min(1, share * (member.state["round"] + 1)) * weights, weights)


def column_parts(selection: FixedColumns, *others: Callable[[Owner], Part]) -> Parts:
    """Return the parts of a method that trains this selection, with any of its own."""
    return Parts(
        partial(store_for, selector=selection), (*others, NewWeights, ColumnAxes, WeightTarget, FragmentAdvice)
    )
