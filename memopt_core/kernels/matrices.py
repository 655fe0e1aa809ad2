"""A matrix that exists only as a sum of what is already in memory."""

from typing import NamedTuple

import torch
from torch import Tensor

RUN = 128  # int8 entries in a row that share one scale
INT8_LIMIT = 127
# Within a run, the rounding noise advances by this fraction of 2**32: uniform, at the cost of one addition.
RUN_NOISE_STEP = 0x9E3779B1
SMALLEST_SCALE = 1e-33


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
    def written(self) -> tuple[Tensor, ...]:
        """The tensors that `add_lowrank` changes."""
        return tuple(part for part in (self.stored, self.scales) if part is not None)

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
