"""Keeping the parameters with compact gradients out of fairseq's two DDP wrappers."""

from collections.abc import Collection
from typing import Any

from fairseq.distributed import LegacyDistributedDataParallel
from torch import Tensor

from memopt_core.ddp import adopt_ddp, compact_parameters, ddp_in, hidden_from_ddp


def wrap_without(trainer: Any, params: Collection[Tensor]) -> None:
    """fairseq wraps the model when it is first asked for it, which is before there is an optimizer."""
    with hidden_from_ddp(trainer.get_model(), params):
        wrapped = trainer.model
    hidden = set(params)
    for wrapper in wrapped.modules():
        if isinstance(wrapper, LegacyDistributedDataParallel):
            kept = [[param for param in on_device if param not in hidden] for on_device in wrapper.per_device_params]
            wrapper.per_device_params = kept
            wrapper.buffer_size = min(wrapper.buffer_size, sum(param.numel() for each in kept for param in each))


def adopt_wrapper(trainer: Any, optimizer: Any) -> None:
    optimizer.process_group = trainer.data_parallel_process_group
    if (ddp := ddp_in(trainer.model)) is not None:
        adopt_ddp(ddp, optimizer)
    elif compact_parameters(optimizer):
        optimizer.start_replicas()
