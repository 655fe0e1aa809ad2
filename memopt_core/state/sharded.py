"""State of sharded parameters, in the form that `torch.distributed.checkpoint` needs.

Each tensor becomes one row per rank, padded to a width that never changes during a run, because the
checkpointer loads into a fresh optimizer's tensors. A key names the number of ranks, so that it refuses another.
int16 goes as int32, since neither NCCL nor gloo can gather it. The shapes stay, so either loads into the other.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from memopt_core.distributed.shards import as_row_of_ranks, from_row_of_ranks, local
from memopt_core.state.buffers import Declaration, State, buffers_in
from memopt_core.state.checkpoint import CheckpointError
from memopt_core.state.member import Member

Declare = Callable[[Member[Any]], Declaration]

_MARK = "saved_on_{}_ranks"


def _gatherable(tensor: Tensor) -> Tensor:
    return tensor.int() if tensor.dtype == torch.int16 else tensor


def for_checkpoint(member: Member[Any], declare: Declare) -> State:
    assert member.shard is not None
    rows_of_ranks = {
        name: as_row_of_ranks(_gatherable(member.state[name]), math.prod(buffer.shape), member.param)
        for name, buffer in buffers_in(declare(member.on_first_rank(member.shard))).items()
    }
    return {_MARK.format(member.shard.ranks): True} | member.state | rows_of_ranks


def local_parts(member: Member[Any], saved: State) -> State:
    marks = [key for key in saved if key.startswith("saved_on_")]
    expected = [] if member.shard is None else [_MARK.format(member.shard.ranks)]
    if marks != expected:
        saved_on, now = marks[0].split("_")[2] if marks else "no", member.shard.ranks if member.shard else "no"
        raise CheckpointError(
            f"The state of {member.label} was saved in {saved_on} shards, and now has {now}. Resume on as many "
            "ranks as before, or load only the model's weights."
        )
    return {key: local(value) if torch.is_tensor(value) else value for key, value in saved.items() if key not in marks}


def trim(member: Member[Any], declaration: Declaration) -> None:
    for name, buffer in buffers_in(declaration).items():
        if isinstance(row := member.state.get(name), Tensor):
            widened = (row.dtype, buffer.dtype) == (torch.int32, torch.int16)
            member.state[name] = from_row_of_ranks(row, buffer.shape).to(
                buffer.dtype if widened else row.dtype, copy=True
            )
