"""Where a column method's update goes."""

from typing import Any

from torch import Tensor

from memopt_core.gradients.columns import Columns
from memopt_core.kernels.reference.columns import add_to_columns
from memopt_core.optimizers.columns.layout import layer_width, width_of
from memopt_core.optimizers.columns.selection import count_of
from memopt_core.state.member import Member
from memopt_core.state.part import Members
from memopt_core.stats.recording import Observer, Record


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
