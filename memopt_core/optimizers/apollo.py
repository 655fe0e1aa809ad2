"""APOLLO: the whole gradient, scaled per channel by Adam on a random projection.

Zhu and others, "APOLLO: SGD-like Memory, AdamW-level Performance". Written from the paper's rule.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from memopt_core._compat import foreach_copy_
from memopt_core.engine.method import Parts
from memopt_core.engine.optimizer import MemoptOptimizer
from memopt_core.gradients.store import GradientStore
from memopt_core.kernels.interface import compute_dtype
from memopt_core.kernels.noise import PROJECTION_STREAM, noise_key
from memopt_core.kernels.reference.rounding import noise_bits
from memopt_core.optimizers.lowrank import layout
from memopt_core.optimizers.lowrank.batch import Batch, batches
from memopt_core.optimizers.lowrank.layout import SubspaceOptions
from memopt_core.options import option
from memopt_core.state import Buffer, Declaration, Replicated
from memopt_core.state.member import Member, Members, Owner, Part, Role

_GROWTH = 1.01  # of an update's norm, from one step to the next
_NEGLIGIBLE = 0.1


@dataclass(frozen=True)
class ApolloOptions(SubspaceOptions):
    eps: float = option(1e-6, "Added to the denominator", at_least=1e-30)
    scale: float | None = option(None, "Its root multiplies the step; by default smaller dimension / `rank`", above=0)
    scale_type: Literal["channel", "tensor"] = option("channel", "One factor for each channel, or for each matrix")
    update_proj_gap: int = option(200, "Steps between new projections", at_least=1)

    def basis_is_left(self, rows: int, columns: int) -> bool:
        return rows <= columns


def projection(key: int, rank: int, side: int, like: Tensor) -> Tensor:
    """Draw entries from N(0, 1/rank), by the Box-Muller transform of bits that every device computes alike."""
    bits = noise_bits(key, torch.arange(2 * rank * side, device=like.device))
    radial, angular = (((bits >> 9).to(compute_dtype(like.dtype)) + 0.5) / 2**23).view(2, rank, side)
    normal: Tensor = radial.log_().mul_(-2 / rank).sqrt_().mul_(angular.mul_(2 * math.pi).cos_())
    return normal.clone()


class _Projections(Part):
    """Caches each parameter's projection until it changes. No checkpoint holds them."""

    is_optimizer_state = True

    def __init__(self, owner: Owner) -> None:
        super().__init__(owner)
        self._held: dict[int, tuple[object, Tensor]] = {}

    def of(self, member: Member[ApolloOptions]) -> Tensor:
        options, param = member.options, member.param
        key = noise_key(options.seed, (member.steps_taken - 1) // options.update_proj_gap, member.index)
        recipe = key ^ PROJECTION_STREAM, options.rank, layout.geometry_of(member).basis_side
        if self._held.get(member.index, [None])[0] != (made_for := (recipe, param.device, param.dtype)):
            self._held[member.index] = made_for, projection(*recipe, param)
        return self._held[member.index][1]

    def shared_bytes(self, members: Members) -> int:
        return sum(
            member.options.rank * geometry.basis_side * compute_dtype(member.param.dtype).itemsize
            for member in members
            if member.compressed and (geometry := layout.geometry_of(member)).matrices
        )


def _shrink_factor(norm: Tensor, previous: Tensor, ordinary: float) -> Tensor:
    """Limit the growth of an update's norm. After a negligible update, the limit is the norm of an ordinary one."""
    limit = torch.where(previous < _NEGLIGIBLE * norm.clamp(max=ordinary), ordinary, _GROWTH * previous)
    return torch.where((previous > 0) & (norm > limit), limit / norm, 1)


def _update_batch(batch: Batch, projections: _Projections) -> None:
    options: ApolloOptions = batch.options
    basis = torch.cat([projections.of(member).expand(batch.geometry.matrices, -1, -1) for member in batch.members])
    projected, squares = batch.down_with_squares(basis)
    update = batch.adam(batch.load("exp_avg"), batch.load("exp_avg_sq"), projected, lr=1.0)
    sides = (1,) if options.scale_type == "channel" else (1, 2)
    above, below = (thin.square().sum(sides, keepdim=True).sqrt_()[:, 0] for thin in (update, projected))
    scale = options.scale or batch.geometry.basis_side / options.rank
    factors = above / (below + 1e-8) * math.sqrt(scale)
    norm = (factors.square() * squares.clamp(max=torch.finfo(squares.dtype).max)).sum(1).sqrt_()
    previous = torch.cat(limited := [member.state["limited_norm"] for member in batch.members])
    shrink = _shrink_factor(norm, previous, math.sqrt(scale * options.rank * batch.geometry.other_side))
    foreach_copy_(limited, (norm * shrink).split(batch.geometry.matrices))
    batch.add_scaled_gradients((factors * (shrink[:, None] * -options.lr)).expand_as(squares))


class Apollo(MemoptOptimizer[ApolloOptions]):
    """APOLLO: scales the whole gradient by Adam on a random projection, with `rank` rows of moments and no error.

    Args:
        params: Parameters, `(name, parameter)` pairs or groups.
        lr: The learning rate.
        **options: Any of the method's options, which `memopt list` and its page describe.
    """

    method = "apollo"
    schema = ApolloOptions
    parts = Parts(layout.stores(GradientStore), (_Projections,))
    group_switch = "enable_lowrank"

    def compresses(self, param: Tensor, name: str, role: Role, options: ApolloOptions) -> bool:
        return layout.compresses(param, role, options)

    def check(self, member: Member[ApolloOptions]) -> None:
        layout.check_rank(member)

    def declare(self, member: Member[ApolloOptions]) -> Declaration:
        geometry = layout.geometry_of(member)
        axis = Replicated() if geometry.split else 0
        limited_norm = Buffer((geometry.matrices,), compute_dtype(member.param.dtype), shard_axis=axis)
        return layout.declare(member, geometry) | {"limited_norm": limited_norm}

    def update(self, bucket: Sequence[Member[ApolloOptions]]) -> None:
        for batch in batches(bucket):
            _update_batch(batch, self.part(_Projections))
