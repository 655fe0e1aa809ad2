"""Parameters of one shape, stepped together so that their small operations are batched."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from memopt_core._compat import foreach_copy_
from memopt_core.engine.adam import adam_step
from memopt_core.gradients.freed.codes import Codes, QuantisedGradient
from memopt_core.gradients.virtual import VirtualGradient
from memopt_core.kernels import Kernels
from memopt_core.kernels.jobs import AdamJob
from memopt_core.kernels.matrices import MatrixSum, runs_in
from memopt_core.kernels.noise import ERROR_STREAM
from memopt_core.kernels.sweeps import Descent
from memopt_core.optimizers.lowrank.geometry import Geometry
from memopt_core.state import flat
from memopt_core.state.member import Member

_CPU_BAND_ENTRIES = 1 << 18
_GPU_BAND_ENTRIES = 1 << 23


def unit_scaled(stack: Tensor) -> Tensor:
    """Scale each matrix in place to a largest magnitude of 1, so that a product cannot overflow or vanish."""
    extremes = torch.maximum(stack.amax((-2, -1), keepdim=True), -stack.amin((-2, -1), keepdim=True))
    return stack.div_(extremes.clamp_(min=torch.finfo(stack.dtype).tiny))


def codes_of(member: Member[Any], geometry: Geometry) -> Codes | None:
    """Return the member's int8 gradient, if a kernel can read it as it is."""
    codes: Codes | None = QuantisedGradient.contents_of(member.grad)
    return codes if codes is not None and codes.codes.shape[1] == geometry.columns else None


