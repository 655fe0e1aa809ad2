"""The two places where torch must be told that some gradients are not in `.grad`.

Both are installed with the first compact optimizer, and leave all other parameters as they were.
"""

import functools
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_post_hook

from memopt_core.compact.buffers import CompactGradients, any_owner, owner_of


def _owners(optimizer: Any) -> set[CompactGradients]:
    params = (param for group in optimizer.param_groups for param in group["params"]) if any_owner() else ()
    return {owner for param in params if (owner := owner_of(param)) is not None}


def _as_gradient(values: Tensor) -> Tensor:
    carrier = values.detach()
    carrier.grad = values
    return carrier


def _extend_grad_scaler() -> None:
    unscale = torch.amp.GradScaler._unscale_grads_

    @functools.wraps(unscale)
    def unscale_buffers_too(scaler: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        for owner in _owners(optimizer):
            carriers = {"params": [_as_gradient(values) for values, *_ in owner.pending.values()]}
            optimizer = SimpleNamespace(param_groups=[*optimizer.param_groups, carriers])
            owner.mark_spent()
        return unscale(scaler, optimizer, *args, **kwargs)

    torch.amp.GradScaler._unscale_grads_ = unscale_buffers_too  # type: ignore[assignment]


def _refuse_starved_step(optimizer: Any, *_: Any) -> None:
    for owner in _owners(optimizer):
        if any(param in owner.pending for group in optimizer.param_groups for param in group["params"]):
            raise RuntimeError(
                f"{type(optimizer).__name__} got no gradient for some of its parameters, because another "
                "optimizer with compact_grads=True takes them. Call remove_hooks() on that one first."
            )


@functools.cache
def install() -> None:
    _extend_grad_scaler()
    register_optimizer_step_post_hook(_refuse_starved_step)
