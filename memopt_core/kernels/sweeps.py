"""Passes over many matrices of one shape, each in one launch, that do all they can with a band while it is in cache.

A matrix's *lines* run along the basis's side: they are its columns if the basis is on the left, and otherwise its rows.
A *band* is a few neighbouring lines. Thin tensors are (matrices, rank, side).
"""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from memopt_core.kernels.jobs import AdamStep
from memopt_core.kernels.matrices import MatrixSum

# The places in a matrix's row of the table. The first five are addresses.
GRAD, STORED, SCALES, GRAD_SCALES, WEIGHTS, FIRST_ROW, KEY = range(7)
INTEGERS = 7


class Targets(NamedTuple):
    """The weights that a pass changes: a contiguous matrix for each sum, with the key of its rounding noise."""

    weights: Sequence[Tensor]
    keys: Sequence[int]
    decay: float


class Stretched(NamedTuple):
    """`Y = weight·basis·A + memory`, and `Y·Aᵀ` as the sum over dimension 1 of `shares` times `peaks`.

    Each share has its rows of `Y` divided by their largest magnitudes, since `A·Aᵀ` itself may overflow or vanish.
    """

    coefficients: Tensor
    shares: Tensor
    peaks: Tensor


class Descent(NamedTuple):
    """Adam on `Y = basis·A`, whose update goes to the weights along `basis`. The moments change in place.

    The new error is `A + error_basisᵀ·C`, where `C` is `offsets` with `Y` added to its first rows. `offsets` is spent.
    """

    basis: Tensor
    exp_avg: Tensor
    exp_avg_sq: Tensor
    age: int
    adam: AdamStep
    error_basis: Tensor | None = None
    offsets: Tensor | None = None


class FusedSweeps(Protocol):
    """What the compiled back ends provide. The sums share their shape, their device and their parts' dtypes."""

    def project_many(self, sums: Sequence[MatrixSum], thin: Tensor, over_rows: bool, with_squares: bool) -> Tensor:
        """Do `project` for each."""

    def add_scaled_many(self, targets: Targets, sums: Sequence[MatrixSum], factors: Tensor, by_row: bool) -> None:
        """Do `add_scaled` for each."""

    def dct_l1_norms_many(self, sums: Sequence[MatrixSum], over_rows: bool) -> Tensor | None:
        """Do `dct_l1_norms` for each."""

    def stretch_many(
        self, sums: Sequence[MatrixSum], basis: Tensor, weight: float, memory: Tensor, is_left: bool
    ) -> Stretched:
        """Take both products of a power iteration."""

    def descend_many(
        self, targets: Targets, sums: Sequence[MatrixSum], descent: Descent, is_left: bool
    ) -> Tensor | None:
        """Project, run Adam, and write the new errors and weights. Return the gradients' squared norms, if known."""


def _form(parts: Sequence[Tensor | None]) -> list[tuple[torch.Size, torch.dtype, bool] | None]:
    return [None if part is None else (part.shape, part.dtype, part.is_contiguous()) for part in parts]


def table_of(sums: Sequence[MatrixSum], targets: Targets | None = None) -> NDArray[np.int64]:
    """Return a row for each matrix, after checking that a kernel may follow its addresses."""
    weights, keys = ([None] * len(sums), [0] * len(sums)) if targets is None else targets[:2]
    rows, form = [], _form((*sums[0].parts, weights[0]))
    for matrix, own, key in zip(sums, weights, keys, strict=True):
        parts = *matrix.parts, own
        if _form(parts) != form or not all(each[2] for each in form if each):
            raise ValueError(f"Matrices of one launch must be contiguous and alike; got {form} and {_form(parts)}.")
        rows.append([*(0 if part is None else part.data_ptr() for part in parts), matrix.first_row, key])
    return np.array(rows, np.int64)


def written_by(targets: Targets, sums: Sequence[MatrixSum], descent: Descent) -> tuple[Tensor, ...]:
    errors = () if descent.offsets is None else (part for matrix in sums for part in matrix.written)
    return *targets.weights, *errors
