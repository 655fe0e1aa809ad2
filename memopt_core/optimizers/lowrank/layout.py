"""What the low-rank methods compress, the state that they share, and their batches."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from memopt_core.engine.adam import MOMENTS
from memopt_core.gradients import store_for
from memopt_core.gradients.columns import EveryColumn
from memopt_core.gradients.store import GradientStore
from memopt_core.kernels import is_reference
from memopt_core.kernels.interface import compute_dtype
from memopt_core.kernels.matrices import runs_in
from memopt_core.optimizers.lowrank.batch import Batch, codes_of
from memopt_core.optimizers.lowrank.fused_batch import FusedBatch
from memopt_core.optimizers.lowrank.geometry import Geometry, as_matrices
from memopt_core.optimizers.lowrank.options import SubspaceOptions
from memopt_core.optimizers.lowrank.sharded_batch import ShardedBatch
from memopt_core.options import OptionError
from memopt_core.state import Buffer, Declaration
from memopt_core.state.member import Member, Members, Owner, Role

_CPU_BATCH_ENTRIES = 1 << 20  # in one stacked thin tensor
_GPU_BATCH_ENTRIES = 1 << 24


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

    Ranks share out stacked experts' matrices, and otherwise each thin tensor's last side.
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


def batches(bucket: Members) -> Iterator[Batch]:
    alike = defaultdict(list)
    for member in bucket:
        if (geometry := geometry_of(member)).matrices:
            form = codes_of(member, geometry) is None, member.grad is member.state.get("error"), member.grad.dtype
            alike[geometry, form].append(member)
    for (geometry, _), similar in alike.items():
        first = similar[0]
        kind = ShardedBatch if geometry.split else Batch if is_reference(first.kernels) else FusedBatch
        entries = geometry.matrices * first.options.rank * max(geometry.rows, geometry.columns)
        size = math.ceil((_CPU_BATCH_ENTRIES if first.param.is_cpu else _GPU_BATCH_ENTRIES) / entries)
        for start in range(0, len(similar), size):
            yield kind(similar[start : start + size], geometry, first.kernels)
