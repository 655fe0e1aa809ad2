"""The base of the low-rank methods: what is compressed, the error buffer, and batching."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

import torch
from torch import Tensor

from memopt_core.dense import AdamOptions, declare_dense, declare_moments, dense_update
from memopt_core.feedback import FeedbackOptimizer
from memopt_core.grouping import Group, Role
from memopt_core.kernels.interface import compute_dtype
from memopt_core.kernels.matrices import MatrixSum, runs_in
from memopt_core.kernels.reference.chunks import chunks
from memopt_core.lowrank.batch import Batch
from memopt_core.lowrank.geometry import Geometry, as_matrices
from memopt_core.lowrank.grad_storage import GradStorage
from memopt_core.lowrank.sharded_batch import ShardedBatch
from memopt_core.member import Member
from memopt_core.norms import corrected_moments, joint_norm
from memopt_core.options import OptionError, option
from memopt_core.recording import Record
from memopt_core.scaler import show_to_scalers
from memopt_core.state import Buffer, Declaration

_BATCH_ENTRIES = 1 << 20  # in one stacked thin tensor


@dataclass(frozen=True)
class LowRankOptions(AdamOptions):
    rank: int = option(16, "Size of each matrix's subspace", at_least=1)
    error_feedback: bool = option(True, "Carry what the projection drops into the next step")
    error_storage: Literal["int8", "full", "grad"] = option("int8", "How the error is held")
    compress_heads: bool = option(False, "Compress embeddings and heads too")

    @property
    def error_in_grad(self) -> bool:
        return self.error_feedback and self.error_storage == "grad"


LowRankT = TypeVar("LowRankT", bound=LowRankOptions)


class LowRankOptimizer(FeedbackOptimizer[LowRankT]):
    group_switch = "enable_lowrank"

    def _basis_is_left(self, rows: int, columns: int, options: LowRankT) -> bool:
        raise NotImplementedError

    def _declare_basis(self, geometry: Geometry, rank: int, dtype: torch.dtype) -> Declaration:
        raise NotImplementedError

    def _update_batch(self, batch: Batch) -> None:
        raise NotImplementedError

    def _basis(self, batch: Batch) -> Tensor:
        """The orthonormal vectors that the latest step moved along."""
        raise NotImplementedError

    def _geometry(self, member: Member[LowRankT]) -> Geometry:
        count, rows, columns = as_matrices(member.param.shape, member.options.rank)
        stacked = (count, rows, columns) == member.param.shape  # then a shard holds whole matrices
        left = self._basis_is_left(rows, columns, member.options)
        split = member.shard is not None and not stacked
        return Geometry(len(member.weights) if stacked else count, rows, columns, left, split)

    def sharding_obstacle(self, member: Member[LowRankT]) -> str | None:
        return "FSDP2 owns the gradient's memory; use error_storage='int8'" if member.options.error_in_grad else None

    def _compresses(self, param: Tensor, name: str, role: Role, options: LowRankT) -> bool:
        wanted = role == "other" or (options.compress_heads and role != "norm")
        return wanted and min(as_matrices(param.shape, options.rank)[1:]) > options.rank

    def _check_member(self, member: Member[LowRankT]) -> None:
        shape, rank = tuple(member.param.shape), member.options.rank
        if member.compressed and (len(shape) < 2 or min(as_matrices(shape, rank)[1:]) < rank):
            raise OptionError(
                f"{member.label} has shape {shape}, so it cannot have rank {rank}. "
                "Lower rank, or take it out of the enable_lowrank group."
            )

    def _declare(self, member: Member[LowRankT]) -> Declaration:
        if not member.compressed:
            return declare_dense(member)
        options, geometry, weights = member.options, self._geometry(member), member.weights
        dtype = compute_dtype(weights.dtype)
        declaration = declare_moments((geometry.matrices, options.rank, geometry.other_side), dtype)
        declaration |= self._declare_basis(geometry, options.rank, dtype)
        if member.shard is not None and geometry.split:
            for name, ((*others, side), kind) in declaration.items():
                declaration[name] = Buffer((*others, len(member.shard.span(side))), kind)
        if options.error_feedback and options.error_storage == "int8":
            declaration["error"] = Buffer(tuple(weights.shape), torch.int8)
            runs = (weights.numel() // geometry.columns, runs_in(geometry.columns))
            declaration["error_scales"] = Buffer(runs, torch.float32)
        elif options.error_feedback:
            declaration["error"] = Buffer(tuple(weights.shape), weights.dtype)
        return declaration

    # The error in the gradient's storage

    def _start_process_state(self) -> None:
        super()._start_process_state()
        self._grad_storage = GradStorage(self)

    def _watch_parameters(self) -> None:
        for member in self.members():
            if member.compressed and member.options.error_in_grad and member.param.is_floating_point():
                self._grad_storage.watch(member.param)
                show_to_scalers(self)

    def _admit(self, group: Group) -> None:
        super()._admit(group)
        self._watch_parameters()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._grad_storage.release()
        self._grad_storage.forget_loans()
        self._watch_parameters()

    def remove_hooks(self) -> None:
        self._grad_storage.release()

    def declared_gradient_bytes(self, member: Member[LowRankT]) -> int:
        return 0 if member.compressed and member.options.error_in_grad else super().declared_gradient_bytes(member)

    def _keeps_gradients(self) -> bool:
        return self.scaling_obstacle() is None

    @property
    def needs_adapter(self) -> bool:
        return self.scaling_obstacle() is not None

    def scaling_obstacle(self) -> str | None:
        if any(self.schema.of_group(group).error_in_grad for group in self.param_groups):
            return "error_storage='grad' keeps the error inside the gradient; use 'int8' or 'full'"
        return None

    def _stepping_members(self) -> list[Member[LowRankT]]:
        self._grad_storage.check()
        return super()._stepping_members()

    # The step

    def _batches(self, members: Sequence[Member[LowRankT]]) -> Iterator[Batch]:
        alike = defaultdict(list)
        for member in members:
            if (geometry := self._geometry(member)).matrices:
                param = member.param
                alike[geometry, member.shard, id(member.group), member.steps_taken, param.device, param.dtype].append(
                    member
                )
        for (geometry, *_), similar in alike.items():
            entries = geometry.matrices * similar[0].options.rank * max(geometry.rows, geometry.columns)
            size, kind = math.ceil(_BATCH_ENTRIES / entries), ShardedBatch if geometry.split else Batch
            for start in range(0, len(similar), size):
                yield kind(similar[start : start + size], geometry, self._kernels(similar[0]))

    def _update(self, members: Sequence[Member[LowRankT]]) -> None:
        compressed = [member for member in members if member.compressed]
        lent = [member for member in compressed if member.options.error_in_grad]
        for member in lent:
            self._grad_storage.collect(member.param, member.state["error"])
        for batch in self._batches(compressed):
            with torch.autocast(batch.device.type, enabled=False):
                self._update_batch(batch)
        for member in lent:
            member.param.grad = None
        for member in members:
            if not member.compressed:
                dense_update(self._kernels(member), member)

    # Figures

    def _errors(self, member: Member[LowRankT]) -> Iterator[Tensor]:
        width, scales = self._geometry(member).columns, member.state.get("error_scales")
        error = MatrixSum(None, member.state["error"].view(-1, width), scales)
        for rows in chunks(len(error.like), width):
            yield self._kernels(member).read_sum(error, rows, slice(None))

    def _updates(self, members: Sequence[Member[LowRankT]]) -> Iterator[tuple[Member[LowRankT], Iterable[Tensor]]]:
        """A basis is orthonormal, so the thin update has the norm of the whole one."""
        return ((member, (moment * rate for moment, rate in corrected_moments(member))) for member in members)

    def _measure(self, members: Sequence[Member[LowRankT]], record: Record) -> None:
        super()._measure(members, record)
        compressed = [member for member in members if member.compressed]
        if not (compressed and self._keeps_gradients()):
            return
        captured = {}
        for batch in self._batches(compressed):
            with torch.autocast(batch.device.type, enabled=False):
                captured[batch.members[0].index] = [batch.captured_norm(self._basis(batch))]
        inside = joint_norm((member, captured.get(member.index, ())) for member in compressed)
        whole = joint_norm((member, [member.grad]) for member in compressed)
        record.add_share("captured_share", inside.square(), whole.square())
