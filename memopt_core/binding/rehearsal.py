"""A method's gradient handling on tensors without values, so that a trace sees the memory that it would take."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from memopt_core.binding.sizes import trial_optimizer, will_be_compact
from memopt_core.gradients.compact import experts, layers
from memopt_core.kernels.layout import BlockLayout, Selection
from memopt_core.registry import lookup
from memopt_core.state.member import Member


def _idle(*args: Any, **kwargs: Any) -> None:
    pass


class _IdleKernels:
    """Kernels write into what they are given, so on tensors without values they have nothing to do."""

    @staticmethod
    def select_blocks(values: Tensor, layout: BlockLayout, largest: bool) -> Selection:
        return Selection(layout, values.new_empty(layout.count, dtype=torch.int16))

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
def rehearsal(name: str, model: nn.Module, shards: int = 1, **options: Any) -> Iterator[Callable[[Tensor], Any]]:
    """The method's own `backward`, for a model of fake tensors. It patches torch, so nothing may train meanwhile."""
    optimizer, requested = trial_optimizer(name, model, options)
    with ExitStack() as stack:

        def replace(owner: Any, attribute: str, value: Any) -> None:
            stack.callback(setattr, owner, attribute, vars(owner)[attribute])
            setattr(owner, attribute, value)

        stack.callback(optimizer.remove_hooks)
        replace(Member, "kernels", _IdleKernels())
        if lookup(name).capabilities.compact and will_be_compact(optimizer.store, shards, requested):
            # A fake tensor cannot carry the mark that routes a layer's product, so every product is offered.
            replace(layers, "_mark_input", _idle)
            replace(experts, "_mark_weights", _idle)  # a layer's then count as dense
            optimizer.store.use_compact_grads(model)
            for home, function in ((nn.functional, "linear"), (torch, "addmm"), (nn.functional, "embedding")):
                plain = getattr(home, function)
                replace(home, function, _routed(layers._ROUTES[plain], plain))
        yield optimizer.backward
