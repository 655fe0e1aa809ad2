"""Norms, taken in small pieces and over all shards."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from memopt_core.distributed.shards import Shard, norm_over_shards
from memopt_core.kernels.interface import compute_dtype
from memopt_core.kernels.reference.chunks import CHUNK_ENTRIES
from memopt_core.state.member import Member


def total_norm(tensors: Iterable[Tensor], norm_type: float = 2.0, device: torch.device | None = None) -> Tensor:
    """`device` is where the zero goes if there are no entries."""
    norms = [
        torch.linalg.vector_norm(tensor, norm_type, dtype=compute_dtype(tensor.dtype))
        for tensor in tensors
        if tensor.numel()
    ]
    if not norms:
        return torch.zeros((), device=device)
    total: Tensor = torch.linalg.vector_norm(torch.stack([norm.to(norms[0].device) for norm in norms]), norm_type)
    return total


def joint_norm(parts: Iterable[tuple[Member[Any], Iterable[Tensor]]], norm_type: float = 2.0) -> Tensor:
    """The norm of the tensors of all these members, on all ranks. Every rank must list the same members."""
    by_shard: dict[Shard | None, list[Tensor]] = {}
    for member, tensors in parts:
        by_shard.setdefault(member.shard, []).append(total_norm(tensors, norm_type, member.param.device))
    norms = {shard: total_norm(own, norm_type) for shard, own in by_shard.items()}
    return total_norm(
        (norm if shard is None else norm_over_shards(norm, shard, norm_type) for shard, norm in norms.items()),
        norm_type,
    )


def pieces(tensor: Tensor) -> Iterator[Tensor]:
    """For arithmetic whose temporaries must stay small."""
    dtype = compute_dtype(tensor.dtype)
    return (piece.to(dtype) for piece in tensor.view(-1).split(CHUNK_ENTRIES))


def corrected_moments(member: Member[Any], ages: Iterable[Tensor] | None = None) -> Iterator[tuple[Tensor, Tensor]]:
    """Pieces of Adam's bias-corrected first moment, and of the rate that the latest step multiplied it by."""
    options, first, second = member.options, member.state["exp_avg"], member.state["exp_avg_sq"]
    lr, (beta1, beta2), eps = (options.lr, options.betas, options.eps) if member.compressed else options.dense_adam
    steps = iter(() if ages is None else ages)
    for exp_avg, exp_avg_sq in zip(pieces(first), pieces(second), strict=True):
        age = next(steps, member.steps_taken)
        yield exp_avg / (1 - beta1**age), lr / (torch.sqrt(exp_avg_sq / (1 - beta2**age)) + eps)
