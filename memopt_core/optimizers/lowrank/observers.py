"""The low-rank methods' metrics for `stats()`."""

from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor

from memopt_core.engine.groups import buckets_of
from memopt_core.gradients.in_error import any_error_in_grad
from memopt_core.kernels.layout import chunks
from memopt_core.kernels.matrices import MatrixSum
from memopt_core.optimizers.lowrank.batch import Batch, batches
from memopt_core.optimizers.lowrank.layout import geometry_of
from memopt_core.state.member import Member, Members, Owner
from memopt_core.stats.feedback import ErrorFeedback, Pieces, adam_updates
from memopt_core.stats.norms import joint_norm
from memopt_core.stats.recording import Record


class LowRankFigures(ErrorFeedback):
    def __init__(self, owner: Owner, basis_of: Callable[[Batch], Tensor]) -> None:
        """`basis_of` gives the orthonormal vectors that the latest step moved along."""
        super().__init__(owner)
        self._basis_of = basis_of

    def errors(self, member: Member[Any]) -> Iterator[Tensor]:
        width, scales = geometry_of(member).columns, member.state.get("error_scales")
        error = MatrixSum(None, member.state["error"].view(-1, width), scales)
        for rows in chunks(len(error.like), width, beside=error.like):
            yield member.kernels.read_sum(error, rows, slice(None))

    def updates(self, members: Members) -> Pieces:
        """Return the thin updates, which have the norms of the whole ones since a basis is orthonormal."""
        return adam_updates(members)

    def sees_gradients(self) -> bool:
        return not any_error_in_grad(self.owner)

    def measure(self, members: Members, record: Record) -> None:
        super().measure(members, record)
        compressed = [member for member in members if member.compressed]
        if not (compressed and self.sees_gradients()) or any(member.param.grad is None for member in compressed):
            return
        captured = {
            batch.members[0].index: [batch.captured_norm(self._basis_of(batch))]
            for bucket in buckets_of(compressed)
            for batch in batches(bucket)
        }
        inside = joint_norm((member, captured.get(member.index, ())) for member in compressed)
        whole = joint_norm((member, [member.grad]) for member in compressed)
        record.add_share("captured_share", inside.square(), whole.square())
