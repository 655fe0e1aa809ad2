"""ColumnAdafactor: Adafactor on a fixed few input features of each matrix, at AdamW's learning rate.

The rule is Shazeer and Stern's ("Adafactor: Adaptive Learning Rates with Sublinear Memory Cost"), and the fixed columns
are PaCA's (Woo and others, "Partial Connection Adaptation"). Clipping by row, the damping and the scale are ours.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

from torch import Tensor

from memopt_core.engine.advice import MAX_RELATIVE_STEP, RateAdvice
from memopt_core.engine.optimizer import MemoptOptimizer
from memopt_core.gradients.columns import Columns
from memopt_core.gradients.selected import SelectedStore
from memopt_core.kernels import is_reference
from memopt_core.kernels.adafactor import TINY
from memopt_core.kernels.layout import selected_count
from memopt_core.optimizers.columns.factored import Means, declare_factors, run_factored_rule, run_fused
from memopt_core.optimizers.columns.layers import LayerKinds, LinearOnly
from memopt_core.optimizers.columns.layout import has_columns
from memopt_core.optimizers.columns.quantised.target import OverlayTarget
from memopt_core.optimizers.columns.rule import WeightTarget, column_parts
from memopt_core.optimizers.columns.scale import CappedScale, capped_rates
from memopt_core.optimizers.columns.selection import ColumnOptions, FixedColumns
from memopt_core.options import Betas, Group, OptionError, option
from memopt_core.state import Declaration, State
from memopt_core.state.member import Member, Role

_SELECTION = FixedColumns()
_DENSITY = 0.05


@dataclass(frozen=True)
class ColumnAdafactorOptions(ColumnOptions):
    betas: Betas = option(
        (0.9, 0.999), "Decay rates of the two moments; only dense parameters have the first", at_least=0, below=1
    )
    density: float | None = option(
        None, f"The share of each matrix's columns that train; by default {_DENSITY}", above=0, at_most=1, fixed=True
    )
    rank: int | None = option(None, "How many columns of each matrix train, in place of `density`", above=0, fixed=True)
    lr_scale: float | None = option(
        None, "Multiplies `lr` for the columns, in place of the scale and its cap", above=0, fixed=True
    )
    max_relative_step: float = option(
        MAX_RELATIVE_STEP, "Caps the columns' rate at this share of their tensor's RMS", above=0, fixed=True
    )
    layers: Literal["all", "linear"] | None = option(
        None,
        "`linear`, the default on a quantised model, trains only linear layers and new heads",
        per_group=False,
        fixed=True,
    )
    grad_storage: Literal["dense", "int8", "release"] = option(
        "dense", "How the columns' gradients wait for the step", per_group=False, saved=False
    )

    @classmethod
    def respelled(cls, group: Group, defaults: Mapping[str, Any]) -> Group:
        """Let a group's `rank` override the optimizer's `density`, and the reverse."""
        return {"rank": None, "density": None} | group if group.keys() & {"rank", "density"} else group

    @classmethod
    def resolved(cls, group: Group) -> Group:
        density = group["density"] or (None if group["rank"] else _DENSITY)
        return group | {"density": density, "layers": group["layers"] or "all"}

    def check_combination(self) -> None:
        if self.rank is not None and self.density is not None:
            raise OptionError("rank and density both say how many columns train. Give only one of them.")
        if self.lr_scale is not None:
            self.refuse_idle(["max_relative_step"], "remove lr_scale")

    def columns_among(self, width: int) -> int:
        return min(width, self.rank or -(-selected_count(width, self.density or _DENSITY) // 8) * 8)


def adafactor(
    grad: Tensor, state: State, options: ColumnAdafactorOptions, mean: Means, clip: float
) -> tuple[Tensor, State]:
    """Return the update for a stack of matrices with `k` columns, and the new second moments."""
    beta2, squares = options.betas[1], grad * grad
    r = beta2 * state["row_var"] + (1 - beta2) * (mean.of_each_row(squares) + TINY)
    c = beta2 * state["col_var"] + (1 - beta2) * (mean.of_each_column(squares) + TINY)
    relative = c / (c / c.shape[-1]).sum(-1, keepdim=True)
    update = grad / ((r / (1 - beta2 ** state["step"])).sqrt() * relative.sqrt() + options.eps)
    # By row, or a row that seldom has a gradient would take a huge step.
    update = update / (mean.of_each_row(update * update).sqrt() / clip).clamp(min=1)
    # The lower median, without the columns that have had no gradient: if those were most, the rest would never move.
    unused = (c <= 2 * TINY).sum(-1, keepdim=True)
    median = c.sort().values.gather(-1, (c.shape[-1] + unused - 1) // 2)
    return update / (c / median).sqrt().clamp(min=1), {"row_var": r, "col_var": c}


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
        is_plain = role == "pooler" and options.layers == "linear"  # a dense change would be no low-rank adapter
        return role == "delta" or has_columns(param, name, "other" if is_plain else role, options.exclude_layers)

    def declare(self, member: Member[ColumnAdafactorOptions]) -> Declaration:
        return declare_factors(member) | CappedScale.declare(member) | _SELECTION.declare(member)

    def update(self, bucket: Sequence[Member[ColumnAdafactorOptions]]) -> None:
        CappedScale.set_for(bucket)
        gradients = [(member, self.store.selected(member)) for member in bucket]
        for member, grad in gradients:
            _SELECTION.advance(member, grad.selection)
            if is_reference(member.kernels):
                update = run_factored_rule(adafactor, member, grad) * member.state["scale"]
                self.part(WeightTarget).apply(member, grad.selection, update, member.options.lr, member.decay)
        run_fused((member, grad) for member, grad in gradients if not is_reference(member.kernels))
