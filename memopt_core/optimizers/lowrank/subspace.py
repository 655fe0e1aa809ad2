"""Finding and following a matrix's leading subspace with thin products only."""

from dataclasses import dataclass

import torch
from torch import Tensor

from memopt_core.optimizers.lowrank.batch import Batch, unit_scaled

_OVERSAMPLING = 8


@dataclass
class Blend:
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

    def stretch(self, vectors: Tensor) -> Tensor:
        """Return a multiple of `vectors·B·Bᵀ`."""
        if self.basis is None or self.memory is None:
            nothing = vectors.new_empty(len(vectors), 0, self.batch.geometry.other_side)
            return self.batch.stretch(vectors, 1.0, vectors[..., :0], nothing)[1]
        coefficients, product = self.batch.stretch(vectors, self.weight, vectors @ self.basis.mT, self.memory)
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


def power_iteration(blend: Blend, basis: Tensor) -> Tensor:
    """Take one step of block power iteration: the Q of `QR(B·Bᵀ·P)`."""
    stretched = unit_scaled(blend.stretch(basis))
    # Invisible beside any signal. Without one, QR would pick axes that the gradient may never touch.
    stretched.add_(_random_vectors(blend.batch, basis.shape[1]), alpha=1e-12)
    orthonormal: Tensor = cholesky_qr(stretched) if stretched.is_cuda else torch.linalg.qr(stretched.mT).Q.mT
    return orthonormal


def _left_singular_vectors(matrices: Tensor, rank: int) -> Tensor:
    finite = unit_scaled(matrices).nan_to_num_()  # the SVD would raise; the NaN still reaches the weights
    vectors: Tensor = torch.linalg.svd(finite, full_matrices=False).U[..., :rank].mT
    return vectors.contiguous()


def exact_leading(blend: Blend, rank: int) -> Tensor:
    return torch.stack([_left_singular_vectors(blend.whole(index), rank) for index in range(len(blend.batch.sums))])


def randomised_leading(blend: Blend, rank: int, iterations: int) -> Tensor:
    """Estimate the leading singular vectors by randomised subspace iteration, after Halko, Martinsson and Tropp."""
    batch = blend.batch
    count = min(rank + _OVERSAMPLING, batch.geometry.rows, batch.geometry.columns)
    basis = _random_vectors(batch, count).expand(len(batch.sums), -1, -1)
    for _ in range(iterations):
        basis = power_iteration(blend, basis)
    return _left_singular_vectors(blend.down(basis), rank) @ basis
