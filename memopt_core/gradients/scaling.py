"""Clipping and loss scaling of gradients, wherever a store holds them."""

import functools
import weakref
from collections import defaultdict
from collections.abc import Iterable
from types import SimpleNamespace
from typing import Any

from torch import Tensor

from memopt_core._compat import before_each_unscaling, foreach_mul_
from memopt_core.gradients.store import GradientStore

_stores: "weakref.WeakSet[GradientStore]" = weakref.WeakSet()


def clip_factor(norm: Tensor, max_norm: float) -> Tensor:
    """Return torch's clipping factor, kept on the device so that nothing waits for the host."""
    return (max_norm / (norm + 1e-6)).clamp(max=1.0)


def scale_(tensors: Iterable[Tensor], factor: Tensor | float) -> None:
    if isinstance(factor, Tensor) and factor.is_cpu:
        factor = factor.item()
    if isinstance(factor, Tensor) or factor != 1:
        alike = defaultdict(list)
        for tensor in tensors:
            alike[tensor.device, tensor.dtype].append(tensor)
        for (device, _), some in alike.items():
            if isinstance(factor, Tensor):
                foreach_mul_(some, factor.to(device).reshape(()))
            elif device.type == "cpu":  # where the foreach form would first round the factor to half precision
                for tensor in some:
                    tensor.mul_(factor)
            else:
                foreach_mul_(some, factor)


def _as_gradient(values: Tensor) -> Tensor:
    carrier = values.detach()
    carrier.grad = values
    return carrier


def _with_held_gradients(optimizer: Any) -> Any:
    groups = optimizer.param_groups  # wrappers such as Accelerate's share this list
    for store in list(_stores):
        if store.owner_is_alive and store.owner.param_groups is groups:
            store.limits.refuse_scaling("Loss scaling")
            carriers = {"params": [_as_gradient(values) for values in store.held_gradients()]}
            return SimpleNamespace(param_groups=[*groups, carriers])
    return optimizer


@functools.cache
def _install() -> None:
    before_each_unscaling(_with_held_gradients)


def show_to_scalers(store: GradientStore) -> None:
    """Let `GradScaler` see what this store holds beside `.grad`. For every other optimizer it works as before."""
    _install()
    _stores.add(store)
