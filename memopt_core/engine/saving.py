"""Exact save and load. torch gets only the groups, since it would cast the state to the parameters' dtype."""

from typing import Any

import torch
from torch import Tensor

from memopt_core.engine.checks import StateChecks
from memopt_core.engine.method import Method
from memopt_core.state import State, checkpoint, sharded, templates
from memopt_core.state.member import Member


def state_dict(optimizer: Method[Any]) -> dict[str, Any]:
    def shard(_: torch.optim.Optimizer, saved: dict[str, Any]) -> None:
        for member in optimizer.members():
            if member.state:
                saved["state"][member.index] = sharded.for_checkpoint(member, optimizer._declare)
        saved["param_groups"] = list(map(optimizer.schema.resolved, saved["param_groups"]))
        templates.fit_for_checkpointer(saved, optimizer.members(), optimizer._declare)

    with optimizer.register_state_dict_post_hook(shard, prepend=True):
        return torch.optim.Optimizer.state_dict(optimizer)


def _take(optimizer: Method[Any], member: Member[Any], saved: State) -> None:
    checkpoint.check_shape(member.label, saved, member.param)
    # Accelerate's `prepare()` loads an optimizer's own state into it.
    share = optimizer.takes_loaded_tensors or saved is optimizer.state.get(member.param)
    member.state = dict(saved)
    sharded.keep_own_parts(member, optimizer._declare)
    member.state = checkpoint.copied_to(member.state, member.param.device, share)
    if problem := StateChecks().problem(member, optimizer._declare):
        raise checkpoint.damaged(f"for {member.label}, {problem}")


def _checked_states(optimizer: Method[Any], loading: dict[str, Any]) -> dict[Tensor, State]:
    saved, current = loading["param_groups"], optimizer.param_groups
    checkpoint.check_groups(saved, current, optimizer.method, optimizer.schema)
    members = list(
        optimizer.members([old | {"params": new["params"]} for old, new in zip(saved, current, strict=True)])
    )
    for key, member in zip((key for group in saved for key in group["params"]), members, strict=True):
        member.state = {}
        if loading["state"].get(key, {}) != {}:
            _take(optimizer, member, loading["state"][key])
    for part in optimizer._parts if members else ():
        if problem := part.check_loaded(members):
            raise checkpoint.damaged(problem)
    return {member.param: member.state for member in members if member.state}


def load_state_dict(optimizer: Method[Any], state_dict: dict[str, Any]) -> None:
    """Check a checkpoint and load it. Working from hooks keeps the user's own hooks around the whole load."""
    states: dict[Tensor, State] = {}

    def take_states(_: torch.optim.Optimizer, loading: dict[str, Any]) -> dict[str, Any]:
        checkpoint.check_outline(loading)
        loading = checkpoint.upgraded(loading, optimizer.schema)
        states.update(_checked_states(optimizer, loading))
        groups = checkpoint.resumed_groups(loading["param_groups"], optimizer.param_groups, optimizer.schema)
        return {"state": {}, "param_groups": groups}

    def restore(_: torch.optim.Optimizer) -> None:
        optimizer.state.update(states)
        for member in optimizer.members():
            if member.state:
                optimizer._checks.trust(member, optimizer._declare)

    with (
        optimizer.register_load_state_dict_pre_hook(take_states),
        optimizer.register_load_state_dict_post_hook(restore, prepend=True),
    ):
        torch.optim.Optimizer.load_state_dict(optimizer, state_dict)
