"""A batch of whole matrices on a compiled back end, where each pass is one launch and neighbouring passes merge."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import cast

from torch import Tensor

from memopt_core.kernels.sweeps import Descent, FusedSweeps, Targets
from memopt_core.optimizers.lowrank.batch import Batch


class FusedBatch(Batch):
    @property
    def _sweeps(self) -> FusedSweeps:
        return cast(FusedSweeps, self.kernels)

    @contextmanager
    def _targets(self) -> Iterator[Targets]:
        with ExitStack() as stack:
            flats = [stack.enter_context(member.flat_weights()) for member in self.members]
            weights = [matrix for each in flats for matrix in each.view(self.geometry[:3]).unbind()]
            yield Targets(weights, self.keys, self.members[0].decay)

    def _project(self, thin: Tensor, over_rows: bool, with_squares: bool = False) -> Tensor:
        return self._sweeps.project_many(self.sums, thin, over_rows, with_squares)

    def dct_l1_norms(self) -> Tensor | None:
        return self._sweeps.dct_l1_norms_many(self.sums, self.geometry.left)

    def stretch(self, basis: Tensor, weight: float, left: Tensor, right: Tensor) -> tuple[Tensor, Tensor]:
        memory = left @ right
        coefficients, shares, peaks = self._sweeps.stretch_many(self.sums, basis, weight, memory, self.geometry.left)
        peak = peaks.amax((1, 2), keepdim=True)
        return coefficients.div_(peak[:, 0]), shares.mul_(peaks / peak).sum(1)

    def descend(self, descent: Descent, memory: float = 1.0) -> None:
        if descent.offsets is not None and memory != 1:
            descent.offsets[:, : descent.basis.shape[1]] *= memory
        with self._targets() as targets:
            squares = self._sweeps.descend_many(targets, self.sums, descent, self.geometry.left)
        if squares is not None:
            for member, norm in zip(self.members, squares.view(len(self.members), -1).sum(1).sqrt(), strict=True):
                member.grad_norm = norm
        self.save(exp_avg=descent.exp_avg, exp_avg_sq=descent.exp_avg_sq)

    def add_scaled_gradients(self, factors: Tensor) -> None:
        with self._targets() as targets:
            self._sweeps.add_scaled_many(targets, self.sums, factors, not self.geometry.left)
