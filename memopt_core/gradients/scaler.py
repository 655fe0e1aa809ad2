"""Letting `GradScaler` see what a store holds beside `.grad`. For every other optimizer it works as before."""

import functools
import weakref
from types import SimpleNamespace
from typing import Any

from torch import Tensor

from memopt_core._compat import before_each_unscaling
from memopt_core.gradients.store import GradientStore

_stores: "weakref.WeakSet[GradientStore]" = weakref.WeakSet()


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
    _install()
    _stores.add(store)
