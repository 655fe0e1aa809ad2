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
from memopt_core.optimizers.lowrank.batch import Batch, batches
from memopt_core.optimizers.lowrank.layout import LowRankOptions
from memopt_core.optimizers.lowrank.observers import LowRankFigures
from memopt_core.options import Betas, Group, option
from memopt_core.state import Buffer, Declaration
from memopt_core.state.member import Member, Role

_SMALL_SIDE = 128  # up to here, an exact SVD on the first step costs no more than an estimate
_FIRST_STEP_ITERATIONS = 6
_LATER_ITERATIONS = 3
_OVERSAMPLING = 8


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


def _unit_scaled(stack: Tensor) -> Tensor:
    """Scale each matrix in place to a largest magnitude of 1, so that a product cannot overflow or vanish."""
    extremes = torch.maximum(stack.amax((-2, -1), keepdim=True), -stack.amin((-2, -1), keepdim=True))
    return stack.div_(extremes.clamp_(min=torch.finfo(stack.dtype).tiny))


@dataclass
class _Blend:
    """The matrix `B = weight·A + basis·memory`. Its products split into one with `A` and one with thin factors."""

    batch: Batch
    weight: float = 1.0
    basis: Tensor | None = None
    memory: Tensor | None = None

    def down(self, vectors: Tensor) -> Tensor:
        product = self.batch.down(vectors)
        if self.basis is None or self.memory is None:
            return product
        return product.baddbmm_(vectors @ self.basis.mT, self.memory, beta=self.weight)

    def up(self, coefficients: Tensor) -> Tensor:
        product = self.batch.up(coefficients)
        if self.basis is None or self.memory is None:
            return product
        return product.baddbmm_(coefficients @ self.memory.mT, self.basis, beta=self.weight)

    def whole(self, index: int) -> Tensor:
        matrix = self.batch.whole(index)
        if self.basis is None or self.memory is None:
            return matrix
        return matrix.addmm_(self.basis[index].T, self.memory[index], beta=self.weight)


def _random_vectors(batch: Batch, count: int) -> Tensor:
    source = "cpu" if batch.device.type == "meta" else batch.device
    generator = torch.Generator(source).manual_seed(batch.options.seed % 2**32 + batch.step)
    return torch.randn(count, batch.geometry.basis_side, generator=generator, device=batch.device, dtype=batch.dtype)


def cholesky_qr(rows: Tensor) -> Tensor:
    """Orthonormalise the rows in order, by batched products, since a GPU's QR takes one matrix at a time.

    Shifted CholeskyQR3, after Fukaya, Kannan, Nakatsukasa, Yamamoto and Yanagisawa. The shift, kept in every round,
    lets rows that are nearly dependent through.
    """
    vectors, (count, length) = rows.double(), rows.shape[-2:]
    for _ in range(3):
        gram = vectors @ vectors.mT
        diagonal = gram.diagonal(dim1=-2, dim2=-1)
        diagonal += diagonal.sum(-1, keepdim=True) * (count + length) * torch.finfo(torch.float64).eps
        vectors = torch.linalg.solve_triangular(torch.linalg.cholesky_ex(gram).L, vectors, upper=False)
    return vectors.to(rows.dtype)


def _power_iteration(blend: _Blend, basis: Tensor) -> Tensor:
    """Take one step of block power iteration: the Q of `QR(B·Bᵀ·P)`."""
    stretched = _unit_scaled(blend.up(_unit_scaled(blend.down(basis))))
    # Invisible beside any signal. Without one, QR would pick axes that the gradient may never touch.
    stretched.add_(_random_vectors(blend.batch, basis.shape[1]), alpha=1e-12)
    orthonormal: Tensor = cholesky_qr(stretched) if stretched.is_cuda else torch.linalg.qr(stretched.mT).Q.mT
    return orthonormal


