"""What every back end provides. Tensors are flat and contiguous unless a function says otherwise."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from memopt_core.kernels.jobs import AdamJob, AdamStep
from memopt_core.kernels.layout import BlockLayout, BlockSelection, Window
from memopt_core.kernels.matrices import LowRank, MatrixSum

MAX_AGE = 0xFFFF
SAME_SIZE_INTEGER = {2: torch.int16, 4: torch.int32, 8: torch.int64}


def compute_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype == torch.float64 else torch.float32


def gradient_limit(dtype: torch.dtype) -> float:
    """Return what finite gradients are clamped to, since a square that overflowed would freeze its weight."""
    return 1e150 if dtype == torch.float64 else 1e18


class SparseMoments(NamedTuple):
    """Adam's state for each slot of a selection."""

    exp_avg: Tensor
    exp_avg_sq: Tensor
    ages: Tensor  # steps in the selection before it was last renewed: unsigned, stored as int16


class Curvature(NamedTuple):
    """AdaHessian's second moment: one value for each `run` consecutive weights."""

    exp_avg_sq: Tensor
    estimate: Tensor | None  # this step's signed diagonal, if it has one
    run: int
    estimates: int  # how many there have been, this one included
    power: float


class Kernels(Protocol):
    def select_blocks(
        self, values: Tensor, layout: BlockLayout, largest: bool, skip_zeros: bool = False
    ) -> BlockSelection:
        """Select each block's smallest or largest magnitudes. Ties go to the lower index; NaN is largest.

        With `skip_zeros`, a zero is larger still.
        """

    def gather_add(self, out: Tensor, values: Tensor, selection: BlockSelection) -> None:
        """Add the selected entries of `values` to `out`."""

    def sampled_product(self, out: Tensor, left: Tensor, right: Tensor, selection: BlockSelection) -> None:
        """Add the selected entries of `leftᵀ·right` to an fp32 `out`. Both have one row per token."""

    def sampled_row_sums(
        self, out: Tensor, grads: Tensor, order: Tensor, starts: Tensor, selection: BlockSelection
    ) -> None:
        """Add the selected entries of the matrix whose row r sums `grads[order[starts[r]:starts[r + 1]]]`."""

    def move_moments(
        self, moments: SparseMoments, old: BlockSelection, new: BlockSelection, elapsed: int
    ) -> SparseMoments:
        """Entries that stay keep their moments and age by `elapsed` steps; newcomers start from zero."""

    def adamw_many(self, jobs: Sequence[AdamJob]) -> None:
        """Take an AdamW step for each job, in one launch. The jobs share their device, dtypes and type of `where`.

        With a `BlockSelection`, all weights decay, which may take a second launch, and the selected ones are updated.
        With a `ColumnLayout`, only those columns decay and are updated.
        """

    def read_sum(self, matrix: MatrixSum, rows: slice, columns: slice) -> Tensor:
        """Return a new tensor that holds this part of the sum."""

    def project(
        self, sums: Sequence[MatrixSum], thin: Tensor, over_rows: bool, squares: Tensor | None = None
    ) -> Tensor:
        """Return `thin·A` for each sum `A` if `over_rows`, and otherwise `thin·Aᵀ`, in one launch.

        The sums share their shape, device and dtypes. `thin` and the result are stacks with any strides. The squares
        of each gradient, summed along the same side, are added to its row of `squares`.
        """

    def store_sums(
        self,
        sums: Sequence[MatrixSum],
        keys: Sequence[int],
        decay: float = 1.0,
        factors: Tensor | None = None,
        lowrank: LowRank | None = None,
    ) -> None:
        """`stored ← factors∘grad + decay·stored + leftᵀ·right` for each sum, in one launch.

        The result is rounded or quantised stochastically, by that sum's key. `factors` has the shape
        (matrices, rows, 1) or (matrices, 1, columns).
        """

    def dct_l1_norms(self, sums: Sequence[MatrixSum], over_rows: bool) -> Tensor | None:
        """Return the L1 norm of each DCT coefficient, over each sum's columns if `over_rows` and otherwise its rows.

        Return None if the back end has no kernel for this size or dtype.
        """

    def add_rounded(self, total: Tensor, values: Tensor, key: int) -> None:
        """`total += values`, rounded stochastically."""

    def window_products(self, window: Window, row: int, used: int) -> Tensor:
        """The float64 scalar products of one row with each of the first `used`."""

    def add_combination(
        self, weights: Tensor, window: Window, first_row: int, factors: Tensor, decay: float, key: int
    ) -> None:
        """`weights ← decay·weights + Σ factors[i]·row[first_row + i]`, summed in float64."""

    def fill_signs(self, out: Tensor, key: int) -> None:
        """Fill with ±1."""

    def hessian_update(
        self, weights: Tensor, grad: Tensor, exp_avg: Tensor, curvature: Curvature, age: int, step: AdamStep
    ) -> None:
        """Take AdaHessian's step number `age`."""
