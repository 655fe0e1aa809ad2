"""What the low-rank methods share at set-up: their options, how they see a parameter as matrices, and their state."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from memopt_core.engine.adam import MOMENTS
from memopt_core.gradients import store_for
from memopt_core.gradients.columns import EveryColumn
from memopt_core.gradients.store import GradientStore
from memopt_core.kernels.interface import compute_dtype
from memopt_core.kernels.matrices import runs_in
from memopt_core.options import AdamOptions, OptionError, option
from memopt_core.state import Buffer, Declaration
from memopt_core.state.member import Member, Owner, Role


@dataclass(frozen=True)
class SubspaceOptions(AdamOptions):
    rank: int = option(16, "Size of each matrix's subspace", at_least=1, fixed=True)
    compress_heads: bool = option(False, "Compress embeddings and heads too")
    grad_storage: Literal["dense", "int8", "release"] = option(
        "dense", "How gradients wait for the step", per_group=False, saved=False
    )

    def basis_is_left(self, rows: int, columns: int) -> bool:
        raise NotImplementedError


@dataclass(frozen=True)
class LowRankOptions(SubspaceOptions):
    error_feedback: bool = option(True, "Carry what the projection drops into the next step")
    error_storage: Literal["int8", "full", "grad"] = option("int8", "How the error is held", fixed=True)

    @property
    def error_in_grad(self) -> bool:
        return self.error_feedback and self.error_storage == "grad"

    def sharding_obstacle(self) -> str | None:
        return "FSDP2 owns the gradient's memory; use error_storage='int8'" if self.error_in_grad else None

    def check_combination(self) -> None:
        if self.error_in_grad and self.grad_storage != "dense":
            raise OptionError(
                f"grad_storage={self.grad_storage!r} frees the memory that error_storage='grad' lives in. "
                "Use error_storage='int8'."
            )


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


def geometry_of(member: Member[Any]) -> Geometry:
    count, rows, columns = as_matrices(member.param.shape, member.options.rank)
    stacked = (count, rows, columns) == member.param.shape  # then a shard holds whole matrices
    left, split = member.options.basis_is_left(rows, columns), member.shard is not None and not stacked
    return Geometry(len(member.weights) if stacked else count, rows, columns, left, split)


def stores(dense: type[GradientStore]) -> Callable[[Owner], GradientStore]:
    """Return what makes a method's gradient store, given its store for dense gradients."""
    return partial(store_for, selector=EveryColumn(lambda member: geometry_of(member).columns), dense=dense)


def compresses(param: Tensor, role: Role, options: SubspaceOptions) -> bool:
    wanted = role == "other" or (options.compress_heads and role not in ("norm", "adapter"))
    return wanted and min(as_matrices(param.shape, options.rank)[1:]) > options.rank


def check_rank(member: Member[Any]) -> None:
    shape, rank = tuple(member.param.shape), member.options.rank
    if len(shape) < 2 or min(as_matrices(shape, rank)[1:]) < rank:
        raise OptionError(
            f"{member.label} has shape {shape}, so it cannot have rank {rank}. "
            "Lower rank, or take it out of the enable_lowrank group."
        )


def declare(member: Member[Any], geometry: Geometry, **basis: Buffer) -> Declaration:
    """Declare the moments and the error, beside the method's own `basis`.

    Under FSDP2, stacked experts are divided among the ranks. Any other thin tensor is cut along its last side.
    """
    options, weights = member.options, member.weights
    moment = Buffer((geometry.matrices, options.rank, geometry.other_side), compute_dtype(weights.dtype))
    declaration: Declaration = {}
    for name, thin in (dict.fromkeys(MOMENTS, moment) | basis).items():
        if member.shard is not None and geometry.split:
            thin = thin._replace(shape=(*thin.shape[:-1], len(member.shard.span(thin.shape[-1]))))
        declaration[name] = thin._replace(shard_axis=len(thin.shape) - 1 if geometry.split else 0)
    if not getattr(options, "error_feedback", False):
        return declaration
    if options.error_storage == "int8":
        declaration["error"] = Buffer(tuple(weights.shape), torch.int8, shard_axis=0)
        runs = (weights.numel() // geometry.columns, runs_in(geometry.columns))
        rows_per_entry = math.prod(weights.shape[1:]) // geometry.columns
        declaration["error_scales"] = Buffer(runs, torch.float32, shard_axis=0, run=rows_per_entry)
    else:
        declaration["error"] = Buffer(tuple(weights.shape), weights.dtype, shard_axis=0)
    return declaration
