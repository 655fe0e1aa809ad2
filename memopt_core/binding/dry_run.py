"""A method's gradient handling on tensors without values, so that a trace sees the memory that it would take."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, cast

import torch
from torch import Tensor, nn

from memopt_core._overrides import Overrides
from memopt_core.binding.sizes import trial_optimizer, will_be_compact
from memopt_core.gradients.routing import experts, layers
from memopt_core.kernels.layout import BlockLayout, BlockSelection
from memopt_core.state.member import Member


def _idle(*args: Any, **kwargs: Any) -> None:
    pass


class _IdleKernels:
    """Kernels that do nothing: real ones only write into what they are given, and allocate nothing."""

    @staticmethod
    def select_blocks(values: Tensor, layout: BlockLayout, largest: bool) -> BlockSelection:
        return BlockSelection(layout, values.new_empty(layout.count, dtype=torch.int16))

    def __getattr__(self, name: str) -> Callable[..., None]:
        return _idle


def _routed(route: Callable[..., Any], plain: Callable[..., Any]) -> Callable[..., Any]:
    names = list(inspect.signature(plain).parameters) if inspect.isfunction(plain) else []

    def call(*args: Any, **kwargs: Any) -> Any:
        if names:  # `embedding` hands a subclass its options by name
            args, kwargs = args[:2], dict(zip(names[2:], args[2:], strict=False)) | kwargs
        result = route(*args, **kwargs) if torch.is_grad_enabled() else None
        return plain(*args, **kwargs) if result is None else result

    return call


@contextmanager
def dry_run(name: str, model: nn.Module, shards: int = 1, **options: Any) -> Iterator[Callable[[Tensor], Any]]:
    """Yield the method's `backward`, for a model of fake tensors. It patches torch, so nothing may train meanwhile."""
    optimizer, requested = trial_optimizer(name, model, options)
    with Overrides().set(Member, "kernels", _IdleKernels()) as overrides:
        overrides.on_removal(optimizer.remove_hooks)
        if will_be_compact(store := optimizer.store, shards, requested):
            # A fake tensor cannot carry the mark that routes a layer's product, so every product is offered.
            overrides.set(layers, "_mark_input", _idle)
            overrides.set(experts, "_mark_weights", _idle)  # a layer's then count as dense
            cast(Any, store).use_compact_grads(model)
            for home, function in ((nn.functional, "linear"), (torch, "addmm"), (nn.functional, "embedding")):
                overrides.set(home, function, _routed(layers._ROUTES[plain := getattr(home, function)], plain))
        yield optimizer.backward
