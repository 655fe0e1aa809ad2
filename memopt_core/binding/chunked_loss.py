"""A loss that allocates what TRL's chunked one does, for a trace of tensors without values."""

from typing import Any

import torch
from torch import Tensor

from memopt_core.gradients.routing.chunked import routed_backward

_TOKENS, _WORDS = 4096, 32768  # in a tile of logits
_TILES_WITHOUT_TRITON = 8  # in fp32, at once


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
    """Return the loss, given a row for each token and the head's weight."""
    loss: Tensor = _ChunkedLoss.apply(hidden, weight, has_triton).mean()  # type: ignore[no-untyped-call]
    return loss
