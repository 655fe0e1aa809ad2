"""The one line that adapters log about a new optimizer."""

from typing import Any

from memopt_core._logs import announce
from memopt_core.distributed.shards import local
from memopt_core.engine.optimizer import MemoptOptimizer
from memopt_core.engine.roles import is_large_head
from memopt_core.registry import REGISTRY
from memopt_core.stats.devices import format_bytes


def adamw_state_bytes(optimizer: MemoptOptimizer[Any]) -> int:
    """What `torch.optim.AdamW` would hold: two moments in each trainable parameter's dtype."""
    params = (member.param for member in optimizer.members())
    return sum(2 * local(param).nbytes for param in params if param.requires_grad)


def _hint(optimizer: MemoptOptimizer[Any]) -> str:
    dense = (member for member in optimizer.members() if member.param.requires_grad and not member.compressed)
    largest = max(dense, key=lambda member: member.param.numel())
    role = largest.group["roles"][largest.group["names"].index(largest.name)]
    hint = f" Dense layers hold most of it, above all {largest.label}"
    compressible = role == "embedding" or is_large_head(role, largest.param)
    if compressible and largest.param.dim() > 1 and not largest.group.get("compress_heads", True):
        return f"{hint}: compress_heads=true would shrink that."
    return f"{hint}."


def summarize(optimizer: MemoptOptimizer[Any]) -> str:
    weights = {True: 0, False: 0}
    for member in optimizer.members():
        weights[member.compressed] += member.param.numel() * member.param.requires_grad
    sizes = optimizer.declared_state_bytes()
    word = REGISTRY[optimizer.method].compressed_word if optimizer.method in REGISTRY else "compressed"
    line = (
        f"{optimizer.method}: {weights[True]:,} {word} and "
        f"{weights[False]:,} dense weights; state {format_bytes(sum(sizes.values()))} "
        f"(AdamW: {format_bytes(adamw_state_bytes(optimizer))})."
    )
    return line + _hint(optimizer) if sizes[False] > sizes[True] else line


def announce_summary(optimizer: MemoptOptimizer[Any]) -> None:
    announce(summarize(optimizer))
