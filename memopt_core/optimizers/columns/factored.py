"""Adafactor on some columns of each matrix: its options, state and rule, and running the rule in torch or fused."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, NamedTuple, cast

from torch import Tensor

from memopt_core.distributed.shards import Shard
from memopt_core.engine.advice import MAX_RELATIVE_STEP
from memopt_core.engine.roles import is_token_table
from memopt_core.gradients.columns import Columns
from memopt_core.gradients.selection import SelectedGradient
from memopt_core.kernels.adafactor import LIVE_ROUNDS, OUTLIERS_ONE_IN, TINY, AdafactorJob, FusedAdafactor, Matrices
from memopt_core.kernels.interface import compute_dtype
from memopt_core.kernels.layout import ColumnLayout, selected_count
from memopt_core.optimizers.columns.layers import is_stacked
from memopt_core.optimizers.columns.layout import axis_of, has_columns, width_of
from memopt_core.optimizers.columns.rule import thin_gradient
from memopt_core.optimizers.columns.selection import ColumnOptions, count_of
from memopt_core.options import Betas, Group, OptionError, option
from memopt_core.state import Buffer, Declaration, Replicated, State, flat
from memopt_core.state.member import Member, Role

_OVERLAY_DENSITY = 0.05


def _rounded_share(width: int, density: float) -> int:
    return -(-selected_count(width, density) // 8) * 8


@dataclass(frozen=True)
class AdafactorOptions(ColumnOptions):
    gain: ClassVar[float] = 1.0  # the scale where every column trains, at a low rate

    betas: Betas = option(
        (0.9, 0.999), "Decay rates of the two moments; only dense parameters have the first", at_least=0, below=1
    )
    density: float | None = option(
        None, "The share of each matrix's columns that train", above=0, at_most=1, fixed=True
    )
    rank: int | None = option(None, "How many columns of each matrix train, in place of `density`", above=0, fixed=True)
    lr_scale: float | None = option(
        None, "Multiplies `lr` for the columns, in place of the scale and its cap", above=0, fixed=True
    )
    max_relative_step: float = option(
        MAX_RELATIVE_STEP, "Caps the columns' rate at this share of their tensor's RMS", above=0, fixed=True
    )
    faint_ratio: float = option(
        0.01,
        "Columns with less than this share of the others' second moment do not set its median",
        at_least=0,
        at_most=1,
    )
    layers: Literal["all", "linear"] | None = option(
        None,
        "`linear`, the default on a quantised model, trains only linear layers and new heads",
        per_group=False,
        fixed=True,
    )

    @classmethod
    def respelled(cls, group: Group, defaults: Mapping[str, Any]) -> Group:
        """Let a group's `rank` override the optimizer's `density`, and the reverse."""
        return {"rank": None, "density": None} | group if group.keys() & {"rank", "density"} else group

    @classmethod
    def resolved(cls, group: Group) -> Group:
        density = group["density"] or (None if group["rank"] else cls.default_density())
        return group | {"density": density, "layers": group["layers"] or "all"}

    def check_combination(self) -> None:
        if self.rank is not None and self.density is not None:
            raise OptionError("rank and density both say how many columns train. Give only one of them.")
        if self.lr_scale is not None:
            self.refuse_idle(["max_relative_step"], "remove lr_scale")

    @classmethod
    def default_density(cls) -> float:
        raise NotImplementedError

    def columns_among(self, width: int) -> int:
        return min(width, self.rank or _rounded_share(width, self.density or self.default_density()))

    def overlay_columns(self, width: int, itemsize: int) -> int:
        """Return how many columns each overlay has by default, given the layers' mean width."""
        return _rounded_share(width, _OVERLAY_DENSITY)


def trains_by_columns(param: Tensor, name: str, role: Role, options: AdafactorOptions) -> bool:
    is_plain = role == "pooler" and options.layers == "linear"  # a dense change would be no low-rank adapter
    return role == "delta" or has_columns(param, name, "other" if is_plain else role, options.exclude_layers)


def spread_over(member: Member[Any]) -> Shard | None:
    """Return the shard, if each matrix is spread over the ranks. FSDP2 gives each rank whole experts."""
    return None if is_stacked(member) else member.shard


