"""Keeping the parameters with compact gradients out of fairseq's two DDP wrappers."""

from collections.abc import Collection
from typing import Any

from fairseq.distributed import LegacyDistributedDataParallel
from torch import Tensor

from memopt_core.binding import hidden_from_ddp


def wrap_without(trainer: Any, params: Collection[Tensor]) -> None:
    """Make fairseq wrap the model in DDP now, without `params`. It would do so before there is an optimizer."""
    with hidden_from_ddp(trainer.get_model(), params):
        wrapped = trainer.model
    hidden = set(params)
    for wrapper in wrapped.modules():
        if isinstance(wrapper, LegacyDistributedDataParallel):
            kept = [[param for param in on_device if param not in hidden] for on_device in wrapper.per_device_params]
            wrapper.per_device_params = kept
            wrapper.buffer_size = min(wrapper.buffer_size, sum(param.numel() for each in kept for param in each))
