"""Parameters of one shape, stepped together so that each pass over them is one launch.

Under FSDP2 a matrix is split by rows. Each rank then keeps a slice of every thin tensor, and all ranks join the slices
and do the same small arithmetic. Only an exact SVD ever needs a whole matrix.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

from memopt_core._compat import foreach_copy_
from memopt_core.distributed.shards import Shard
from memopt_core.engine.adam import adam_step
from memopt_core.gradients.int8 import Int8Entries, Int8Gradient
from memopt_core.gradients.virtual import VirtualGradient
from memopt_core.kernels.jobs import AdamJob
from memopt_core.kernels.matrices import LowRank, MatrixSum, runs_in
from memopt_core.kernels.noise import ERROR_STREAM
from memopt_core.optimizers.lowrank.layout import Geometry, geometry_of
from memopt_core.state import flat
from memopt_core.state.member import Member, Members

_CPU_BATCH_ENTRIES = 1 << 19  # in one stacked thin tensor
_GPU_BATCH_ENTRIES = 1 << 24
_CPU_BAND_ENTRIES = 1 << 18
_GPU_BAND_ENTRIES = 1 << 23


def codes_of(member: Member[Any], geometry: Geometry) -> Int8Entries | None:
    """Return the member's int8 gradient, if a kernel can read it as it is."""
    codes: Int8Entries | None = Int8Gradient.contents_of(member.grad)
    return codes if codes is not None and codes.values.shape[1] == geometry.columns else None


