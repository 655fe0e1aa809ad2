"""DCT-AdamW: low-rank Adam on a few vectors of a fixed transform. Modoranu and others, arXiv 2505.17967."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from memopt_core import transforms
from memopt_core.checkpoint import CheckpointError
from memopt_core.kernels.interface import compute_dtype
from memopt_core.lowrank.batch import Batch
from memopt_core.lowrank.fixed_basis import FixedBasis, tables_for
from memopt_core.lowrank.geometry import Geometry
from memopt_core.lowrank.optimizer import LowRankOptimizer, LowRankOptions
from memopt_core.member import Member
from memopt_core.options import OptionError, option
from memopt_core.state import Buffer, Declaration
from memopt_core.transforms import Table

# The longest side that `auto` transforms by a matrix. docs/low-rank.md gives the grounds.
_MATRIX_UP_TO = {"cpu": 128}
_MATRIX_UP_TO_ELSEWHERE = 512

TableKey = tuple[Table, int, torch.dtype, torch.device]


@dataclass(frozen=True)
class DCTAdamWOptions(LowRankOptions):
    proj: Literal["dct", "hadamard", "hdm"] = option("dct", "The transform; `hdm` means `hadamard`")
    update_proj_gap: int = option(1, "Steps between choices of the vectors", at_least=1)
    sim_type: Literal["auto", "matmul", "makhoul"] = option("auto", "Transform by a matrix or by an FFT")

    def check_combination(self) -> None:
        if self.sim_type == "makhoul" and self.proj != "dct":
            raise OptionError("sim_type='makhoul' computes a DCT. Use proj='dct' or sim_type='auto'.")


class DCTAdamW(LowRankOptimizer[DCTAdamWOptions]):
    """Low-rank Adam that stores `rank` indices per matrix in place of a basis."""

    method = "dct_adamw"
    schema = DCTAdamWOptions

    def _start_process_state(self) -> None:
        super()._start_process_state()
        self._tables: dict[TableKey, Tensor] = {}

    def _basis_is_left(self, rows: int, columns: int, options: DCTAdamWOptions) -> bool:
        return rows < columns

    def _declare_basis(self, geometry: Geometry, rank: int, dtype: torch.dtype) -> Declaration:
        return {"indices": Buffer((geometry.matrices, rank), torch.int32)}

    def _table_keys(self, member: Member[DCTAdamWOptions]) -> list[TableKey]:
        options, side, device = member.options, self._geometry(member).basis_side, member.param.device
        planned = "cuda" if torch.cuda.is_available() else "cpu"  # where a model on the meta device is headed
        small = side <= _MATRIX_UP_TO.get(planned if device.type == "meta" else device.type, _MATRIX_UP_TO_ELSEWHERE)
        by_matrix = options.sim_type == "matmul" or (options.sim_type == "auto" and small)
        kinds = tables_for(options.proj != "dct", by_matrix)
        return [(kind, side, compute_dtype(member.param.dtype), device) for kind in kinds]

    def _declared_shared_bytes(self, members: Sequence[Member[DCTAdamWOptions]]) -> int:
        keys = {key for member in members if member.compressed for key in self._table_keys(member)}
        return sum(transforms.table_entries(kind, size) * dtype.itemsize for kind, size, dtype, _ in keys)

    def _check_loaded(self, member: Member[DCTAdamWOptions]) -> None:
        if member.compressed:
            indices = member.state["indices"]
            if ((indices < 0) | (indices >= self._geometry(member).basis_side)).any():
                raise CheckpointError(f"The checkpoint's indices of {member.label} are damaged. Use an earlier one.")

    def _fixed_basis(self, batch: Batch) -> FixedBasis:
        tables = {key: transforms.table(*key) for key in self._table_keys(batch.members[0])}
        self._tables |= tables
        return FixedBasis(
            batch.kernels, batch.geometry.basis_side, batch.dtype, {key[0]: table for key, table in tables.items()}
        )

    def _basis(self, batch: Batch) -> Tensor:
        return self._fixed_basis(batch).vectors(batch.load("indices"))

    def _update_batch(self, batch: Batch) -> None:
        options: DCTAdamWOptions = batch.options
        transform = self._fixed_basis(batch)
        indices, exp_avg, exp_avg_sq = (batch.load(name) for name in ("indices", "exp_avg", "exp_avg_sq"))
        if batch.step == 1 or batch.step % options.update_proj_gap == 0:
            ranking = batch.summed_over_lines(transform.l1_norms).argsort(descending=True, stable=True)
            previous, indices = indices, ranking[:, : options.rank]
            stays, source = (indices[:, :, None] == previous[:, None, :]).max(-1, keepdim=True)
            exp_avg, exp_avg_sq = (old.gather(1, source.expand_as(old)).mul_(stays) for old in (exp_avg, exp_avg_sq))
            batch.save(indices=indices)
        basis = transform.vectors(indices)
        projected = batch.down(basis)
        if options.error_feedback:
            batch.set_errors(-basis, projected)
        batch.adam_update(basis, exp_avg, exp_avg_sq, projected)
