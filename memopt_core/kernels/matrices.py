"""A matrix that exists only as a sum of what is already in memory, and the table that lists many for one launch."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

RUN = 128  # int8 entries in a row that share one scale
INT8_LIMIT = 127
# Within a run, the rounding noise advances by this fraction of 2**32: uniform, at the cost of one addition.
RUN_NOISE_STEP = 0x9E3779B1
SMALLEST_SCALE = 1e-33

# The places in a row of the table. `GRAD` and `STORED` each start a group of four, which is zero for an absent term.
ADDRESS, SCALES, ITEMSIZE, IS_BF16 = range(4)
GRAD, STORED = 0, 4
HEIGHT, WIDTH, FIRST_ROW, KEY = range(8, 12)
INTEGERS = 12
_FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)

LowRank = tuple[Tensor, Tensor]  # the stacks `left` and `right`, which stand for `leftᵀ·right`


class MatrixSum(NamedTuple):
    """The matrix `grad + stored`, of which either may be absent. Both are contiguous, and rows by columns."""

    grad: Tensor | None
    stored: Tensor | None  # floats, or int8 codes that `scales` multiplies
    scales: Tensor | None = None
    first_row: int = 0  # where these rows sit in their parameter, which sets their rounding noise
    grad_scales: Tensor | None = None  # for a gradient of int8 codes
    is_float64: bool = False  # whether the codes stand for such a gradient

    @property
    def parts(self) -> tuple[Tensor | None, ...]:
        return self.grad, self.stored, self.scales, self.grad_scales

    @property
    def like(self) -> Tensor:
        tensor = self.stored if self.grad is None else self.grad
        assert tensor is not None
        return tensor

    @property
    def dtype(self) -> torch.dtype:
        """The dtype of the arithmetic."""
        return torch.float64 if self.is_float64 else torch.promote_types(self.like.dtype, torch.float32)


def runs_in(columns: int) -> int:
    return -(-columns // RUN)


def _form(matrix: MatrixSum) -> list[tuple[torch.Size, torch.dtype, bool] | None]:
    return [None if part is None else (part.shape, part.dtype, part.is_contiguous()) for part in matrix.parts]


def _term(values: Tensor | None, scales: Tensor | None) -> tuple[int, ...]:
    if values is None:
        return 0, 0, 0, 0
    if values.dtype not in (_FLOATS if scales is None else (torch.int8,)):
        raise ValueError(f"A kernel reads floats of 16 to 64 bits, or int8 codes with scales; got {values.dtype}.")
    return (
        values.data_ptr(),
        0 if scales is None else scales.data_ptr(),
        values.itemsize,
        values.dtype == torch.bfloat16,
    )


def table_of(sums: Sequence[MatrixSum], keys: Sequence[int] | None = None) -> NDArray[np.int64]:
    """Return a row for each matrix, after checking that a kernel may follow its addresses."""
    rows, form = [], _form(sums[0])
    for matrix, key in zip(sums, keys or [0] * len(sums), strict=True):
        if _form(matrix) != form or not all(each[2] for each in form if each):
            raise ValueError(f"Matrices of one launch must be contiguous and alike; got {form} and {_form(matrix)}.")
        terms = *_term(matrix.grad, matrix.grad_scales), *_term(matrix.stored, matrix.scales)
        rows.append([*terms, *matrix.like.shape, matrix.first_row, key])
    return np.array(rows, np.int64)


def stored_tensors(sums: Sequence[MatrixSum]) -> tuple[Tensor, ...]:
    return tuple(part for matrix in sums for part in (matrix.stored, matrix.scales) if part is not None)