class Batch:
    """Products with and updates of the matrices `A = g + e` (gradient plus error), which are never formed.

    Thin tensors are (matrices, rank, side), so a rule is written once for a basis on either side.
    """

    def __init__(self, members: Sequence[Member[Any]], geometry: Geometry, kernels: Kernels) -> None:
        self.members, self.geometry, self.kernels = members, geometry, kernels
        self.options, self.step = members[0].options, members[0].steps_taken
        self.sums = [matrix for member in members for matrix in self._gradients_with_errors(member)]
        self.dtype, self.device = self.sums[0].dtype, members[0].param.device
        self.keys = [member.noise_key for member in members for _ in range(geometry.matrices)]

    def _rows(self) -> range:
        """Return the rows of each matrix that this process holds."""
        return range(self.geometry.rows)

    def _as_matrices(self, member: Member[Any], whole: MatrixSum) -> list[MatrixSum]:
        """Split `whole`, which holds a parameter's tensors in any shape, into its matrices."""
        count, rows, columns = self.geometry.matrices, len(self._rows()), self.geometry.columns
        rows_per_entry = math.prod(member.param.shape[1:]) // columns
        first_row = 0 if member.shard is None else member.shard.span(len(member.param)).start * rows_per_entry
        stacks = [
            [None] * count if tensor is None else tensor.view(count, rows, width).unbind()
            for tensor, width in zip(whole.parts, (columns, columns, *[runs_in(columns)] * 2), strict=True)
        ]
        return [
            MatrixSum(grad, stored, scales, first_row + index * rows, grad_scales, whole.is_float64)
            for index, (grad, stored, scales, grad_scales) in enumerate(zip(*stacks, strict=True))
        ]

    def _gradients_with_errors(self, member: Member[Any]) -> list[MatrixSum]:
        grad, error = member.grad, member.state.get("error")
        if (codes := codes_of(member, self.geometry)) is not None:
            own = codes.as_matrix()
        else:
            own = MatrixSum(
                None if grad is error else flat(grad.clone() if isinstance(grad, VirtualGradient) else grad), None
            )
        return self._as_matrices(member, own._replace(stored=error, scales=member.state.get("error_scales")))

    def load(self, name: str) -> Tensor:
        return torch.cat([member.state[name] for member in self.members])

    def save(self, **stacks: Tensor) -> None:
        for name, stack in stacks.items():
            parts = self._own_part(stack).split(self.geometry.matrices)
            foreach_copy_([member.state[name] for member in self.members], parts)

    def _project(self, thin: Tensor, over_rows: bool, with_squares: bool = False) -> Tensor:
        pairs = zip(self.sums, thin, strict=True)
        return torch.stack([self.kernels.project(*pair, over_rows, with_squares) for pair in pairs])

    def down(self, basis: Tensor) -> Tensor:
        """Project onto the basis: `PᵀA`."""
        return self._project(basis, self.geometry.left)

    def down_with_squares(self, basis: Tensor) -> tuple[Tensor, Tensor]:
        """Return `PᵀA` and, from the same pass, the squared norms of the lines of `A` along the basis's side."""
        both = self._project(basis, self.geometry.left, with_squares=True)
        return both[:, :-1], both[:, -1]

    def up(self, coefficients: Tensor) -> Tensor:
        """Multiply from the other side, back to the basis's: `(A·Yᵀ)ᵀ`."""
        return self._project(coefficients, not self.geometry.left)

    def stretch(self, basis: Tensor, weight: float, left: Tensor, right: Tensor) -> tuple[Tensor, Tensor]:
        """Return `Y = weight·PᵀA + left·right`, scaled to a largest magnitude of 1, and `up(Y)`."""
        coefficients = unit_scaled(self.down(basis).baddbmm_(left, right, beta=weight))
        return coefficients, self.up(coefficients)

    def captured_norm(self, basis: Tensor) -> Tensor:
        """Return this process's part of the norm of `Pᵀg`. From here on, the batch leaves its errors out."""
        self.sums = [matrix._replace(stored=None, scales=None) for matrix in self.sums]
        norm: Tensor = torch.linalg.vector_norm(self._own_part(self.down(basis)))
        return norm

    def _own_part(self, thin: Tensor) -> Tensor:
        return thin

    def _read(self, matrix: MatrixSum, rows: slice, columns: slice) -> Tensor:
        return self.kernels.read_sum(matrix, rows, columns)

    def _band(self, matrix: MatrixSum, lines: slice) -> Tensor:
        every = slice(None)
        return self._read(matrix, every, lines).T if self.geometry.left else self._read(matrix, lines, every)

    def whole(self, index: int) -> Tensor:
        """Form one matrix in memory, with the basis's side first."""
        matrix = self._read(self.sums[index], slice(None), slice(None))
        return matrix if self.geometry.left else matrix.T

    def summed_over_lines(self, measure: Callable[[Tensor], Tensor]) -> Tensor:
        """Sum `measure` over bands of each matrix. A band's rows run along the basis's side."""
        geometry = self.geometry
        lines = max(1, (_CPU_BAND_ENTRIES if self.device.type == "cpu" else _GPU_BAND_ENTRIES) // geometry.basis_side)
        totals = torch.zeros(len(self.sums), geometry.basis_side, dtype=self.dtype, device=self.device)
        for matrix, total in zip(self.sums, totals, strict=True):
            for start in range(0, geometry.other_side, lines):
                total += measure(self._band(matrix, slice(start, start + lines)))
        return totals

    def dct_l1_norms(self) -> Tensor | None:
        """Return the L1 norm of each DCT coefficient, or None if the back end has no kernel for it."""
        return None

    def _add(self, matrix: MatrixSum, basis: Tensor, coefficients: Tensor, factor: float, key: int) -> None:
        left, right = (basis, coefficients) if self.geometry.left else (coefficients, basis)
        self._add_rows(matrix, left, right, factor, key)

    def _add_rows(self, matrix: MatrixSum, left: Tensor, right: Tensor, factor: float, key: int) -> None:
        self.kernels.add_lowrank(matrix, left, right, factor, key)

    def _weights(self) -> Iterator[MatrixSum]:
        """Yield the weight matrices to change in place. Exhaust the iterator, which writes any copies back."""
        for member in self.members:
            with member.flat_weights() as weights:
                yield from self._as_matrices(member, MatrixSum(None, weights))

    def adam(self, exp_avg: Tensor, exp_avg_sq: Tensor, projected: Tensor, lr: float) -> Tensor:
        """Advance and save the moments, and return the change that Adam would make."""
        update = torch.zeros_like(exp_avg)
        thin = (update.view(-1), projected.ravel(), exp_avg.view(-1), exp_avg_sq.view(-1))
        self.kernels.adamw_many([AdamJob(*thin, self.step, adam_step(self.members[0])._replace(lr=lr))])
        self.save(exp_avg=exp_avg, exp_avg_sq=exp_avg_sq)
        return update

    def descent(self, basis: Tensor, exp_avg: Tensor, exp_avg_sq: Tensor) -> Descent:
        """Describe this step within the subspace of `basis`, without error feedback."""
        return Descent(basis, exp_avg.contiguous(), exp_avg_sq.contiguous(), self.step, adam_step(self.members[0]))

    def descend(self, descent: Descent, memory: float = 1.0) -> None:
        """Take that step, and save its moments and errors. `memory` multiplies the offsets that `Y` is added to."""
        basis, exp_avg, exp_avg_sq, _, adam, error_basis, offsets = descent
        projected = self.down(basis)
        if error_basis is not None and offsets is not None:
            offsets[:, : basis.shape[1]] = torch.add(projected, offsets[:, : basis.shape[1]], alpha=memory)
            for matrix, vectors, coefficients, key in zip(self.sums, error_basis, offsets, self.keys, strict=True):
                self._add(matrix, vectors, coefficients, 1.0, key ^ ERROR_STREAM)
        update = self.adam(exp_avg, exp_avg_sq, projected, adam.lr)
        for weights, vectors, coefficients, key in zip(self._weights(), basis, update, self.keys, strict=True):
            self._add(weights, vectors, coefficients, self.members[0].decay, key)

    def add_scaled_gradients(self, factors: Tensor) -> None:
        """Update `w ← decay·w + factors∘g`, with a factor for each line along the basis's side."""
        by_row, decay, rows = not self.geometry.left, self.members[0].decay, self._rows()
        own = factors[:, rows.start : rows.stop] if by_row else factors
        for weights, matrix, line, key in zip(self._weights(), self.sums, own, self.keys, strict=True):
            if rows:
                self.kernels.add_scaled(weights.like, matrix, line, by_row, decay, key)
