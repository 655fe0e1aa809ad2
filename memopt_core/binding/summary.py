"""The one line that integrations log about a new optimizer."""

import re
from dataclasses import replace
from typing import Any

from memopt_core._logs import announce
from memopt_core.distributed.shards import local
from memopt_core.engine.optimizer import MemoptOptimizer
from memopt_core.gradients.selected import SelectedStore
from memopt_core.registry import REGISTRY
from memopt_core.state.member import Member
from memopt_core.stats.recording import format_bytes

_MOST_NAMES = 8
_LARGE_SHARE = 0.01  # of AdamW's state


def adamw_state_bytes(optimizer: MemoptOptimizer[Any]) -> int:
    """Return what `torch.optim.AdamW` would hold: two moments in each trainable parameter's dtype."""
    params = (member.param for member in optimizer.members())
    return sum(2 * local(param).nbytes for param in params if param.requires_grad)


def _dense(optimizer: MemoptOptimizer[Any]) -> list[Member[Any]]:
    """Return the trainable members that get AdamW, largest first."""
    dense = (member for member in optimizer.members() if member.param.requires_grad and not member.compressed)
    return sorted(dense, key=lambda member: -member.param.numel())


def _named(dense: list[Member[Any]]) -> str:
    patterns = list(dict.fromkeys(re.sub(r"\.\d+\.", ".*.", each.label) for each in dense if each.param.dim() > 1))
    more = [f"{len(patterns) - _MOST_NAMES} more"] if len(patterns) > _MOST_NAMES else []
    vectors = ["vectors"] if any(member.param.dim() < 2 for member in dense) else []
    return f" Kept dense: {', '.join([*patterns[:_MOST_NAMES], *more, *vectors])}." if dense else ""


def _hint(optimizer: MemoptOptimizer[Any], largest: Member[Any]) -> str:
    hint = f" Dense layers hold most of the state, above all {largest.label}"
    if largest.group.get("compress_heads") is False and largest.group.get(optimizer.group_switch or "") is None:
        options = replace(largest.options, compress_heads=True)
        if optimizer.compresses(largest.param, largest.name, largest.role, options):
            return f"{hint}: compress_heads=true would shrink that."
    return f"{hint}."


def _trained(optimizer: MemoptOptimizer[Any], member: Member[Any]) -> int:
    """Return how many of a tensor's weights a step changes, judging by this rank's."""
    if not (isinstance(store := optimizer.store, SelectedStore) and member.compressed and member.weights.numel()):
        return member.param.numel()
    return min(member.param.numel(), store.selector.count(member) * member.param.numel() // member.weights.numel())


def summarize(optimizer: MemoptOptimizer[Any]) -> str:
    weights, trained = {True: 0, False: 0}, 0
    for member in (each for each in optimizer.members() if each.param.requires_grad):
        weights[member.compressed] += member.param.numel()
        trained += _trained(optimizer, member) * member.compressed
    among = f", of {weights[True]:,}," * (trained < weights[True])
    sizes = optimizer.declared_state_bytes()
    word = REGISTRY[optimizer.method].compressed_word if optimizer.method in REGISTRY else "compressed"
    line = (
        f"{optimizer.method}: {trained:,} {word}{among} and "
        f"{weights[False]:,} dense weights; state {format_bytes(sum(sizes.values()))} "
        f"(AdamW: {format_bytes(adamw_state_bytes(optimizer))})."
    )
    dense = _dense(optimizer)
    is_worth_saying = sizes[False] > max(sizes[True], _LARGE_SHARE * adamw_state_bytes(optimizer))
    line += _named(dense) + (_hint(optimizer, dense[0]) if is_worth_saying else "")
    return " ".join(filter(None, [line, *(part.summary() for part in optimizer._parts)]))


def announce_summary(optimizer: MemoptOptimizer[Any]) -> None:
    announce(summarize(optimizer))
