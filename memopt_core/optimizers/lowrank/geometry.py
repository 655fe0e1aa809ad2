"""How a parameter is seen as matrices."""

import math
from collections.abc import Sequence
from typing import NamedTuple


class Geometry(NamedTuple):
    matrices: int
    rows: int
    columns: int
    left: bool  # whether the basis spans the rows' side
    split: bool = False  # whether each matrix's rows are spread over several ranks

    @property
    def basis_side(self) -> int:
        return self.rows if self.left else self.columns

    @property
    def other_side(self) -> int:
        return self.columns if self.left else self.rows


def as_matrices(shape: Sequence[int], rank: int) -> tuple[int, int, int]:
    """Return (matrices, rows, columns). Stacked experts keep their shape; the rest is one matrix of `shape[0]` rows."""
    if len(shape) == 3 and min(shape[1:]) > rank:
        return shape[0], shape[1], shape[2]
    return 1, math.prod(shape[:1]), math.prod(shape[1:])
