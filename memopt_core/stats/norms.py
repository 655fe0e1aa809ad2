"""Norms, taken in small pieces and over all shards."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from memopt_core._compat import foreach_norm
from memopt_core.distributed.shards import Shard, norm_over_shards
from memopt_core.kernels.interface import compute_dtype
from memopt_core.kernels.layout import CHUNK_ENTRIES
from memopt_core.state.member import Member


def total_norm(tensors: Iterable[Tensor], norm_type: float = 2.0, device: torch.device | None = None) -> Tensor:
    """Return the norm of the tensors taken as one vector, or a zero on `device` if they have no entries."""
    alike = defaultdict(list)
    for tensor in tensors:
        if tensor.numel():
            alike[tensor.device, tensor.dtype].append(tensor)
    if not alike:
        return torch.zeros((), device=device)
    first, _ = next(iter(alike))
    norms = [
        torch.stack(foreach_norm(some, norm_type, dtype=compute_dtype(dtype))).to(first)
        for (_, dtype), some in alike.items()
    ]
    total: Tensor = torch.linalg.vector_norm(norms[0] if len(norms) == 1 else torch.cat(norms), norm_type)
    return total


def norms_of(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Return each tensor's L2 norm, in fp32 or better."""
    alike = defaultdict(list)
    norms: dict[Tensor, Tensor] = {}
    for tensor in tensors:
        alike[tensor.device, tensor.dtype].append(tensor)
    for (_, dtype), some in alike.items():
        norms |= dict(zip(some, foreach_norm(some, 2, dtype=compute_dtype(dtype)), strict=True))
    return [norms[tensor] for tensor in tensors]


def joint_norm(parts: Iterable[tuple[Member[Any], Iterable[Tensor]]], norm_type: float = 2.0) -> Tensor:
    """Return the norm of all these members' tensors, over all ranks. Every rank must list the same members."""
    by_shard: dict[Shard | None, list[Tensor]] = {}
    devices = {}
    for member, tensors in parts:
        devices[member.shard] = device = member.param.device
        own = by_shard.setdefault(member.shard, [])
        # What is made on the fly must not all be alive at once.
        own += tensors if isinstance(tensors, list) else [total_norm_in_turn(tensors, norm_type, device)]
    norms = [(shard, total_norm(own, norm_type, devices[shard])) for shard, own in by_shard.items()]
    wholes = [norm if shard is None else norm_over_shards(norm, shard, norm_type) for shard, norm in norms]
    return wholes[0] if len(wholes) == 1 else total_norm(wholes, norm_type)


def total_norm_in_turn(tensors: Iterable[Tensor], norm_type: float = 2.0, device: torch.device | None = None) -> Tensor:
    return total_norm([total_norm([tensor], norm_type) for tensor in tensors], norm_type, device)


def pieces(tensor: Tensor) -> Iterator[Tensor]:
    """Yield flat chunks in fp32 or better, for arithmetic whose temporaries must stay small."""
    dtype = compute_dtype(tensor.dtype)
    return (piece.to(dtype) for piece in tensor.view(-1).split(CHUNK_ENTRIES))


def corrected_moments(member: Member[Any], ages: Iterable[Tensor] | None = None) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield chunks of Adam's bias-corrected first moment, and of the rate that the latest step multiplied it by."""
    options, first, second = member.options, member.state["exp_avg"], member.state["exp_avg_sq"]
    lr, (beta1, beta2), eps = (options.lr, options.betas, options.eps) if member.compressed else options.dense_adam
    steps = iter(() if ages is None else ages)
    for exp_avg, exp_avg_sq in zip(pieces(first), pieces(second), strict=True):
        age = next(steps, member.steps_taken)
        yield exp_avg / (1 - beta1**age), lr / (torch.sqrt(exp_avg_sq / (1 - beta2**age)) + eps)
