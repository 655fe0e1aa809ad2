"""Parameters that FSDP2 has split by rows. Everything that touches `DTensor` is here."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import Parameter, functional

from memopt_core._compat import Reduction, foreach_copy_, local_part
from memopt_core.distributed.averaging import share_first_ranks


def is_sharded(tensor: Tensor) -> bool:
    return type(tensor) is not Parameter and hasattr(type(tensor), "placements")


def local(tensor: Tensor) -> Tensor:
    """Return this rank's part of a tensor, in the same memory."""
    return local_part(tensor) if is_sharded(tensor) else tensor


class Shard(NamedTuple):
    """One of the `ranks` chunks of a dimension. As in `torch.chunk`, the last ones may be short or empty."""

    group: "dist.ProcessGroup | None"  # None for a shard that is only planned
    rank: int
    ranks: int
    device_type: str | None = None  # what the group can send from; with `cpu_offload`, not where the shards are

    def _sendable(self, tensor: Tensor) -> Tensor:
        return (tensor if self.device_type in (None, tensor.device.type) else tensor.to(self.device_type)).contiguous()

    def longest(self, size: int) -> int:
        return -(-size // self.ranks)

    def longest_piece(self, param: Tensor) -> Tensor:
        """Return a meta tensor with the shape of the first rank's rows."""
        shape = (self.longest(len(param)), *param.shape[1:]) if param.dim() else ()
        return torch.empty(shape, dtype=param.dtype, device="meta")

    def span(self, size: int) -> range:
        return range(size)[self.rank * self.longest(size) : (self.rank + 1) * self.longest(size)]

    def cut(self, whole: Tensor, dim: int = -1) -> Tensor:
        span = self.span(whole.shape[dim])
        return whole.narrow(dim, span.start, len(span))

    def summed(self, partial: Tensor) -> Tensor:
        total = self._sendable(partial)
        dist.all_reduce(total, group=self.group)
        return total.to(partial.device)

    def joined(self, piece: Tensor, size: int) -> Tensor:
        """All-gather the pieces along the last dimension, which undoes `cut`."""
        padded = self._sendable(functional.pad(piece, (0, self.longest(size) - piece.shape[-1])))
        pieces = [torch.empty_like(padded) for _ in range(self.ranks)]
        dist.all_gather(pieces, padded, group=self.group)
        return torch.cat(pieces, -1)[..., :size].contiguous().to(piece.device)

    def rows_to_columns(self, rows: Tensor, height: int) -> Tensor:
        """Exchange this rank's rows of a band for all rows of its share of the columns, padded with zero columns."""
        tall, wide = self.longest(height), self.longest(rows.shape[1])
        padded = functional.pad(rows, (0, wide * self.ranks - rows.shape[1], 0, tall - len(rows)))
        outgoing = self._sendable(padded.view(tall, self.ranks, wide).transpose(0, 1))
        incoming = torch.empty_like(outgoing)
        dist.all_to_all_single(incoming, outgoing, group=self.group)
        return incoming.view(self.ranks * tall, wide)[:height].to(rows.device)


def shard_of(param: Any) -> Shard | None:
    if not is_sharded(param):
        return None
    split = [(dim, placement) for dim, placement in enumerate(param.placements) if not placement.is_replicate()]
    if len(split) != 1 or type(split[0][1]).__name__ != "Shard" or split[0][1].dim != 0:
        raise TypeError(
            f"A parameter is placed as {param.placements}. memopt takes FSDP2's and HSDP's split by rows, "
            "without tensor parallelism."
        )
    mesh, dim = param.device_mesh, split[0][0]
    return Shard(mesh.get_group(dim), mesh.get_local_rank(dim), mesh.size(dim), mesh.device_type)


def sending_device(param: Any) -> torch.device:
    """Return the device that this parameter's ranks send from. With `cpu_offload`, its shard is elsewhere."""
    device = local(param).device
    kind = param.device_mesh.device_type if is_sharded(param) else device.type
    return device if kind == device.type else torch.device(kind)


def share_among_shards(key: str, optimizer: Any) -> None:
    """Give all ranks of a sharded model the first one's values of this key of the groups."""
    params = (param for group in optimizer.param_groups for param in group["params"])
    if (first := next(filter(is_sharded, params), None)) is not None:
        for group in first.device_mesh.get_all_groups():
            share_first_ranks(key, [optimizer.defaults, *optimizer.param_groups], group, sending_device(first))


def shard_count(sharded: Any) -> int:
    sizes = zip(sharded.device_mesh.shape, sharded.placements, strict=True)
    return math.prod(size for size, placement in sizes if not placement.is_replicate())


def as_piece(piece: Tensor, axis: int, shape: Sequence[int], like: Any) -> Tensor:
    """Build a DTensor of this shape, of which this rank holds `piece`. It is sharded over the same ranks as `like`."""
    from torch.distributed import tensor

    placements = [each if each.is_replicate() else tensor.Shard(axis) for each in like.placements]
    whole = torch.empty(tuple(shape), device="meta")
    return tensor.DTensor.from_local(
        piece, like.device_mesh, placements, run_check=False, shape=whole.shape, stride=whole.stride()
    )


def as_row_of_ranks(piece: Tensor, width: int, like: Any) -> Tensor:
    """Make this rank's tensor a row of a DTensor, since a checkpointer takes a plain tensor for a replicated one."""
    row = piece.view(-1) if piece.numel() == width else functional.pad(piece.view(-1), (0, width - piece.numel()))
    return as_piece(row[None], 0, (shard_count(like), width), like)


def from_row_of_ranks(row: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Undo `as_row_of_ranks`. A row that is too short is returned as it is, for the caller's check to refuse."""
    return row.reshape(-1)[: math.prod(shape)].view(shape) if row.numel() >= math.prod(shape) else row


def norm_over_shards(local_norm: Tensor, shard: Shard, norm_type: float) -> Tensor:
    norms = shard.joined(local_norm.double()[None], shard.ranks)
    total: Tensor = torch.linalg.vector_norm(norms, norm_type)
    return total.to(local_norm.dtype)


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


def joined(piece: Tensor, param: Tensor) -> Tensor:
    shard = shard_of(param)
    return piece if shard is None else shard.joined(piece.movedim(0, -1), len(param)).movedim(-1, 0).contiguous()


def whole_values(param: Tensor) -> Tensor:
    """Return a tensor's values, gathered if it is sharded. Every rank must call this."""
    return joined(local(param).detach(), param)


def write_whole_values(param: Tensor, values: Tensor) -> None:
    shard = shard_of(param)
    local(param).detach().copy_(values if shard is None else shard.cut(values, 0))