def bands(lines: int, length: int, device: torch.device) -> Iterator[slice]:
    """Cut a matrix's lines of this length into bands that are small enough to form in memory."""
    size = max(1, (_CPU_BAND_ENTRIES if device.type == "cpu" else _GPU_BAND_ENTRIES) // length)
    return (slice(start, start + size) for start in range(0, lines, size))


class _Unsplit(Shard):
    """The only shard of matrices that one process holds whole."""

    def summed(self, partial: Tensor) -> Tensor:
        return partial

    def joined(self, piece: Tensor, size: int) -> Tensor:
        return piece


class Batch:
    """Products with and updates of the matrices `A = g + e` (gradient plus error), which are never formed.

    Thin tensors are (matrices, rank, side), so a rule is written once for a basis on either side. A matrix's *lines*
    run along the basis's side: they are its columns if the basis is on the left, and otherwise its rows.
    """

    def __init__(self, members: Sequence[Member[Any]], geometry: Geometry) -> None:
        first = members[0]
        self.members, self.geometry, self.kernels = members, geometry, first.kernels
        self.options, self.step = first.options, first.steps_taken
        self._shard = first.shard if first.shard is not None and geometry.split else _Unsplit(None, 0, 1)
        self.sums = [matrix for member in members for matrix in self._gradients_with_errors(member)]
        self.dtype, self.device = self.sums[0].dtype, first.param.device
        self._keys = [key for member in members for key in [member.noise_key] * geometry.matrices]

    def _as_matrices(self, member: Member[Any], whole: MatrixSum) -> list[MatrixSum]:
        """Split `whole`, which holds a parameter's tensors in any shape, into its matrices."""
        count, rows, columns = self.geometry.matrices, len(self._shard.span(self.geometry.rows)), self.geometry.columns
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
        """Return a new stack of the members' thin state of this name."""
        sides = {"basis": self.geometry.basis_side, "indices": self.options.rank}
        own = torch.cat([member.state[name] for member in self.members])
        return self._shard.joined(own, sides.get(name, self.geometry.other_side))

    def save(self, **stacks: Tensor) -> None:
        for name, stack in stacks.items():
            parts = self._shard.cut(stack).split(self.geometry.matrices)
            foreach_copy_([member.state[name] for member in self.members], parts)

    def _own_product(self, thin: Tensor, over_rows: bool, squares: Tensor | None = None) -> Tensor:
        return self.kernels.project(self.sums, self._shard.cut(thin) if over_rows else thin, over_rows, squares)

    def _from_all_ranks(self, own: Tensor, over_rows: bool) -> Tensor:
        return self._shard.summed(own) if over_rows else self._shard.joined(own, self.geometry.rows)

    def down(self, basis: Tensor) -> Tensor:
        """Project onto the basis: `PᵀA`."""
        return self._from_all_ranks(self._own_product(basis, self.geometry.left), self.geometry.left)

    def up(self, coefficients: Tensor) -> Tensor:
        """Multiply from the other side, back to the basis's: `(A·Yᵀ)ᵀ`."""
        return self._from_all_ranks(self._own_product(coefficients, not self.geometry.left), not self.geometry.left)

    def _own_product_and_squares(self, basis: Tensor) -> tuple[Tensor, Tensor]:
        squares = basis.new_zeros(len(self.sums), self.sums[0].like.shape[self.geometry.left])
        return self._own_product(basis, self.geometry.left, squares), squares

    def down_with_squares(self, basis: Tensor) -> tuple[Tensor, Tensor]:
        """Return `PᵀA` and, from the same pass, the squared norm of each line of the gradient."""
        product, squares = self._own_product_and_squares(basis)
        both = self._from_all_ranks(torch.cat([product, squares[:, None]], 1), self.geometry.left)
        return both[:, :-1], both[:, -1]

    def down_and_measure(self, basis: Tensor) -> Tensor:
        """Return `PᵀA`. The same pass gives each member its `grad_norm`, which saves `stats()` a read."""
        if self.sums[0].grad is None or self.members[0].grad_norm is not None:
            return self.down(basis)
        product, squares = self._own_product_and_squares(basis)
        for member, norm in zip(self.members, squares.view(len(self.members), -1).sum(1).sqrt(), strict=True):
            member.grad_norm = norm
        return self._from_all_ranks(product, self.geometry.left)

    def captured_norm(self, basis: Tensor) -> Tensor:
        """Return this process's part of the norm of `Pᵀg`. From here on, the batch leaves its errors out."""
        self.sums = [matrix._replace(stored=None, scales=None) for matrix in self.sums]
        norm: Tensor = torch.linalg.vector_norm(self._shard.cut(self.down(basis)))
        return norm

    def whole(self, index: int) -> Tensor:
        """Form one matrix in memory, with the basis's side first."""
        own_rows = self.kernels.read_sum(self.sums[index], slice(None), slice(None))
        transposed = self._shard.joined(own_rows.T, self.geometry.rows)
        return transposed.T if self.geometry.left else transposed

    def summed_over_lines(self, measure: Callable[[Sequence[MatrixSum]], Tensor]) -> Tensor:
        """Sum a measure of whole lines over the ranks. `measure` returns a row for each matrix that it is given."""
        if not (self.geometry.split and self.geometry.left):
            return self._shard.summed(measure(self.sums))
        rows, columns = self.geometry.rows, self.geometry.columns
        totals = torch.zeros(len(self.sums), rows, dtype=self.dtype, device=self.device)
        for matrix, total in zip(self.sums, totals, strict=True):
            for band in bands(columns, rows, self.device):
                lines = self._shard.rows_to_columns(self.kernels.read_sum(matrix, slice(None), band), rows)
                total += measure([MatrixSum(lines, None)])[0]
        return self._shard.summed(totals)

    def adam(self, exp_avg: Tensor, exp_avg_sq: Tensor, projected: Tensor, lr: float) -> Tensor:
        """Advance and save the moments, which are contiguous, and return the change that Adam would make."""
        update, step = torch.zeros_like(exp_avg), adam_step(self.members[0])._replace(lr=lr)
        self.kernels.adamw_many([AdamJob(update, projected.contiguous(), exp_avg, exp_avg_sq, self.step, step)])
        self.save(exp_avg=exp_avg, exp_avg_sq=exp_avg_sq)
        return update

    def _along(self, basis: Tensor, coefficients: Tensor) -> LowRank:
        left, right = (basis, coefficients) if self.geometry.left else (coefficients, basis)
        return self._shard.cut(left), right

    @contextmanager
    def _weights(self) -> Iterator[list[MatrixSum]]:
        """Yield the weight matrices, to be changed in place."""
        with ExitStack() as stack:
            flats = [(member, stack.enter_context(member.flat_weights())) for member in self.members]
            yield [matrix for member, own in flats for matrix in self._as_matrices(member, MatrixSum(None, own))]

    def store_errors(self, basis: Tensor, coefficients: Tensor) -> None:
        """`e ← A + P·coefficients`."""
        keys = [key ^ ERROR_STREAM for key in self._keys]
        self.kernels.store_sums(self.sums, keys, lowrank=self._along(basis, coefficients))

    def add_to_weights(self, basis: Tensor, coefficients: Tensor) -> None:
        """`w ← decay·w + P·coefficients`."""
        lowrank = self._along(basis, coefficients)
        with self._weights() as weights:
            self.kernels.store_sums(weights, self._keys, self.members[0].decay, lowrank=lowrank)

    def add_scaled_gradients(self, factors: Tensor) -> None:
        """`w ← decay·w + factors∘g`, with a factor for each line."""
        own = factors[:, None] if self.geometry.left else self._shard.cut(factors)[..., None]
        with self._weights() as weights:
            sums = [matrix._replace(stored=each.stored) for matrix, each in zip(self.sums, weights, strict=True)]
            self.kernels.store_sums(sums, self._keys, self.members[0].decay, factors=own)


def batches(bucket: Members) -> Iterator[Batch]:
    """Group the members whose matrices and gradients are alike."""
    alike = defaultdict(list)
    for member in bucket:
        if (geometry := geometry_of(member)).matrices:
            form = codes_of(member, geometry) is None, member.grad is member.state.get("error"), member.grad.dtype
            alike[geometry, form].append(member)
    for (geometry, _), similar in alike.items():
        entries = geometry.matrices * similar[0].options.rank * max(geometry.rows, geometry.columns)
        size = math.ceil((_CPU_BATCH_ENTRIES if similar[0].param.is_cpu else _GPU_BATCH_ENTRIES) / entries)
        for start in range(0, len(similar), size):
            yield Batch(similar[start : start + size], geometry)
