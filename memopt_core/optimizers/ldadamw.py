"""LDAdamW: Adam in a moving low-rank subspace. Robert, Safaryan, Modoranu and Alistarh, arXiv 2410.16103."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor

from memopt_core.engine.method import Parts
from memopt_core.engine.optimizer import MemoptOptimizer
from memopt_core.gradients.in_error import InErrorStore
from memopt_core.kernels.interface import compute_dtype
from memopt_core.optimizers.lowrank import layout
from memopt_core.optimizers.lowrank.batch import Batch
from memopt_core.optimizers.lowrank.observers import LowRankFigures
from memopt_core.optimizers.lowrank.options import LowRankOptions
from memopt_core.optimizers.lowrank.subspace import Blend, exact_leading, power_iteration, randomised_leading
from memopt_core.options import Betas, Group, option
from memopt_core.state import Buffer, Declaration
from memopt_core.state.member import Member, Role

_SMALL_SIDE = 128  # up to here, an exact SVD on the first step costs no more than an estimate
_FIRST_STEP_ITERATIONS = 6
_LATER_ITERATIONS = 3


@dataclass(frozen=True)
class LDAdamWOptions(LowRankOptions):
    betas: Betas = option((0.908, 0.99), "Decay rates of the two moments", at_least=0, below=1)
    rho: float = option(0.908, "Weight of the first moment in choosing the next subspace", at_least=0, at_most=1)
    proj_type: Literal["std", "reverse_std", "left", "right"] = option(
        "std", "The dimension that is projected: the smaller, the larger, or a fixed one", fixed=True
    )
    proj_method: Literal["power_iteration", "svd", "svd_lowrank"] = option(
        "power_iteration", "How the next subspace is found"
    )

    @classmethod
    def respelled(cls, group: Group, defaults: Mapping[str, Any]) -> Group:
        """Turn `beta1` and `beta2`, which the authors' code takes, into `betas`."""
        group, (beta1, beta2) = dict(group), defaults["betas"]
        if group.keys() & {"beta1", "beta2"}:
            beta1, beta2 = group.get("betas", (beta1, beta2))
            group["betas"] = group.pop("beta1", beta1), group.pop("beta2", beta2)
        return group

    def basis_is_left(self, rows: int, columns: int) -> bool:
        return {"std": rows <= columns, "reverse_std": rows >= columns, "left": True, "right": False}[self.proj_type]


def _basis(batch: Batch) -> Tensor:
    return batch.load("basis")


def _first_basis(batch: Batch, options: LDAdamWOptions) -> Tensor:
    if options.proj_method == "svd" or min(batch.geometry.rows, batch.geometry.columns) <= _SMALL_SIDE:
        return exact_leading(Blend(batch), options.rank)
    return randomised_leading(Blend(batch), options.rank, _FIRST_STEP_ITERATIONS)


def _next_basis(blend: Blend, basis: Tensor, options: LDAdamWOptions) -> Tensor:
    if options.proj_method == "power_iteration":
        return power_iteration(blend, basis)
    if options.proj_method == "svd":
        return exact_leading(blend, options.rank)
    return randomised_leading(blend, options.rank, _LATER_ITERATIONS)


def _update_batch(batch: Batch) -> None:
    options: LDAdamWOptions = batch.options
    beta1, beta2 = options.betas
    old_basis, old_exp_avg, exp_avg_sq = (batch.load(name) for name in ("basis", "exp_avg", "exp_avg_sq"))
    if batch.step == 1:
        basis, exp_avg = _first_basis(batch, options), old_exp_avg.clone()
    else:
        correction1, correction2 = 1 - beta1 ** (batch.step - 1), 1 - beta2 ** (batch.step - 1)
        blend = Blend(batch, 1 - options.rho, old_basis, old_exp_avg * (options.rho / correction1))
        basis = _next_basis(blend, old_basis, options)
        change = basis @ old_basis.mT
        exp_avg = change @ old_exp_avg
        # The second moment is a variance plus a squared mean, and the two move differently.
        ratio = correction2 / correction1**2
        variance = exp_avg_sq.addcmul_(old_exp_avg, old_exp_avg, value=-ratio)
        exp_avg_sq = (change.square() @ variance).addcmul_(exp_avg, exp_avg, value=ratio).abs_()
    descent, memory = batch.descent(basis, exp_avg, exp_avg_sq), beta1 / (1 - beta1)
    if options.error_feedback:  # what the projection drops of the gradient, and of the first moment
        vectors, offsets = torch.cat([-basis, memory * old_basis], 1), torch.cat([exp_avg, old_exp_avg], 1)
        descent = descent._replace(error_basis=vectors, offsets=offsets)
    batch.save(basis=basis)
    batch.descend(descent, memory)


class LDAdamW(MemoptOptimizer[LDAdamWOptions]):
    """Low-rank AdamW whose moments follow the subspace as it moves, with error feedback.

    Args:
        params: Parameters, `(name, parameter)` pairs or groups.
        lr: The learning rate.
        **options: Any of the method's options, which `memopt list` and its page describe.
    """

    method = "ldadamw"
    schema = LDAdamWOptions
    parts = Parts(layout.stores(InErrorStore), (partial(LowRankFigures, basis_of=_basis),))
    group_switch = "enable_lowrank"

    def compresses(self, param: Tensor, name: str, role: Role, options: LDAdamWOptions) -> bool:
        return layout.compresses(param, role, options)

    def check(self, member: Member[LDAdamWOptions]) -> None:
        layout.check_rank(member)

    def declare(self, member: Member[LDAdamWOptions]) -> Declaration:
        geometry = layout.geometry_of(member)
        shape = geometry.matrices, member.options.rank, geometry.basis_side
        return layout.declare(member, geometry, basis=Buffer(shape, compute_dtype(member.param.dtype)))

    def update(self, bucket: Sequence[Member[LDAdamWOptions]]) -> None:
        for batch in layout.batches(bucket):
            _update_batch(batch)
