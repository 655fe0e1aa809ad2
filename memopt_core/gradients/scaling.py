"""Clipping and loss scaling of gradients, wherever a store holds them."""

import functools
import weakref
from collections import defaultdict
from collections.abc import Iterable
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from memopt_core._compat import after_outermost_backward, before_each_unscaling, foreach_mul_, scale_of, tree_leaves
from memopt_core._overrides import Original, Overrides
from memopt_core.distributed.shards import is_sharded
from memopt_core.gradients.store import GradientStore
from memopt_core.stats.norms import norms_of

_stores: "weakref.WeakSet[GradientStore]" = weakref.WeakSet()
_running_scale: list[float] = []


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


def _is_plain_bf16(param: Tensor) -> bool:
    grad = param.grad
    return grad is not None and grad.dtype == torch.bfloat16 and not (grad.is_sparse or is_sharded(grad))


@torch.no_grad()
def _for_unscaling(optimizer: Any, factor: Tensor) -> Any:
    """Add what our store holds beside `.grad`. CUDA's kernel takes no bf16, so unscale that, and show it the norms."""
    groups = optimizer.param_groups  # wrappers such as Accelerate's share this list
    store = next((each for each in list(_stores) if each.owner_is_alive and each.owner.param_groups is groups), None)
    if store is None:
        return optimizer
    store.limits.refuse_scaling("Loss scaling")
    params = [param for group in groups for param in group["params"]]
    carriers = [*params, *map(_as_gradient, store.held_gradients())]
    in_bf16: list[Any] = [each.grad for each in carriers if _is_plain_bf16(each)]
    norms = norms_of(in_bf16)
    scale_(in_bf16, factor)
    others = [each for each in carriers if not _is_plain_bf16(each)]
    return SimpleNamespace(param_groups=[{"params": [*others, *map(_as_gradient, norms)]}])


def _scale_and_announce(scale: Original, scaler: Any, outputs: Any) -> Any:
    """Make the backward pass of a scaled loss say its scale."""
    scaled = scale(scaler, outputs)
    if scaler.is_enabled() and any(store.frees for store in _stores):
        factor = scale_of(scaler)

        def announce(_: Tensor) -> None:
            _running_scale[:] = [factor]
            after_outermost_backward(lambda: None, _running_scale.clear)

        for loss in tree_leaves(scaled):
            if isinstance(loss, Tensor) and loss.requires_grad:
                loss.register_hook(announce)
    return scaled


def running_loss_scale() -> float:
    """Return what a `GradScaler` has multiplied the running pass's loss by."""
    return _running_scale[0] if _running_scale else 1.0


@functools.cache
def _install() -> None:
    before_each_unscaling(_for_unscaling)
    Overrides().add(torch.amp.GradScaler, "scale", _scale_and_announce)


def show_to_scalers(store: GradientStore) -> None:
    """Let `GradScaler` unscale all that this store holds, in bf16 too. For every other optimizer it works as before."""
    _install()
    _stores.add(store)
