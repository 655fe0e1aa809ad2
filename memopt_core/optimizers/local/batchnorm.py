"""BatchNorm statistics, which describe each worker's own weights and not their average."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from memopt_core._compat import BatchNorm
from memopt_core.distributed.averaging import average_


def _layers(model: nn.Module) -> list[BatchNorm]:
    return [module for module in model.modules() if isinstance(module, BatchNorm) and module.track_running_stats]


def running_statistics(model: nn.Module) -> list[Tensor]:
    pairs = ((layer.running_mean, layer.running_var) for layer in _layers(model))
    return [tensor for pair in pairs for tensor in pair if tensor is not None]


@torch.no_grad()
def reestimate_batchnorm(
    model: nn.Module,
    batches: Iterable[Any],
    process_group: "torch.distributed.ProcessGroup | None" = None,
    forward: Callable[[Any], Any] | None = None,
) -> None:
    """Replace BatchNorm's statistics by their mean over `batches` and the workers, each of which must call this.

    Args:
        model: Its other layers are in evaluation mode meanwhile.
        batches: At least one batch.
        process_group: The workers to average over; by default all.
        forward: Runs the model on a batch; by default `model(batch)`.
    """
    layers = _layers(model)
    if not layers:
        return
    modes, momenta = {module: module.training for module in model.modules()}, [layer.momentum for layer in layers]
    count = 0
    try:
        model.eval()
        for count, batch in enumerate(batches, 1):
            for layer in layers:
                layer.train().momentum = 1 / count
            (forward or model)(batch)
    finally:
        for module, training in modes.items():
            module.training = training
        for layer, momentum in zip(layers, momenta, strict=True):
            layer.momentum = momentum
    if count == 0:
        raise ValueError("reestimate_batchnorm needs at least one batch.")
    average_(running_statistics(model), process_group)
