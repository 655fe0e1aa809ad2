"""DCT-AdamW: low-rank Adam on a few vectors of a fixed transform. Modoranu and others, arXiv 2505.17967."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Literal

import torch
from torch import Tensor

from memopt_core import transforms
from memopt_core.engine.method import Parts
from memopt_core.engine.optimizer import MemoptOptimizer
from memopt_core.gradients.in_error import InErrorStore
from memopt_core.kernels.interface import compute_dtype
from memopt_core.kernels.matrices import MatrixSum
from memopt_core.optimizers.lowrank import layout
from memopt_core.optimizers.lowrank.batch import Batch, bands, batches
from memopt_core.optimizers.lowrank.layout import LowRankOptions
from memopt_core.optimizers.lowrank.observers import LowRankFigures
from memopt_core.options import OptionError, option
from memopt_core.state import Buffer, Declaration
from memopt_core.state.member import Member, Members, Owner, Part, Role
from memopt_core.transforms import Table

_MATRIX_UP_TO = 128  # the longest side that `auto` transforms by a matrix, on a CPU

TableKey = tuple[Table, int, torch.dtype, torch.device]


@dataclass(frozen=True)
class DCTAdamWOptions(LowRankOptions):
    proj: Literal["dct", "hadamard", "hdm"] = option("dct", "The transform; `hdm` means `hadamard`", fixed=True)
    update_proj_gap: int = option(1, "Steps between choices of the vectors", at_least=1)
    sim_type: Literal["auto", "matmul", "makhoul"] = option("auto", "Transform by a matrix or by an FFT")

    def check_combination(self) -> None:
        super().check_combination()
        if self.sim_type == "makhoul" and self.proj != "dct":
            raise OptionError("sim_type='makhoul' computes a DCT. Use proj='dct' or sim_type='auto'.")

    def basis_is_left(self, rows: int, columns: int) -> bool:
        return rows < columns


def _table_keys(member: Member[DCTAdamWOptions]) -> list[TableKey]:
    options, side, device = member.options, layout.geometry_of(member).basis_side, member.param.device
    is_on_cpu = not torch.cuda.is_available() if device.type == "meta" else device.type == "cpu"  # or headed there
    small = side <= _MATRIX_UP_TO and is_on_cpu and member.group.get("backend") != "triton"
    kinds: list[Table]
    if options.sim_type == "matmul" or (options.sim_type == "auto" and small):
        kinds = ["dct" if options.proj == "dct" else "hadamard"]
    else:
        kinds = ["cosines", "twiddles"] if options.proj == "dct" else []
    return [(kind, side, compute_dtype(member.param.dtype), device) for kind in kinds]


class _Tables(Part):
    """Keeps the transforms' shared tables alive between steps."""

    is_optimizer_state = True

    def __init__(self, owner: Owner) -> None:
        super().__init__(owner)
        self._held: dict[TableKey, Tensor] = {}

    def _keys(self, members: Members) -> set[TableKey]:
        return {key for member in members if member.compressed for key in _table_keys(member)}

    def begin(self, members: Members) -> None:
        self._held |= {key: transforms.table(*key) for key in self._keys(members)}

    def shared_bytes(self, members: Members) -> int:
        return sum(
            transforms.table_entries(kind, size) * dtype.itemsize for kind, size, dtype, _ in self._keys(members)
        )


