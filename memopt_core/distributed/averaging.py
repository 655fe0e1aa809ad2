"""Averaging tensors over a process group, through one bounded buffer."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from memopt_core._compat import foreach_copy_
from memopt_core.kernels.interface import compute_dtype

BUCKET_ENTRIES = 1 << 22


def world_size(group: "dist.ProcessGroup | None" = None) -> int:
    return dist.get_world_size(group) if dist.is_available() and dist.is_initialized() else 1


def rank(group: "dist.ProcessGroup | None" = None) -> int:
    return dist.get_rank(group) if world_size(group) > 1 else 0


def _pieces(tensor: Tensor) -> Iterator[Tensor]:
    """Split a tensor into views of at most a bucket each, whatever the strides."""
    if tensor.numel() <= BUCKET_ENTRIES:
        yield tensor
    elif tensor[0].numel() > BUCKET_ENTRIES:
        for row in tensor:
            yield from _pieces(row)
    else:
        yield from tensor.split(BUCKET_ENTRIES // tensor[0].numel())


def _buckets(tensors: Iterable[Tensor]) -> Iterator[list[Tensor]]:
    """Pack tensors into buckets of one dtype: on CUDA, older torch's `_foreach_copy_` takes the first one's for all."""
    alike: dict[tuple[torch.device, torch.dtype], list[Tensor]] = defaultdict(list)
    for tensor in tensors:
        alike[tensor.device, tensor.dtype] += _pieces(tensor.detach())
    for pieces in alike.values():
        bucket: list[Tensor] = []
        size = 0
        for piece in pieces:
            if size + piece.numel() > BUCKET_ENTRIES:
                yield bucket
                bucket, size = [], 0
            bucket.append(piece)
            size += piece.numel()
        yield bucket


def average_(tensors: Iterable[Tensor], group: "dist.ProcessGroup | None" = None) -> int:
    """Replace each tensor by its mean over the group, summed in fp32 or better. Returns the bytes sent."""
    workers, sent = world_size(group), 0
    for bucket in _buckets(tensors) if workers > 1 else ():
        sizes = [piece.numel() for piece in bucket]
        buffer = bucket[0].new_empty(sum(sizes), dtype=compute_dtype(bucket[0].dtype))
        parts = [part.view(piece.shape) for part, piece in zip(buffer.split(sizes), bucket, strict=True)]
        foreach_copy_(parts, bucket)
        dist.all_reduce(buffer, group=group)
        buffer /= workers
        foreach_copy_(bucket, parts)
        sent += buffer.nbytes
    return sent


def broadcast_(tensors: Iterable[Tensor], group: "dist.ProcessGroup | None" = None, source: int = 0) -> None:
    """Overwrite the tensors with those of the group's rank `source`."""
    for piece in (piece for tensor in tensors for piece in _pieces(tensor.detach())):
        contiguous = piece.contiguous()
        dist.broadcast(contiguous, group=group, group_src=source)
        piece.copy_(contiguous)


def share_first_ranks(key: str, options: list[dict[str, Any]], group: Any, device: torch.device) -> None:
    """Broadcast rank 0's values of this key. With their own seeds, for one, ranks would drift apart."""
    values = [each.get(key) for each in options]
    dist.broadcast_object_list(values, dist.get_global_rank(group, 0), group, device)
    for each, value in zip(options, values, strict=True):
        if key in each:
            each[key] = value