def matrices_of(member: Member[Any], layout: ColumnLayout) -> Matrices:
    if is_stacked(member):
        rows = math.prod(member.param.shape[1:]) // width_of(member)
        return Matrices(len(member.weights), rows, rows, rows)
    rows = layout.outer * layout.inner
    if member.shard is None or layout.is_cut:
        return Matrices(1, rows, rows, rows)
    length, all_rows = len(member.param), member.param.numel() // layout.width
    return Matrices(1, rows, all_rows // length * member.shard.longest(length), all_rows)


def declare_factors(member: Member[Any]) -> Declaration:
    shape, axis, dtype = tuple(member.weights.shape), axis_of(member), compute_dtype(member.param.dtype)
    row_var = Buffer((*shape[:axis], *shape[axis + 1 :]), dtype, shard_axis=0 if axis else Replicated())
    if is_stacked(member):
        return {"row_var": row_var, "col_var": Buffer((shape[0], count_of(member)), dtype, shard_axis=0)}
    return {"row_var": row_var, "col_var": Buffer((count_of(member),), dtype, shard_axis=Replicated())}


class Means(NamedTuple):
    """Means within each of a stack of matrices, over all its shards. They divide first, so that no sum overflows."""

    all_rows: int
    shard: Shard | None
    is_cut: bool  # whether the shards divide the columns, and not the rows

    def _summed(self, partial: Tensor) -> Tensor:
        return partial if self.shard is None else self.shard.summed(partial)

    def of_each_row(self, values: Tensor) -> Tensor:
        means = (values / values.shape[2]).sum(2, keepdim=True)
        return self._summed(means) if self.is_cut else means

    def of_each_column(self, values: Tensor) -> Tensor:
        return self._summed((values / self.all_rows).sum(1, keepdim=True))


def live_median(c: Tensor, faint_ratio: float) -> Tensor:
    """Return the lower median of the live columns' moments. If dead ones set it, the live ones would never move.

    Columns far above the median are outliers if they are few, and otherwise the only live ones.
    """
    ordered, used = c.sort().values, (c > 2 * TINY).sum(-1, keepdim=True)

    def median_of_largest(count: Tensor) -> Tensor:
        return ordered.gather(-1, (2 * c.shape[-1] - count - 1) // 2)

    median = median_of_largest(used)
    for _ in range(LIVE_ROUNDS):
        high, huge = ((c * ratio > median).sum(-1, keepdim=True) for ratio in (faint_ratio, faint_ratio**4))
        live = high.where(high > (used // OUTLIERS_ONE_IN).clamp(min=1), huge)
        median = median_of_largest(live).where(live > 0, median)
    return median


def adafactor(
    grad: Tensor,
    state: State,
    beta2: float,
    correction: Tensor | float,
    options: AdafactorOptions,
    mean: Means,
    clip: float,
) -> tuple[Tensor, State]:
    """Return the update for a stack of matrices with `k` columns, and the new second moments."""
    squares = grad * grad
    r = beta2 * state["row_var"] + (1 - beta2) * (mean.of_each_row(squares) + TINY)
    c = beta2 * state["col_var"] + (1 - beta2) * (mean.of_each_column(squares) + TINY)
    relative = c / (c / c.shape[-1]).sum(-1, keepdim=True)
    update = grad / ((r / correction).sqrt() * relative.sqrt() + options.eps)
    # By row, or a row that seldom has a gradient would take a huge step.
    update = update / (mean.of_each_row(update * update).sqrt() / clip).clamp(min=1)
    return update / (c / live_median(c, options.faint_ratio)).sqrt().clamp(min=1), {"row_var": r, "col_var": c}


def row_clip(member: Member[Any]) -> float:
    """Return the largest RMS of a row of the update.

    A token's row in a head is pushed down a little at most steps, and up by much when the token occurs. Clipping only
    the latter would make rare tokens too unlikely, so it may move about as far as one gradient moves it under Adam.
    """
    return 32.0 if is_token_table(member.role) else 2.0


FactoredRule = Callable[[Tensor, State, Any, Means, float], tuple[Tensor, State]]


def run_factored_rule(rule: FactoredRule, member: Member[Any], grad: SelectedGradient[Columns]) -> Tensor:
    """Return the rule's update in the columns' thin shape, and store the moments that it returns."""
    number, rows, _, all_rows = matrices_of(member, layout := grad.selection.layout)
    (outer, chosen, inner), state = layout.thin_shape, member.state
    factors = {"row_var": state["row_var"].view(number, rows, 1), "col_var": state["col_var"].view(number, 1, chosen)}
    matrices = thin_gradient(member, grad).mT.reshape(number, rows, chosen)
    means = Means(all_rows, spread_over(member), layout.is_cut)
    update, changed = rule(matrices, state | factors, member.options, means, row_clip(member))
    for name, value in changed.items():
        state[name].copy_(value.view_as(state[name]))
    return update.reshape(outer, inner, chosen).mT


def adafactor_job(member: Member[Any], grad: SelectedGradient[Columns]) -> AdafactorJob:
    state, options = member.state, member.options
    tensors = member.weights, grad.values, grad.is_compact, state["row_var"], state["col_var"], state["scale"]
    scalars = member.steps_taken, options.lr, options.betas[1], options.eps, member.decay, row_clip(member)
    layout = grad.selection.layout
    return AdafactorJob(
        *tensors,
        layout,
        matrices_of(member, layout),
        *scalars,
        member.noise_key,
        grad.scales,
        faint_ratio=options.faint_ratio,
    )


def run_fused(jobs: Iterable[tuple[Member[Any], AdafactorJob]]) -> None:
    """Run each member's job. Like ones share their launches, and their sums over shards."""
    alike: dict[tuple[Any, ...], list[AdafactorJob]] = defaultdict(list)
    for member, job in jobs:
        kernels, weights, shard = cast(FusedAdafactor, member.kernels), job.weights, spread_over(member)
        if shard is not None or (weights.is_contiguous() and job.grad.is_contiguous()):
            key = kernels, shard, weights.device, weights.dtype, job.grad.dtype, job.extra_bits
            alike[key].append(job if shard is None else job._replace(grad=job.grad.contiguous()))
        else:  # at once, so that only one copy is alive
            with member.flat_weights() as entries:
                kernels.adafactor_many([job._replace(weights=entries, grad=flat(job.grad))])
    for (kernels, shard, *_), some in alike.items():
        kernels.adafactor_many(some, None if shard is None else shard.summed)
