"""ColumnAdam: Adam on a few input features of each matrix at a time.

It builds on NanoAdam's moving selection (Zhou and others, "Pay Attention to Small Weights") and on PaCA's fixed
columns (Woo and others, "Partial Connection Adaptation").
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Literal

import torch
from torch import Tensor

from memopt_core.engine.adam import MOMENTS, adam_job, adam_step, run_adamw
from memopt_core.engine.advice import MAX_RELATIVE_STEP, Rate, RateAdvice
from memopt_core.engine.groups import peak_rate
from memopt_core.engine.optimizer import MemoptOptimizer
from memopt_core.engine.scale import ScaleCaps, cap_for, cap_of
from memopt_core.gradients.columns import Columns
from memopt_core.gradients.selected import SelectedStore
from memopt_core.gradients.selection import SelectedGradient
from memopt_core.kernels import is_reference
from memopt_core.kernels.jobs import AdamJob, AdamStep
from memopt_core.kernels.layout import selected_count
from memopt_core.optimizers.columns.layout import has_columns, width_of
from memopt_core.optimizers.columns.new_weights import declare_rows, update_rows
from memopt_core.optimizers.columns.rule import WeightTarget, column_parts, like_columns, run_rule
from memopt_core.optimizers.columns.scale import measured_sizes
from memopt_core.optimizers.columns.selection import ColumnOptions, RotatingColumns, count_of
from memopt_core.options import option
from memopt_core.state import Declaration, State
from memopt_core.state.member import Member, Members, Role

_SELECTION = RotatingColumns()


@dataclass(frozen=True)
class ColumnAdamOptions(ColumnOptions):
    density: float = option(
        0.05, "The share of each matrix's columns that a round trains", above=0, at_most=1, fixed=True
    )
    interval: int = option(0, "Steps in a round; 0 never moves to other columns", at_least=0)
    lr_scale: float | None = option(
        None, "Multiplies `lr` for the columns, in place of `1 / density` and its cap", above=0
    )
    max_relative_step: float = option(
        MAX_RELATIVE_STEP, "Caps the columns' rate at this share of their tensor's RMS", above=0, fixed=True
    )
    state_dtype: Literal["float32", "bfloat16"] = option("float32", "Precision of the moments")

    def columns_among(self, width: int) -> int:
        return selected_count(width, self.density)

    def moment_dtype(self, weights: torch.dtype) -> torch.dtype:
        return torch.bfloat16 if self.state_dtype == "bfloat16" else super().moment_dtype(weights)


def _scale(member: Member[ColumnAdamOptions], cap: float) -> float:
    """Return `1 / density` or the cap. A tensor so narrow or new that far more of it trains gets `n / k`."""
    options, width, count = member.options, width_of(member), count_of(member)
    return options.lr_scale or min(cap, width / count if count > 2 * width * options.density else 1 / options.density)


def _rates(members: Members) -> list[Rate]:
    rates = []
    for member, rms in measured_sizes(members):
        lr, options = peak_rate(member.group), member.options
        rate, uncapped = (lr * _scale(member, cap) for cap in (cap_of(member) or cap_for(member, rms), math.inf))
        rates.append(Rate(member, lr, rate, rms, options.max_relative_step, None if options.lr_scale else uncapped))
    return rates


def _steps_in_round(state: State) -> int:
    return int(state["step"] - state["selected_at"] + 1)


def adam(grad: Tensor, state: State, options: ColumnAdamOptions) -> tuple[Tensor, State]:
    """Return Adam's update for the selected columns, and the new moments."""
    (beta1, beta2), t = options.betas, _steps_in_round(state)
    m = beta1 * state["exp_avg"] + (1 - beta1) * grad
    v = beta2 * state["exp_avg_sq"] + (1 - beta2) * grad * grad
    return m / (1 - beta1**t) / ((v / (1 - beta2**t)).sqrt() + options.eps), {"exp_avg": m, "exp_avg_sq": v}


def _step(member: Member[ColumnAdamOptions]) -> AdamStep:
    return adam_step(member, _scale(member, cap_of(member) or math.inf))


def _fused_job(member: Member[ColumnAdamOptions], grad: SelectedGradient[Columns]) -> AdamJob:
    age, where = _steps_in_round(member.state), grad.selection.layout
    return adam_job(member, grad.values, age, _step(member), where=where, is_compact=grad.is_compact)


class ColumnAdam(MemoptOptimizer[ColumnAdamOptions]):
    """Trains a few columns of every matrix with AdamW. With an `interval`, each round takes the next few afresh.

    Args:
        params: Parameters, `(name, parameter)` pairs or groups. A group's `sparse` says whether it trains by columns.
        lr: The learning rate that you would give AdamW.
        **options: Any of the method's options, which `memopt list` and its page describe.
    """

    method = "column_adam"
    schema = ColumnAdamOptions
    parts = column_parts(_SELECTION, ScaleCaps, partial(RateAdvice, rates=_rates))
    store: SelectedStore[Columns]
    group_switch = "sparse"
    updates_all_at_once = True

    def compresses(self, param: Tensor, name: str, role: Role, options: ColumnAdamOptions) -> bool:
        return has_columns(param, name, role, options.exclude_layers)

    def declare(self, member: Member[ColumnAdamOptions]) -> Declaration:
        moment = like_columns(member, member.options.moment_dtype(member.param.dtype))
        return {"exp_avg": moment, "exp_avg_sq": moment} | _SELECTION.declare(member) | declare_rows(member)

    def update(self, bucket: Sequence[Member[ColumnAdamOptions]]) -> None:
        gradients = {}
        for member in bucket:
            selected = self.store.selected(member)
            if _SELECTION.advance(member, selected.selection):
                for name in MOMENTS:
                    member.state[name].zero_()
            if (grad := update_rows(member, selected)) is not None and is_reference(member.kernels):
                step = _step(member)
                self.part(WeightTarget).apply(member, grad.selection, run_rule(adam, member, grad), step.lr, step.decay)
            elif grad is not None:
                gradients[member.index] = grad
        fused = [member for member in bucket if member.index in gradients]
        run_adamw(fused, lambda member: _fused_job(member, gradients[member.index]))
