"""State of sharded parameters, in the form that `torch.distributed.checkpoint` needs.

A buffer with a shard axis is saved in the shape that one process gives it, so the checkpointer can cut it anew.

If any buffer has none, the parameter's state belongs to its shards, as all state did in format 1. Each tensor is then
one row per rank, padded to a width that never changes during a run, and a key names the number of ranks. int16 goes
as int32, since neither NCCL nor gloo can gather it.
"""

import math
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from memopt_core.distributed.shards import as_piece, as_row_of_ranks, from_row_of_ranks, is_sharded, local, shard_count
from memopt_core.state.buffers import Buffer, Declaration, State, buffers_in
from memopt_core.state.checkpoint import CheckpointError, damaged
from memopt_core.state.member import Member

Declare = Callable[[Member[Any]], Declaration]

_MARK = "saved_on_{}_ranks"


def _marks(keys: Iterable[str]) -> list[str]:
    return [key for key in keys if isinstance(key, str) and key.startswith("saved_on_")]


def marked_ranks(keys: Iterable[str]) -> int | None:
    """Return the number of ranks that a state with these keys was saved for, or None if it fits any."""
    return int(marks[0].split("_")[2]) if (marks := _marks(keys)) else None


def _buffers(member: Member[Any], declare: Declare) -> dict[str, Buffer]:
    """Return the declared buffers that the state holds. The checks of a step or a load report any other fault."""
    try:
        declared = buffers_in(declare(member))
    except (KeyError, TypeError, ValueError):  # it reads its sizes from the state's numbers
        return {}
    return {name: buffer for name, buffer in declared.items() if isinstance(member.state.get(name), Tensor)}


def _cannot_reshard(buffers: dict[str, Buffer]) -> bool:
    return any(buffer.shard_axis is None for buffer in buffers.values())


# Saving


def _gatherable(tensor: Tensor) -> Tensor:
    return tensor.int() if tensor.dtype == torch.int16 else tensor


def _as_part_of_whole(member: Member[Any], held: Tensor, own: Buffer, whole: Buffer) -> Tensor:
    assert member.shard is not None
    if isinstance(own.shard_axis, int):
        return as_piece(_gatherable(held).view(own.saved_shape), own.shard_axis, whole.saved_shape, member.param)
    if own.shard_axis is None or own.shard_axis.in_use is None:
        return held
    return member.shard.summed(held.where(own.shard_axis.in_use(), 0))


def for_checkpoint(member: Member[Any], declare: Declare) -> State:
    """Return a member's state in the form that is saved. Every rank must call it."""
    state, buffers = member.state, _buffers(member, declare)
    if member.shard is None:
        views = {
            name: state[name].view(buffer.saved_shape)
            for name, buffer in buffers.items()
            if state[name].shape == buffer.shape != buffer.saved_shape
        }
        return state | views if views else state
    if _cannot_reshard(buffers):
        rows_of_ranks = {
            name: as_row_of_ranks(_gatherable(state[name]), math.prod(buffer.shape), member.param)
            for name, buffer in buffers_in(declare(member.on_first_rank(member.shard))).items()
        }
        return {_MARK.format(member.shard.ranks): True} | state | rows_of_ranks
    wholes = _buffers(member.unsharded(), declare)
    return state | {name: _as_part_of_whole(member, state[name], own, wholes[name]) for name, own in buffers.items()}


# Loading


def _check_shard_count(member: Member[Any], then: int, reason: str, remedy: str = "") -> None:
    if then != (now := member.shard.ranks if member.shard else 1):
        raise CheckpointError(
            f"The state of {member.label} was saved in {then} shard{'s' * (then > 1)}, and now has {now}. {reason}. "
            f"Resume on as many ranks as before{remedy}, or load only the model's weights."
        )


def _local_row(member: Member[Any], rows: Tensor, buffer: Buffer) -> Tensor:
    is_whole = member.shard is not None and not is_sharded(rows) and rows.shape[:1] == (member.shard.ranks,)
    row = rows[member.shard.rank] if member.shard is not None and is_whole else local(rows)
    return from_row_of_ranks(row, buffer.shape).clone()  # or it would keep its padding alive


def _local_shard(member: Member[Any], name: str, own: Buffer, whole: Buffer) -> Tensor:
    saved: Tensor = member.state[name]
    if is_sharded(saved):
        reason = "Only torch.distributed.checkpoint or a full state dict can move it between ranks"
        _check_shard_count(member, shard_count(saved), reason)
        saved = local(saved)
    elif member.shard is not None and isinstance(own.shard_axis, int):
        if saved.shape not in (whole.shape, whole.saved_shape):
            raise damaged(f"for {member.label}, {name} is {tuple(saved.shape)}, but should be {whole.saved_shape}")
        saved = member.shard.cut(saved.reshape(whole.saved_shape), own.shard_axis).clone()
    return saved.reshape(own.shape) if saved.shape == own.saved_shape != own.shape else saved


def check_ranks(member: Member[Any], marked: int | None, declare: Declare) -> None:
    """Raise if a state that was saved for `marked` ranks cannot be loaded on the present number."""
    if _cannot_reshard(buffers_in(declare(member.before_first_step()))):
        reason = f"{member.group['method']} lays it out within each shard, so it cannot be cut anew"
        _check_shard_count(member, marked or 1, reason)
    elif marked is not None:
        _check_shard_count(member, marked, "Format 1 cannot be cut anew", " and save again")


def keep_own_parts(member: Member[Any], declare: Declare) -> None:
    """Turn a saved `member.state`, whole or sharded, into this rank's."""
    state, ranks = member.state, marked_ranks(member.state)
    for mark in _marks(state):
        del state[mark]
    check_ranks(member, ranks, declare)
    buffers = _buffers(member, declare)
    wholes = buffers if member.shard is None else _buffers(member.unsharded(), declare)
    for name, own in buffers.items():
        part = _local_row(member, state[name], own) if ranks else _local_shard(member, name, own, wholes[name])
        was_widened = member.shard is not None or ranks
        state[name] = part.short() if was_widened and (part.dtype, own.dtype) == (torch.int32, torch.int16) else part
