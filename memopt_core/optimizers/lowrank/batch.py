"""Parameters of one shape, stepped together so that their small operations are batched."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from memopt_core.engine.dense import adam_step
from memopt_core.kernels import Kernels
from memopt_core.kernels.matrices import MatrixSum, runs_in
from memopt_core.kernels.noise import ERROR_STREAM
from memopt_core.optimizers.lowrank.geometry import Geometry
from memopt_core.state import flat, write_back
from memopt_core.state.member import Member

_CPU_BAND_ENTRIES = 1 << 18
_GPU_BAND_ENTRIES = 1 << 23


class Batch:
    """The matrices `A = g + e`, which are never formed.

    Thin tensors are (matrices, rank, side), so a rule is written once for a basis on either side.
    """

    def __init__(self, members: Sequence[Member[Any]], geometry: Geometry, kernels: Kernels) -> None:
        self.members, self.geometry, self.kernels = members, geometry, kernels
        self.options, self.step = members[0].options, members[0].steps_taken
        self.sums = [matrix for member in members for matrix in self._gradients_with_errors(member)]
        self.dtype, self.device = self.sums[0].dtype, members[0].param.device
        self.keys = [member.noise_key for member in members for _ in range(geometry.matrices)]

    def _rows(self) -> range:
        """The rows of each matrix that this process holds."""
        return range(self.geometry.rows)

    def _as_matrices(self, member: Member[Any], *tensors: Tensor | None) -> list[MatrixSum]:
        count, rows, columns = self.geometry.matrices, len(self._rows()), self.geometry.columns
        rows_per_entry = math.prod(member.param.shape[1:]) // columns
        first_row = 0 if member.shard is None else member.shard.span(len(member.param)).start * rows_per_entry
        stacks = [
            [None] * count if tensor is None else tensor.view(count, rows, width)
            for tensor, width in zip(tensors, (columns, columns, runs_in(columns)), strict=True)
        ]
        return [
            MatrixSum(stacks[0][index], stacks[1][index], stacks[2][index], first_row + index * rows)
            for index in range(count)
        ]

    def _gradients_with_errors(self, member: Member[Any]) -> list[MatrixSum]:
        error = member.state.get("error")
        grad = None if member.grad is error else flat(member.grad)
        return self._as_matrices(member, grad, error, member.state.get("error_scales"))

    def load(self, name: str) -> Tensor:
        return torch.cat([member.state[name] for member in self.members])

    def save(self, **stacks: Tensor) -> None:
        for name, stack in stacks.items():
            for member, part in zip(self.members, stack.split(self.geometry.matrices), strict=True):
                member.state[name].copy_(self._own_part(part))

    def _project(self, thin: Tensor, over_rows: bool) -> Tensor:
        pairs = zip(self.sums, thin, strict=True)
        return torch.stack([self.kernels.project(matrix, factor, over_rows) for matrix, factor in pairs])

    def down(self, basis: Tensor) -> Tensor:
        """`PᵀA`: from the basis's side to the other."""
        return self._project(basis, self.geometry.left)

    def up(self, coefficients: Tensor) -> Tensor:
        """`(A·Yᵀ)ᵀ`: from the other side to the basis's."""
        return self._project(coefficients, not self.geometry.left)

    def captured_norm(self, basis: Tensor) -> Tensor:
        """This process's part of the norm of `Pᵀg`. From here on, the batch leaves its errors out."""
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
        """One matrix in memory, with the basis's side first."""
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

    def _add(self, matrix: MatrixSum, basis: Tensor, coefficients: Tensor, factor: float, key: int) -> None:
        left, right = (basis, coefficients) if self.geometry.left else (coefficients, basis)
        self._add_rows(matrix, left, right, factor, key)

    def _add_rows(self, matrix: MatrixSum, left: Tensor, right: Tensor, factor: float, key: int) -> None:
        self.kernels.add_lowrank(matrix, left, right, factor, key)

    def set_errors(self, basis: Tensor, coefficients: Tensor) -> None:
        """`e ← A + basis·coefficients`."""
        for matrix, *thin, key in zip(self.sums, basis, coefficients, self.keys, strict=True):
            self._add(matrix, thin[0], thin[1], 1.0, key ^ ERROR_STREAM)

    def adam_update(self, basis: Tensor, exp_avg: Tensor, exp_avg_sq: Tensor, projected: Tensor) -> None:
        """Advance and save the moments, and move the weights along `basis`."""
        update = torch.zeros_like(exp_avg)
        thin = (update.view(-1), projected.ravel(), exp_avg.view(-1), exp_avg_sq.view(-1))
        self.kernels.dense_adamw(*thin, self.step, adam_step(self.members[0]))
        self.save(exp_avg=exp_avg, exp_avg_sq=exp_avg_sq)
        parts = iter(zip(basis, update, self.keys, strict=True))
        for member in self.members:
            weights = flat(member.weights)
            for matrix, (vectors, coefficients, key) in zip(
                self._as_matrices(member, None, weights, None), parts, strict=False
            ):
                self._add(matrix, vectors, coefficients, member.decay, key)
            write_back(member.weights, weights)
