"""A method's backward pass and TRL's loss on tensors without values. They allocate what the real ones would."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, cast

import torch
from torch import Tensor, nn

from memopt_core._overrides import Overrides
from memopt_core.binding.sizes import trial_optimizer, will_be_compact
from memopt_core.gradients.routing import experts, layers
from memopt_core.gradients.routing.chunked import routed_backward
from memopt_core.kernels.layout import BlockLayout, BlockSelection
from memopt_core.optimizers.columns import selection
from memopt_core.state.member import Member

_TOKENS, _WORDS = 4096, 32768  # in a tile of TRL's logits
_TILES_WITHOUT_TRITON = 8  # in fp32, at once


def _idle(*args: Any, **kwargs: Any) -> None:
    pass


class _IdleKernels:
    """Kernels that do nothing: real ones only write into what they are given, and allocate nothing."""

    @staticmethod
    def select_blocks(values: Tensor, layout: BlockLayout, *_: bool) -> BlockSelection:
        return BlockSelection(layout, values.new_empty(layout.count, dtype=torch.int16))

    @staticmethod
    def read_sum(matrix: Any, rows: slice, columns: slice) -> Tensor:
        return torch.empty(matrix[1][rows, columns].shape)

    def __getattr__(self, name: str) -> Callable[..., None]:
        return _idle


def _any_columns(member: Member[Any], number: int) -> Tensor:
    return torch.empty(selection.count_of(member), dtype=torch.int32)


def _routed(route: Callable[..., Any], plain: Callable[..., Any]) -> Callable[..., Any]:
    names = list(inspect.signature(plain).parameters) if inspect.isfunction(plain) else []

    def call(*args: Any, **kwargs: Any) -> Any:
        if names:  # `embedding` hands a subclass its options by name
            args, kwargs = args[:2], dict(zip(names[2:], args[2:], strict=False)) | kwargs
        result = route(*args, **kwargs) if torch.is_grad_enabled() else None
        return plain(*args, **kwargs) if result is None else result

    return call


@contextmanager
def dry_run(name: str, model: nn.Module, **options: Any) -> Iterator[Callable[[Tensor], Any]]:
    """Yield the method's `backward`, for a model of fake tensors. It patches torch, so nothing may train meanwhile."""
    optimizer, requested = trial_optimizer(name, model, options)
    with Overrides().set(Member, "kernels", _IdleKernels()) as overrides:
        overrides.on_removal(optimizer.remove_hooks)
        overrides.set(optimizer, "update_early", _idle)  # it would allocate the state, which is counted apart
        overrides.set(selection, "columns_of_round", _any_columns)  # drawing them would take a quarter of the time
        if will_be_compact(store := optimizer.store, 1, requested):
            # A fake tensor cannot carry the mark that routes a layer's product, so every product is offered.
            overrides.set(layers, "_mark_input", _idle)
            overrides.set(experts, "_mark_weights", _idle)  # the experts' gradients then count as dense
            cast(Any, store).use_compact_grads(model)
            for home, function in ((nn.functional, "linear"), (torch, "addmm"), (nn.functional, "embedding")):
                overrides.set(home, function, _routed(layers._ROUTES[plain := getattr(home, function)], plain))
        yield optimizer.backward


def _tile(hidden: Tensor, dtype: torch.dtype) -> Tensor:
    return hidden.new_empty(min(len(hidden), _TOKENS), _WORDS, dtype=dtype)


def _backward(context: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    hidden, weight = context.saved_tensors
    hidden_grad, buffer = torch.zeros(hidden.shape), _tile(hidden, context.dtype)
    weight_grad = torch.zeros(weight.shape) if context.needs_input_grad[1] else None
    rows, words = hidden[:_TOKENS].to(context.dtype), weight[:_WORDS].to(context.dtype)
    tile = buffer[:, : len(words)]
    if not context.has_triton:
        torch.empty(_TILES_WITHOUT_TRITON, *tile.shape)
    del rows, words
    return hidden_grad.to(hidden.dtype), None if weight_grad is None else weight_grad.to(weight.dtype), None


class _ChunkedLoss(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, hidden: Tensor, weight: Tensor, has_triton: bool) -> Tensor:
        context.dtype = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else hidden.dtype
        context.has_triton = has_triton
        context.save_for_backward(hidden, weight)
        _tile(hidden, context.dtype)
        return hidden.new_empty(len(hidden), dtype=torch.float32)

    @staticmethod
    def backward(context: Any, grad: Tensor) -> Any:
        return routed_backward(_backward, context, grad)


def chunked_loss(hidden: Tensor, weight: Tensor, has_triton: bool) -> Tensor:
    """Return a stand-in for TRL's chunked loss, given a hidden state for each token and the head's weight."""
    loss: Tensor = _ChunkedLoss.apply(hidden, weight, has_triton).mean()  # type: ignore[no-untyped-call]
    return loss
