"""State of sharded parameters, in the form that `torch.distributed.checkpoint` needs.

Each tensor becomes one row per rank, padded to a width that never changes during a run, because the
checkpointer loads into a fresh optimizer's tensors. A key names the number of ranks, so that it refuses another.
"""

import math
from collections.abc import Callable
from typing import Any

import torch

from memopt_core.checkpoint import CheckpointError
from memopt_core.distributed.shards import as_row_of_ranks, from_row_of_ranks, local
from memopt_core.member import Member
from memopt_core.state import Declaration, State

Declare = Callable[[Member[Any]], Declaration]

_MARK = "saved_on_{}_ranks"


def for_checkpoint(member: Member[Any], declare: Declare) -> State:
    assert member.shard is not None
    rows_of_ranks = {
        name: as_row_of_ranks(member.state[name], math.prod(buffer.shape), member.param)
        for name, buffer in declare(member.on_first_rank(member.shard)).items()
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
    for name, buffer in declaration.items():
        if name in member.state:
            member.state[name] = from_row_of_ranks(member.state[name], buffer.shape).clone()
