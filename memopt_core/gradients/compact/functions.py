"""Linear and embedding operations whose weight gradient goes straight to its selected entries."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from memopt_core._compat import accumulates_into, accumulation_hook_count, gradient_hooks
from memopt_core.gradients.compact.entries import Entries
from memopt_core.gradients.compact.factors import multiply_again, witness
from memopt_core.gradients.compact.owners import owner_of


def is_routed(weight: Any) -> bool:
    """Hooks of the user's own expect a gradient to pass through autograd, so a weight that has any gets one."""
    return (
        owner_of(weight) is not None
        and weight.requires_grad
        and weight.dim() == 2
        and weight.numel() > 0
        and not gradient_hooks(weight)
        and accumulation_hook_count(weight) == 1
    )


def _destination(context: Any, shape: tuple[int, ...]) -> Entries | bool:
    """The entries that this pass adds to. Otherwise, whether the pass wants an ordinary gradient."""
    weight, accumulates = context.weight, accumulates_into(context.next_functions[0][0])
    if accumulates is False or (accumulates and not weight.requires_grad):
        return False
    store = owner_of(weight)
    if accumulates is None or store is None or torch.is_grad_enabled() or not is_routed(weight):
        return True
    if weight.shape != shape:
        raise ValueError(f"{store.label(weight)} was resized between the forward pass and the backward pass.")
    return store.for_backward(weight)


def _token_rows(tensor: Tensor) -> Tensor:
    return tensor.reshape(-1, tensor.shape[-1])


class Linear(torch.autograd.Function):
    """The weight is outputs by inputs, or the reverse if `transposed`. `inputs` sets the dtype."""

    @staticmethod
    def forward(
        context: Any,
        weight: Tensor,
        inputs: Tensor,
        bias: Tensor | None,
        transposed: bool,
        factors: tuple[Tensor, ...],
    ) -> Tensor:
        context.save_for_backward(weight, *factors, witness(inputs) if factors else inputs)
        context.input_shape = inputs.shape
        context.weight, context.transposed = weight, transposed  # offloading would hand back a copy
        matrix = weight.to(inputs.dtype)
        # Autograd forbids changing a custom function's result in place if it is a view, as this may be.
        return functional.linear(inputs, matrix.T if transposed else matrix, bias).detach()

    @staticmethod
    def backward(context: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        weight, *saved = context.saved_tensors
        inputs = saved[0]
        if len(saved) > 1:
            inputs = multiply_again(saved[0], saved[1], saved[2], context.input_shape, grad.dtype)
        grad_rows = _token_rows(grad)
        weight_grad = input_grad = bias_grad = None
        if context.needs_input_grad[1]:
            matrix = weight.to(grad.dtype)  # cast again, so that no half copy of the model waits for this pass
            input_grad = (grad_rows @ (matrix.T if context.transposed else matrix)).view(inputs.shape)
        if context.needs_input_grad[2]:
            bias_grad = grad_rows.sum(0)
        left, right = (_token_rows(inputs), grad_rows) if context.transposed else (grad_rows, _token_rows(inputs))
        destination = _destination(context, (left.shape[1], right.shape[1]))
        if isinstance(destination, Entries):
            destination.selection.add_product(destination.values, left.detach(), right.detach())
        elif destination:
            weight_grad = left.T @ right
        return weight_grad, input_grad, bias_grad, None, None


class Embedding(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, weight: Tensor, ids: Tensor, padding_idx: int | None) -> Tensor:
        context.save_for_backward(ids)
        context.weight, context.weight_shape, context.padding_idx = weight, weight.shape, padding_idx
        return functional.embedding(ids, weight, padding_idx).detach()

    @staticmethod
    def backward(context: Any, grad: Tensor) -> tuple[Tensor | None, None, None]:
        (ids,), weight, padding_idx = context.saved_tensors, context.weight, context.padding_idx
        weight_grad = None
        destination = _destination(context, context.weight_shape)
        if isinstance(destination, Entries):
            rows = _token_rows(grad.detach())
            destination.selection.add_embedding(destination.values, ids.reshape(-1), rows, padding_idx)
        elif destination:
            padding = -1 if padding_idx is None else padding_idx % len(weight)
            weight_grad = torch.ops.aten.embedding_dense_backward(grad, ids, len(weight), padding, False)
        return weight_grad, None, None
