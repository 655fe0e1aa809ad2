"""Averaging gradients over replicas while their backward pass goes on.

The ranks' batches may reach different layers, and in different orders. So their hosts agree on each batch of gradients
before it is sent, as Horovod's do. That goes over gloo, and no device waits for it.
"""

import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


@functools.cache
def host_group(group: "dist.ProcessGroup") -> Any:
    """Return a gloo group of the same ranks. All of them must make the first call together."""
    return dist.new_group(dist.get_process_group_ranks(group), backend="gloo", use_local_synchronization=True)


def agree(
    hosts: Any, params: Sequence[Tensor], ready: Collection[Tensor], has_ended: bool
) -> tuple[list[Tensor], bool]:
    """Return the parameters whose gradients can be averaged now, and whether every rank's pass has ended.

    A rank whose pass has ended gives zeros for any gradient that it lacks.
    """
    present = [param in ready for param in params]
    awaited = [not (is_here or has_ended) for is_here in present]
    flags = torch.tensor([*present, *awaited, not has_ended], dtype=torch.uint8, device="cpu")
    dist.all_reduce(flags, dist.ReduceOp.MAX, hosts)
    *flags_of_params, goes_on = flags.tolist()
    pairs = zip(params, flags_of_params, flags_of_params[len(params) :], strict=False)
    return [param for param, is_present, is_awaited in pairs if is_present and not is_awaited], not goes_on


def start_averaging(tensors: Sequence[Tensor], group: Any) -> Callable[[], None]:
    """Start to average each tensor in place, and return a function that waits for the results."""
    workers = dist.get_world_size(group)
    # Divided first, so that a sum in fp16 cannot overflow.
    works = [dist.all_reduce(tensor.div_(workers), group=group, async_op=True) for tensor in tensors]

    def wait() -> None:
        for work in works:
            work.wait()

    return wait
