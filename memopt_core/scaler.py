"""Letting `GradScaler` unscale and check what an optimizer holds outside `.grad`.

The scaler has no hook for this, so one of its methods is wrapped, once the first such optimizer exists.
For every other optimizer the wrapper only calls the original.
"""

import functools
import weakref
from collections.abc import Iterable
from types import SimpleNamespace
from typing import Any, Protocol

import torch
from torch import Tensor


class Holder(Protocol):
    param_groups: list[dict[str, Any]]

    def before_unscaling(self) -> Iterable[Tensor]: ...


_holders: "weakref.WeakSet[Holder]" = weakref.WeakSet()


def _as_gradient(values: Tensor) -> Tensor:
    carrier = values.detach()
    carrier.grad = values
    return carrier


@functools.cache
def _wrap_scaler() -> None:
    unscale = torch.amp.GradScaler._unscale_grads_

    @functools.wraps(unscale)
    def unscale_held_too(scaler: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        groups = optimizer.param_groups  # wrappers such as Accelerate's share this list
        for holder in list(_holders):
            if holder.param_groups is groups:
                carriers = {"params": [_as_gradient(values) for values in holder.before_unscaling()]}
                optimizer = SimpleNamespace(param_groups=[*groups, carriers])
        return unscale(scaler, optimizer, *args, **kwargs)

    torch.amp.GradScaler._unscale_grads_ = unscale_held_too  # type: ignore[assignment]


def show_to_scalers(holder: Holder) -> None:
    _wrap_scaler()
    _holders.add(holder)
