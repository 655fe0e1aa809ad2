"""Running a rule in plain torch. It is the definition that a method's fused kernels are tested against."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from memopt_core.gradients.columns import Columns
from memopt_core.gradients.selection import SelectedGradient
from memopt_core.gradients.virtual import VirtualGradient
from memopt_core.kernels.interface import compute_dtype
from memopt_core.kernels.noise import MOMENT_STREAM
from memopt_core.kernels.reference.columns import selected_columns, store_slots
from memopt_core.kernels.reference.rounding import bounded
from memopt_core.optimizers.columns.layout import axis_of, sides_of
from memopt_core.optimizers.columns.selection import count_of
from memopt_core.state import Buffer, Replicated, State
from memopt_core.state.member import Member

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
    layout = grad.selection.layout
    values = grad.values.clone() if isinstance(grad.values, VirtualGradient) else grad.values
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
