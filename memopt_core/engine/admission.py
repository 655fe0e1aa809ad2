"""Taking in groups: what is compressed, and what is refused or warned of at set-up."""

import inspect
from typing import TYPE_CHECKING, Any

import torch

from memopt_core._logs import logger
from memopt_core.distributed.averaging import rank
from memopt_core.engine.checks import check_trainable
from memopt_core.engine.groups import normalised_group
from memopt_core.gradients.freed.hooked import take_over
from memopt_core.kernels import require_backend
from memopt_core.options import Group, OptionError, Options
from memopt_core.state import checkpoint
from memopt_core.state.member import Member

if TYPE_CHECKING:
    from memopt_core.engine.optimizer import MemoptOptimizer


def signature(schema: type[Options]) -> inspect.Signature:
    positional, keyword = inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY
    options = [
        inspect.Parameter(name, positional if name == "lr" else keyword, default=spec.default)
        for name, spec in schema.specs().items()
    ]
    return inspect.Signature([inspect.Parameter("params", positional), *options])


def _weights_in(groups: list[Group]) -> int:
    return sum(param.numel() for group in groups for param in group["params"])


def append_group(optimizer: "MemoptOptimizer[Any]", given: Group) -> None:
    schema, switch, groups = optimizer.schema, optimizer.group_switch, optimizer.param_groups
    group = normalised_group(given, schema, optimizer.defaults, switch) | checkpoint.stamp(optimizer.method)
    optimizer.param_groups = []  # torch would compare each new group with all earlier ones; `admit` does so once
    try:
        torch.optim.Optimizer.add_param_group(optimizer, group)
    finally:
        optimizer.param_groups = groups
    if optimizer._knows_model and _weights_in([group]) < _weights_in(groups):  # a new head, or the like
        group["roles"] = ["task_head" if role == "other" else role for role in group["roles"]]
    options, forced = schema.of_group(group), group.get(switch or "")
    group["compressed"] = [
        optimizer._compresses(param, name, role, options) if forced is None else forced
        for param, name, role in zip(group["params"], group["names"], group["roles"], strict=True)
    ]
    schema.drop_unused(group)
    groups.append(group)


def check_new(optimizer: "MemoptOptimizer[Any]", member: Member[Any]) -> None:
    check_trainable(member)
    optimizer._places.check_not_flattened(member)
    if member.shard is not None and (obstacle := optimizer.sharding_obstacle(member)):
        raise OptionError(f"{optimizer.method} cannot train the sharded {member.label}: {obstacle}.")
    if member.compressed:
        optimizer.check(member)


def admit(optimizer: "MemoptOptimizer[Any]", first_group: int) -> None:
    """Check the groups from this one on, and tell the parts. If any is refused, none of them stays."""
    groups = optimizer.param_groups
    earlier = sum(len(group["params"]) for group in groups[:first_group])
    try:
        optimizer._places.note(groups)
        members = list(optimizer.members())[earlier:]
        optimizer._places.note_dimensions(members)
        for member in members:
            if member.param.requires_grad:
                check_new(optimizer, member)
                if not torch.cuda.is_available():  # otherwise the model may yet be moved
                    require_backend(member.group.get("backend", "auto"), "cpu")
        take_over(members, optimizer.store)
        for part in reversed(optimizer._parts):  # the store comes last, since it puts hooks on the model
            part.admit(members)
    except Exception:
        del groups[first_group:]
        raise


def warn_once(warned: set[str], message: str, process_group: Any) -> None:
    if message not in warned and rank(process_group) == 0:
        logger.warning(message)
    warned.add(message)