class _Transform:
    """A batch's fixed transform, which ranks all its vectors and fetches a few."""

    def __init__(self, batch: Batch) -> None:
        tables = {key[0]: transforms.table(*key) for key in _table_keys(batch.members[0])}
        self._batch, self._cosines = batch, tables.get("cosines")
        self._matrix = tables.get("dct", tables.get("hadamard"))

    def _band_norms(self, lines: Tensor) -> Tensor:
        if self._matrix is not None:
            return (lines @ self._matrix).abs_().sum(0)
        if self._cosines is not None:
            return transforms.dct_l1_norms(lines)
        return transforms.hadamard_transform(lines).abs_().sum(0)

    def l1_norms(self, sums: Sequence[MatrixSum]) -> Tensor:
        """Return, for each matrix and vector, the L1 norm of the coefficients of all lines."""
        kernels, geometry, like, every = self._batch.kernels, self._batch.geometry, sums[0].like, slice(None)
        if self._cosines is not None and (norms := kernels.dct_l1_norms(sums, geometry.left)) is not None:
            return norms
        norms = like.new_zeros(len(sums), geometry.basis_side, dtype=self._batch.dtype)
        for matrix, total in zip(sums, norms, strict=True):
            for band in bands(like.shape[geometry.left], geometry.basis_side, like.device):
                values = kernels.read_sum(matrix, *((every, band) if geometry.left else (band, every)))
                total += self._band_norms(values.T if geometry.left else values)
        return norms

    def vectors(self, indices: Tensor) -> Tensor:
        if self._matrix is not None:
            return self._matrix.T[indices]
        if self._cosines is not None:
            return transforms.dct_vectors(self._cosines, indices)
        units = indices[..., None] == torch.arange(self._batch.geometry.basis_side, device=indices.device)
        return transforms.hadamard_transform(units.to(self._batch.dtype))


def _basis(batch: Batch) -> Tensor:
    return _Transform(batch).vectors(batch.load("indices"))


def _update_batch(batch: Batch) -> None:
    options: DCTAdamWOptions = batch.options
    transform = _Transform(batch)
    indices, exp_avg, exp_avg_sq = (batch.load(name) for name in ("indices", "exp_avg", "exp_avg_sq"))
    if batch.step == 1 or batch.step % options.update_proj_gap == 0:
        ranking = batch.summed_over_lines(transform.l1_norms).argsort(descending=True, stable=True)
        previous, indices = indices, ranking[:, : options.rank]
        stays, source = (indices[:, :, None] == previous[:, None, :]).max(-1)
        rows = (source + options.rank * torch.arange(len(source), device=source.device)[:, None]).view(-1)
        moved = (old.flatten(0, 1).index_select(0, rows).view_as(old) for old in (exp_avg, exp_avg_sq))
        exp_avg, exp_avg_sq = (moment.mul_(stays[..., None]) for moment in moved)
        batch.save(indices=indices)
    basis = transform.vectors(indices)
    projected = batch.down_and_measure(basis)
    if options.error_feedback:
        batch.store_errors(-basis, projected)
    batch.add_to_weights(basis, batch.adam(exp_avg, exp_avg_sq, projected, options.lr))


class DCTAdamW(MemoptOptimizer[DCTAdamWOptions]):
    """Low-rank AdamW on vectors of a fixed transform, which stores `rank` indices per matrix in place of a basis.

    Args:
        params: Parameters, `(name, parameter)` pairs or groups.
        lr: The learning rate.
        **options: Any of the method's options, which `memopt list` and its page describe.
    """

    method = "dct_adamw"
    schema = DCTAdamWOptions
    parts = Parts(layout.stores(InErrorStore), (_Tables, partial(LowRankFigures, basis_of=_basis)))
    group_switch = "enable_lowrank"

    def compresses(self, param: Tensor, name: str, role: Role, options: DCTAdamWOptions) -> bool:
        return layout.compresses(param, role, options)

    def check(self, member: Member[DCTAdamWOptions]) -> None:
        layout.check_rank(member)
        if member.options.error_feedback and (gap := member.options.update_proj_gap) > 1:
            self.warn(
                f"With update_proj_gap={gap} and error feedback, each newly chosen vector receives many steps' error "
                "at once and follows it until the next choice, which trains worse. Use update_proj_gap=1, or "
                "error_feedback=false."
            )

    def declare(self, member: Member[DCTAdamWOptions]) -> Declaration:
        geometry = layout.geometry_of(member)

        def in_range() -> bool:
            return bool(((member.state["indices"] >= 0) & (member.state["indices"] < geometry.basis_side)).all())

        indices = Buffer((geometry.matrices, member.options.rank), torch.int32, in_range)
        return layout.declare(member, geometry, indices=indices)

    def update(self, bucket: Sequence[Member[DCTAdamWOptions]]) -> None:
        for batch in batches(bucket):
            _update_batch(batch)
