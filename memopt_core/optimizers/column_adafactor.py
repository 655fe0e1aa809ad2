"""ColumnAdafactor: Adafactor on a fixed few input features of each matrix, at AdamW's learning rate.

The rule is Shazeer and Stern's ("Adafactor: Adaptive Learning Rates with Sublinear Memory Cost"), and the fixed columns
are PaCA's (Woo and others, "Partial Connection Adaptation"). Clipping by row, the damping and the scale are ours.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Literal

from torch import Tensor

from memopt_core.engine.advice import RateAdvice
from memopt_core.engine.optimizer import MemoptOptimizer
from memopt_core.gradients.columns import Columns
from memopt_core.gradients.selected import SelectedStore
from memopt_core.kernels import is_reference
from memopt_core.optimizers.columns.factored import (
    AdafactorOptions,
    Means,
    adafactor,
    adafactor_job,
    declare_factors,
    run_factored_rule,
    run_fused,
    trains_by_columns,
)
from memopt_core.optimizers.columns.layers import LayerKinds, LinearOnly
from memopt_core.optimizers.columns.new_weights import declare_rows, update_rows
from memopt_core.optimizers.columns.quantised.target import OverlayTarget
from memopt_core.optimizers.columns.rule import WeightTarget, column_parts
from memopt_core.optimizers.columns.scale import CappedScale, capped_rates
from memopt_core.optimizers.columns.selection import FixedColumns
from memopt_core.options import option
from memopt_core.state import Declaration, State
from memopt_core.state.member import Member, Role

_SELECTION = FixedColumns()
_DENSITY = 0.05


@dataclass(frozen=True)
class ColumnAdafactorOptions(AdafactorOptions):
    density: float | None = option(
        None, f"The share of each matrix's columns that train; by default {_DENSITY}", above=0, at_most=1, fixed=True
    )
    grad_storage: Literal["dense", "int8", "release"] = option(
        "dense", "How the columns' gradients wait for the step", per_group=False, saved=False
    )

    @classmethod
    def default_density(cls) -> float:
        return _DENSITY

    def overlay_columns(self, width: int, itemsize: int) -> int:
        """Cap them at 96 in bf16. With their gradient, that is less than rank-16 LoRA holds with AdamW's moments."""
        return min(super().overlay_columns(width, itemsize), 192 // itemsize)


def _rule(grad: Tensor, state: State, options: AdafactorOptions, mean: Means, clip: float) -> tuple[Tensor, State]:
    beta2 = options.betas[1]
    return adafactor(grad, state, beta2, 1 - beta2 ** state["step"], options, mean, clip)


class ColumnAdafactor(MemoptOptimizer[ColumnAdafactorOptions]):
    """Trains the same few columns of every matrix for the whole run, with a factored second moment and no momentum.

    Args:
        params: Parameters, `(name, parameter)` pairs or groups. A group's `sparse` says whether it trains by columns.
        lr: The learning rate that you would give AdamW.
        **options: Any of the method's options, which `memopt list` and its page describe.
    """

    method = "column_adafactor"
    schema = ColumnAdafactorOptions
    parts = column_parts(
        _SELECTION, CappedScale, partial(RateAdvice, rates=capped_rates), OverlayTarget, LinearOnly, LayerKinds
    )
    store: SelectedStore[Columns]
    group_switch = "sparse"
    updates_all_at_once = True

    def compresses(self, param: Tensor, name: str, role: Role, options: ColumnAdafactorOptions) -> bool:
        return trains_by_columns(param, name, role, options)

    def declare(self, member: Member[ColumnAdafactorOptions]) -> Declaration:
        return declare_factors(member) | CappedScale.declare(member) | _SELECTION.declare(member) | declare_rows(member)

    def update(self, bucket: Sequence[Member[ColumnAdafactorOptions]]) -> None:
        CappedScale.set_for(bucket)
        fused = []
        for member in bucket:
            selected = self.store.selected(member)
            _SELECTION.advance(member, selected.selection)
            if (grad := update_rows(member, selected)) is None:
                continue
            if is_reference(member.kernels):
                update = run_factored_rule(_rule, member, grad) * member.state["scale"]
                self.part(WeightTarget).apply(member, grad.selection, update, member.options.lr, member.decay)
            else:
                fused.append((member, adafactor_job(member, grad)))
        run_fused(fused)
