"""Linear and embedding operations whose weight gradient goes straight to a compact buffer."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from memopt_core.compact.buffers import CompactGradient, owner_of
from memopt_core.compact.factors import multiply_again, witness
from memopt_core.compact.products import add_embedding, add_product


def _destination(context: Any, weight: Tensor) -> CompactGradient | bool:
    """The buffer that this pass adds to. Otherwise, whether the pass wants an ordinary gradient."""
    try:
        if not torch._C._will_engine_execute_node(context.next_functions[0][0]):
            return False
    except RuntimeError:  # torch's way of saying that `autograd.grad` was asked for this very weight
        return True
    owner = owner_of(weight)
    return True if owner is None else owner.buffer(weight)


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
        inputs = saved[0] if len(saved) == 1 else multiply_again(saved[0], saved[1], saved[2], context.input_shape)
        grad_rows = _token_rows(grad)
        weight_grad = input_grad = bias_grad = None
        if context.needs_input_grad[1]:
            matrix = weight.to(grad.dtype)  # cast again, so that no half copy of the model waits for this pass
            input_grad = (grad_rows @ (matrix.T if context.transposed else matrix)).view(inputs.shape)
        if context.needs_input_grad[2]:
            bias_grad = grad_rows.sum(0)
        left, right = (_token_rows(inputs), grad_rows) if context.transposed else (grad_rows, _token_rows(inputs))
        destination = _destination(context, context.weight)
        if isinstance(destination, CompactGradient):
            values, selection, kernels = destination
            add_product(kernels, values, left.detach(), right.detach(), selection)
        elif destination:
            weight_grad = left.T @ right
        return weight_grad, input_grad, bias_grad, None, None


class Embedding(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, weight: Tensor, ids: Tensor, padding_idx: int | None) -> Tensor:
        context.save_for_backward(ids)
        context.weight, context.padding_idx = weight, padding_idx
        return functional.embedding(ids, weight, padding_idx).detach()

    @staticmethod
    def backward(context: Any, grad: Tensor) -> tuple[Tensor | None, None, None]:
        (ids,), weight, padding_idx = context.saved_tensors, context.weight, context.padding_idx
        weight_grad = None
        destination = _destination(context, weight)
        if isinstance(destination, CompactGradient):
            values, selection, kernels = destination
            add_embedding(kernels, values, ids.reshape(-1), _token_rows(grad.detach()), padding_idx, selection)
        elif destination:
            padding = -1 if padding_idx is None else padding_idx % len(weight)
            weight_grad = torch.ops.aten.embedding_dense_backward(grad, ids, len(weight), padding, False)
        return weight_grad, None, None
