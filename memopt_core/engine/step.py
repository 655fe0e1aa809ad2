"""A step: all that can be refused, then a beginning, an update for each bucket, and an end."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any

import torch

from memopt_core._compat import is_called_by_checkpointer
from memopt_core.state.member import Member
from memopt_core.state.part import Members
from memopt_core.stats.recording import Observer, Record

if TYPE_CHECKING:
    from memopt_core.engine.optimizer import MemoptOptimizer


def _with_gradients(optimizer: "MemoptOptimizer[Any]") -> Members:
    return [member for member in optimizer.members() if member.param.grad is not None]


def _is_checkpointers_dummy(optimizer: "MemoptOptimizer[Any]") -> bool:
    """`torch.distributed.checkpoint` steps a new optimizer on zeros at `lr=0` to make it allocate."""
    if optimizer.state or any(group["lr"] for group in optimizer.param_groups):
        return False
    grads = optimizer.store.gradients()
    return all(not grad.is_sparse and not grad.any() for grad in grads) and is_called_by_checkpointer()


def _prepared(optimizer: "MemoptOptimizer[Any]") -> Members:
    members = _with_gradients(optimizer)
    for member in members:
        optimizer._check_member_now(member)
    for part in optimizer._parts:
        part.prepare(members)
    for member in members:
        if not member.state:
            member.state = optimizer.state[member.param] = optimizer._new_state(member)
    return members


@contextmanager
def _plain_arithmetic() -> Iterator[None]:
    with torch.no_grad(), ExitStack() as stack:
        for device in filter(torch.is_autocast_enabled, ("cpu", "cuda", "xpu", "mps")):
            stack.enter_context(torch.autocast(device, enabled=False))
        yield


@_plain_arithmetic()
def step_alone(optimizer: "MemoptOptimizer[Any]", member: Member[Any]) -> None:
    """The parts hear of it when the step is completed."""
    optimizer._interruptions.refuse_if_broken()
    if not member.state:
        member.state = optimizer.state[member.param] = optimizer._new_state(member)
    with optimizer._interruptions.whole_step():
        member.state["step"] += 1
        optimizer._update([member] if member.param.numel() else [])
        optimizer._checks.trust(member, optimizer._declare)


@_plain_arithmetic()
def take_step(optimizer: "MemoptOptimizer[Any]") -> None:
    optimizer._interruptions.refuse_if_broken()
    if _is_checkpointers_dummy(optimizer):
        _prepared(optimizer)
        return
    optimizer.store.collect()
    if not (members := _prepared(optimizer)):
        return
    with optimizer._interruptions.whole_step():
        waiting = [member for member in members if not optimizer.store.has_stepped(member.param)]
        for member in waiting:
            member.state["step"] += 1
        for part in optimizer._parts:
            part.begin(members)
        step, log_every = optimizer.steps_taken, optimizer.defaults["log_every"]
        record = Record(member.param.device for member in members) if log_every and step % log_every == 0 else None
        optimizer._update([member for member in waiting if member.param.numel()])
        for part in optimizer._parts:
            part.end(members)
        for member in members:
            optimizer._checks.trust(member, optimizer._declare)
    if record is not None:
        record.finish(step)
        optimizer._measure([member for member in members if member.param.numel()], record)
        optimizer.latest_record = record


def measure(optimizer: "MemoptOptimizer[Any]", members: Members, record: Record) -> None:
    for part in optimizer._parts:
        if isinstance(part, Observer):
            part.measure(members, record)
