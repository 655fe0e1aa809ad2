"""LDAdamW: Adam in a moving low-rank subspace. Robert, Safaryan, Modoranu and Alistarh, arXiv 2410.16103."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from memopt_core.grouping import Group
from memopt_core.lowrank.batch import Batch
from memopt_core.lowrank.geometry import Geometry
from memopt_core.lowrank.optimizer import LowRankOptimizer, LowRankOptions
from memopt_core.lowrank.subspace import Blend, exact_leading, power_iteration, randomised_leading
from memopt_core.options import Betas, option
from memopt_core.state import Buffer, Declaration

_SMALL_SIDE = 128  # up to here, an exact SVD on the first step costs no more than an estimate
_FIRST_STEP_ITERATIONS = 6
_LATER_ITERATIONS = 3


@dataclass(frozen=True)
class LDAdamWOptions(LowRankOptions):
    betas: Betas = option((0.908, 0.99), "Decay rates of the two moments", at_least=0, below=1)
    rho: float = option(0.908, "Weight of the first moment in choosing the next subspace", at_least=0, at_most=1)
    proj_type: Literal["std", "reverse_std", "left", "right"] = option(
        "std", "Side of the basis: the shorter, the longer, or a fixed one"
    )
    proj_method: Literal["power_iteration", "svd", "svd_lowrank"] = option(
        "power_iteration", "How the next subspace is found"
    )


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


class LDAdamW(LowRankOptimizer[LDAdamWOptions]):
    """Low-rank Adam whose moments follow the subspace as it moves, with error feedback."""

    method = "ldadamw"
    schema = LDAdamWOptions

    def add_param_group(self, param_group: Group) -> None:
        if isinstance(param_group, dict) and param_group.keys() & {"beta1", "beta2"}:  # the authors' spelling
            param_group = dict(param_group)
            beta1, beta2 = param_group.get("betas", self.defaults["betas"])
            param_group["betas"] = param_group.pop("beta1", beta1), param_group.pop("beta2", beta2)
        super().add_param_group(param_group)

    def _basis_is_left(self, rows: int, columns: int, options: LDAdamWOptions) -> bool:
        sides = {"std": rows <= columns, "reverse_std": rows >= columns, "left": True, "right": False}
        return sides[options.proj_type]

    def _declare_basis(self, geometry: Geometry, rank: int, dtype: torch.dtype) -> Declaration:
        return {"basis": Buffer((geometry.matrices, rank, geometry.basis_side), dtype)}

    def _basis(self, batch: Batch) -> Tensor:
        return batch.load("basis")

    def _update_batch(self, batch: Batch) -> None:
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
        projected = batch.down(basis)
        if options.error_feedback:
            memory = beta1 / (1 - beta1)
            dropped = torch.cat([torch.add(projected, exp_avg, alpha=memory), old_exp_avg], 1)
            batch.set_errors(torch.cat([-basis, memory * old_basis], 1), dropped)
        batch.save(basis=basis)
        batch.adam_update(basis, exp_avg, exp_avg_sq, projected)
