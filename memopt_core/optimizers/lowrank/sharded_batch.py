"""A batch whose matrices are split by rows over several ranks.

Each rank keeps a slice of every thin tensor, and all ranks join them and do the same small arithmetic. Only
an exact SVD ever needs a whole matrix.
"""

from collections.abc import Callable
from functools import cached_property

import torch
from torch import Tensor

from memopt_core.distributed.shards import Shard
from memopt_core.kernels.matrices import MatrixSum
from memopt_core.optimizers.lowrank.batch import Batch


class ShardedBatch(Batch):
    @cached_property
    def shard(self) -> Shard:
        assert self.members[0].shard is not None
        return self.members[0].shard

    def _rows(self) -> range:
        return self.shard.span(self.geometry.rows)

    def load(self, name: str) -> Tensor:
        sides = {"basis": self.geometry.basis_side, "indices": self.options.rank}
        return self.shard.joined(super().load(name), sides.get(name, self.geometry.other_side))

    def _own_part(self, thin: Tensor) -> Tensor:
        return self.shard.cut(thin)

    def _project(self, thin: Tensor, over_rows: bool, with_squares: bool = False) -> Tensor:
        if self._rows():
            product = super()._project(self.shard.cut(thin) if over_rows else thin, over_rows, with_squares)
        else:
            product = thin.new_zeros(len(thin), thin.shape[1] + with_squares, self.geometry.columns if over_rows else 0)
        return self.shard.summed(product) if over_rows else self.shard.joined(product, self.geometry.rows)

    def _read(self, matrix: MatrixSum, rows: slice, columns: slice) -> Tensor:
        if matrix.like[rows].numel():
            return super()._read(matrix, rows, columns)
        return matrix.like[rows, columns].to(self.dtype)

    def whole(self, index: int) -> Tensor:
        own_rows = self._read(self.sums[index], slice(None), slice(None))
        transposed = self.shard.joined(own_rows.T, self.geometry.rows)
        return transposed.T if self.geometry.left else transposed

    def _band(self, matrix: MatrixSum, lines: slice) -> Tensor:
        band = super()._band(matrix, lines)
        return self.shard.rows_to_columns(band.T, self.geometry.rows).T if self.geometry.left else band

    def summed_over_lines(self, measure: Callable[[Tensor], Tensor]) -> Tensor:
        nothing = torch.zeros(self.geometry.basis_side, dtype=self.dtype, device=self.device)
        return self.shard.summed(super().summed_over_lines(lambda band: measure(band) if len(band) else nothing))

    def _add_rows(self, matrix: MatrixSum, left: Tensor, right: Tensor, factor: float, key: int) -> None:
        if self._rows():
            super()._add_rows(matrix, self.shard.cut(left), right, factor, key)
