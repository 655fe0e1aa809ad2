"""A second moment that is factored into rows and columns: its state, and running its rule, in torch or fused."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, cast

from torch import Tensor

from memopt_core.distributed.shards import Shard
from memopt_core.engine.roles import is_token_table
from memopt_core.gradients.columns import Columns
from memopt_core.gradients.selection import SelectedGradient
from memopt_core.kernels.adafactor import AdafactorJob, FusedAdafactor, Matrices
from memopt_core.kernels.interface import compute_dtype
from memopt_core.optimizers.columns.layers import is_stacked
from memopt_core.optimizers.columns.layout import axis_of, sides_of, width_of
from memopt_core.optimizers.columns.rule import thin_gradient
from memopt_core.optimizers.columns.selection import count_of
from memopt_core.state import Buffer, Declaration, Replicated, State
from memopt_core.state.member import Member


def _spread_over(member: Member[Any]) -> Shard | None:
    """Return the shard, if each matrix is spread over the ranks. FSDP2 gives each rank whole experts."""
    return None if is_stacked(member) else member.shard


def _matrices(member: Member[Any]) -> Matrices:
    if is_stacked(member):
        rows = math.prod(member.param.shape[1:]) // width_of(member)
        return Matrices(len(member.weights), rows, rows, rows)
    (outer, _, inner), all_rows = sides_of(member), member.param.numel() // width_of(member)
    if member.shard is None or axis_of(member) == 0:
        return Matrices(1, outer * inner, all_rows, all_rows)
    length = len(member.param)
    return Matrices(1, outer * inner, all_rows // length * member.shard.longest(length), all_rows)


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


def row_clip(member: Member[Any]) -> float:
    """Return the largest RMS of a row of the update.

    A token's row in a head is pushed down a little at most steps, and up by much when the token occurs. Clipping only
    the latter would make rare tokens too unlikely, so it may move about as far as one gradient moves it under Adam.
    """
    return 32.0 if is_token_table(member.role) else 2.0


FactoredRule = Callable[[Tensor, State, Any, Means, float], tuple[Tensor, State]]


def run_factored_rule(rule: FactoredRule, member: Member[Any], grad: SelectedGradient[Columns]) -> Tensor:
    """Return the rule's update in the columns' thin shape, and store the moments that it returns."""
    layout, (number, rows, _, all_rows) = grad.selection.layout, _matrices(member)
    (outer, chosen, inner), state = layout.thin_shape, member.state
    factors = {"row_var": state["row_var"].view(number, rows, 1), "col_var": state["col_var"].view(number, 1, chosen)}
    matrices = thin_gradient(member, grad).mT.reshape(number, rows, chosen)
    means = Means(all_rows, _spread_over(member), layout.is_cut)
    update, changed = rule(matrices, state | factors, member.options, means, row_clip(member))
    for name, value in changed.items():
        factors[name].copy_(value)
    return update.reshape(outer, inner, chosen).mT


def _job(member: Member[Any], grad: SelectedGradient[Columns], weights: Tensor) -> AdafactorJob:
    state, options = member.state, member.options
    values = grad.values.contiguous()
    tensors = weights, values, grad.is_compact, state["row_var"], state["col_var"], state["scale"]
    scalars = member.steps_taken, options.lr, options.betas[1], options.eps, member.decay, row_clip(member)
    return AdafactorJob(*tensors, grad.selection.layout, _matrices(member), *scalars, member.noise_key, grad.scales)


def run_fused(gradients: Iterable[tuple[Member[Any], SelectedGradient[Columns]]]) -> None:
    """Take Adafactor's step on all these members. Like ones share their launches, and their sums over shards."""
    alike: dict[tuple[Any, ...], list[AdafactorJob]] = defaultdict(list)
    for member, grad in gradients:
        kernels = cast(FusedAdafactor, member.kernels)
        weights, shard = member.weights, _spread_over(member)
        if shard is not None or (weights.is_contiguous() and grad.values.is_contiguous()):
            job = _job(member, grad, weights)
            alike[kernels, shard, weights.device, weights.dtype, job.grad.dtype].append(job)
        else:  # at once, so that only one copy is alive
            with member.flat_weights() as entries:
                kernels.adafactor_many([_job(member, grad, entries)])
    for (kernels, shard, *_), jobs in alike.items():
        kernels.adafactor_many(jobs, None if shard is None else shard.summed)