def _left_singular_vectors(matrices: Tensor, rank: int) -> Tensor:
    finite = _unit_scaled(matrices).nan_to_num_()  # the SVD would raise; the NaN still reaches the weights
    vectors: Tensor = torch.linalg.svd(finite, full_matrices=False).U[..., :rank].mT
    return vectors.contiguous()


def _exact_leading(blend: _Blend, rank: int) -> Tensor:
    return torch.stack([_left_singular_vectors(blend.whole(index), rank) for index in range(len(blend.batch.sums))])


def _randomised_leading(blend: _Blend, rank: int, iterations: int) -> Tensor:
    """Estimate the leading singular vectors by randomised subspace iteration, after Halko, Martinsson and Tropp."""
    batch = blend.batch
    count = min(rank + _OVERSAMPLING, batch.geometry.rows, batch.geometry.columns)
    basis = _random_vectors(batch, count).expand(len(batch.sums), -1, -1)
    for _ in range(iterations):
        basis = _power_iteration(blend, basis)
    return _left_singular_vectors(blend.down(basis), rank) @ basis


def _basis(batch: Batch) -> Tensor:
    return batch.load("basis")


def _first_basis(batch: Batch, options: LDAdamWOptions) -> Tensor:
    if options.proj_method == "svd" or min(batch.geometry.rows, batch.geometry.columns) <= _SMALL_SIDE:
        return _exact_leading(_Blend(batch), options.rank)
    return _randomised_leading(_Blend(batch), options.rank, _FIRST_STEP_ITERATIONS)


def _next_basis(batch: Batch, basis: Tensor, exp_avg: Tensor, options: LDAdamWOptions) -> Tensor:
    memory = exp_avg * (options.rho / (1 - options.betas[0] ** (batch.step - 1)))
    blend = _Blend(batch, 1 - options.rho, basis, memory)
    if options.proj_method == "power_iteration":
        return _power_iteration(blend, basis)
    if options.proj_method == "svd":
        return _exact_leading(blend, options.rank)
    return _randomised_leading(blend, options.rank, _LATER_ITERATIONS)


def _moved_moments(batch: Batch, change: Tensor, old_exp_avg: Tensor) -> tuple[Tensor, Tensor]:
    """Return both moments in the new basis. `change` is the new basis times the old one's transpose."""
    correction1, correction2 = (1 - beta ** (batch.step - 1) for beta in batch.options.betas)
    # The second moment is a variance plus a squared mean, and the two move differently.
    ratio, exp_avg = correction2 / correction1**2, change @ old_exp_avg
    variance = batch.load("exp_avg_sq").addcmul_(old_exp_avg, old_exp_avg, value=-ratio)
    return exp_avg, (change.square() @ variance).addcmul_(exp_avg, exp_avg, value=ratio).abs_()


def _update_batch(batch: Batch) -> None:
    options: LDAdamWOptions = batch.options
    old_basis, old_exp_avg = batch.load("basis"), batch.load("exp_avg")
    if batch.step == 1:
        basis, exp_avg, exp_avg_sq = _first_basis(batch, options), old_exp_avg, batch.load("exp_avg_sq")
    else:
        basis = _next_basis(batch, old_basis, old_exp_avg, options)
        exp_avg, exp_avg_sq = _moved_moments(batch, basis @ old_basis.mT, old_exp_avg)
    batch.save(basis=basis)
    projected = batch.down_and_measure(basis)
    if options.error_feedback:  # what the projection drops of the gradient, and of the first moment
        memory = options.betas[0] / (1 - options.betas[0])
        coefficients = torch.cat([projected, old_exp_avg], 1)
        coefficients[:, : options.rank].add_(exp_avg, alpha=memory)
        batch.store_errors(torch.cat([-basis, memory * old_basis], 1), coefficients)
        del coefficients  # so that Adam's update can reuse its memory
    batch.add_to_weights(basis, batch.adam(exp_avg, exp_avg_sq, projected, options.lr))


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
        for batch in batches(bucket):
            _update_batch(batch)
