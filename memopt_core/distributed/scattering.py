"""Averaging tensors over FSDP2's ranks so that each rank gets only its own part, in one collective."""

from collections.abc import Sequence
from itertools import pairwise

import torch
import torch.distributed as dist
from torch import Tensor

from memopt_core._compat import Reduction, foreach_copy_


def _reduce_scatter(incoming: Tensor, outgoing: Tensor, group: "dist.ProcessGroup") -> None:
    name = "reduce_scatter_single" if hasattr(dist, "reduce_scatter_single") else "reduce_scatter_tensor"  # its old one
    getattr(dist, name)(incoming, outgoing, group=group)


def scattered_means(
    wholes: Sequence[Tensor | None], bounds: Sequence[Sequence[int]], how: Reduction
) -> list[Tensor | None]:
    """Reduce-scatter flat tensors: rank `r` gets entries `bounds[r]` to `bounds[r + 1]` of each one's mean.

    None stands for zeros, and comes back if it did on every rank.
    """
    ranks, rank = dist.get_world_size(how.shards), dist.get_rank(how.shards)
    sizes = [[stop - start for start, stop in pairwise(edges)] for edges in bounds]
    widths = [*map(max, sizes), len(wholes)]
    outgoing = torch.zeros(ranks, sum(widths), dtype=how.dtype, device=how.device)
    *bands, is_given = outgoing.split(widths, 1)
    is_given.fill_(1)
    for place, (whole, band, own) in enumerate(zip(wholes, bands, sizes, strict=True)):
        if whole is None:
            is_given[:, place] = 0
        elif min(own) == max(own):  # divided first, so that a sum in fp16 cannot overflow
            band.copy_(whole.view(band.shape) / how.divisor)
        else:
            foreach_copy_([row[:size] for row, size in zip(band, own, strict=True)], (whole / how.divisor).split(own))
    incoming = outgoing.new_empty(sum(widths))
    _reduce_scatter(incoming, outgoing.view(-1), group=how.shards)
    if how.replicas is not None:
        dist.all_reduce(incoming, group=how.replicas)
    if how.hook is not None:
        how.hook(incoming)
    *parts, givers = incoming.split(widths)
    # Only if this rank lacks one does the host need the answer.
    exists = givers.tolist() if any(whole is None for whole in wholes) else [True] * len(wholes)
    return [part[: own[rank]] if is_there else None for part, own, is_there in zip(parts, sizes, exists, strict=True)]
