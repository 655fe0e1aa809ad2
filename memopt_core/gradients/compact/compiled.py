"""Routing under `torch.compile`, which would otherwise form every dense gradient before any is freed.

While it is traced, a layer's output is replaced by the same product with a detached weight, and the compiler drops
the first. Two custom operators, which it treats as opaque, keep the input and add the weight's gradient.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge
from torch.nn import functional

from memopt_core._compat import with_autograd
from memopt_core.gradients.columns import padded_width
from memopt_core.gradients.compact.functions import (
    factors_for,
    needs_gradient,
    next_selection,
    own_entries,
    temporary_entries,
    token_rows,
)
from memopt_core.gradients.compact.owners import parameter_at

_LINEAR, _TRANSPOSED, _EMBEDDING = range(3)
NOT_FOR_CUDA_GRAPHS = [torch.Tag.cudagraph_unsafe] if hasattr(torch.Tag, "cudagraph_unsafe") else []

_library = torch.library.Library("memopt", "DEF")
_library.define("narrow(Tensor inputs, Tensor weight, int kind, int width) -> Tensor", tags=NOT_FOR_CUDA_GRAPHS)
_library.define(
    "accumulate(Tensor grad, Tensor kept, Tensor weight, int kind, bool narrowed, int? padding) -> Tensor",
    tags=NOT_FOR_CUDA_GRAPHS,
)


def _narrow(inputs: Tensor, weight: Tensor, kind: int, width: int) -> Tensor:
    selection = next_selection(parameter_at(weight), kind == _TRANSPOSED)
    kept = None if selection is None else selection.narrowed(inputs, 0 if kind == _TRANSPOSED else 1)
    if kept is None or kept.shape[-1] != width:
        raise RuntimeError("This model was compiled for another selection. Call torch.compiler.reset().")
    return kept.contiguous()


def _accumulate(grad: Tensor, kept: Tensor, weight: Tensor, kind: int, narrowed: bool, padding: int | None) -> Tensor:
    param = parameter_at(weight)
    with with_autograd():
        node = get_gradient_edge(param).node if param.requires_grad else None
        if node is None or not needs_gradient(param, node):
            return torch.zeros((), device="cpu")
        own = own_entries(param, node, weight.shape)
        entries = own or temporary_entries(param, node, None)
        selection = entries.selection
        if kind == _EMBEDDING:
            selection.add_embedding(entries.values, kept.reshape(-1), token_rows(grad.detach()), padding)
        else:
            pair = factors_for(selection, kept, grad, kind == _TRANSPOSED, selection if narrowed else None)
            selection.add_product(entries.values, *pair)
        if own is None:  # so that the user's hooks see it
            torch.autograd.backward(param, entries.dense())
    return torch.zeros((), device="cpu")


_library.impl("narrow", _narrow, "CompositeExplicitAutograd")
_library.impl("accumulate", _accumulate, "CompositeExplicitAutograd")
torch.library.register_fake("memopt::narrow", lambda x, weight, kind, width: x.new_empty((*x.shape[:-1], width)))
torch.library.register_fake(
    "memopt::accumulate", lambda grad, *_: grad.new_empty((), dtype=torch.float32, device="cpu")
)


class _Tap(torch.autograd.Function):
    """Adds the weight's gradient. `anchor` takes the operator's result, or the compiler would drop the operator."""

    @staticmethod
    def forward(
        context: Any,
        output: Tensor,
        weight: Tensor,
        anchor: Tensor,
        kept: Tensor,
        kind: int,
        narrowed: bool,
        padding: int | None,
    ) -> Tensor:
        context.save_for_backward(weight, kept)
        context.how = kind, narrowed, padding
        return output.clone()

    @staticmethod
    def backward(context: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        weight, kept = context.saved_tensors
        return grad, None, torch.ops.memopt.accumulate(grad, kept, weight, *context.how), None, None, None, None


class CompiledRoute:
    """A forward hook that does nothing outside the compiler, or once it is removed or copied."""

    def __init__(self, kind: int | None = None, kept_inputs: int | None = None) -> None:
        self.kind, self.kept_inputs = kind, kept_inputs
        self.anchor = torch.zeros((), dtype=torch.float32, device="cpu", requires_grad=True)

    @classmethod
    def of(cls, module: nn.Module, kept_inputs: int | None) -> "CompiledRoute | None":
        """Return a route for a layer whose `forward` is known to be its product and no more."""
        forward = getattr(module.forward, "__func__", None)
        if forward is nn.Embedding.forward:
            is_plain = not (module.max_norm or module.scale_grad_by_freq or module.sparse)
            return cls(_EMBEDDING) if is_plain else None
        if forward is nn.Linear.forward:
            return cls(_LINEAR, kept_inputs)
        is_gpt2s = forward and (forward.__module__, forward.__qualname__) == (
            "transformers.pytorch_utils",
            "Conv1D.forward",
        )
        return cls(_TRANSPOSED, kept_inputs) if is_gpt2s else None

    def remove(self) -> None:
        self.kind = None

    def __reduce__(self) -> tuple[Any, ...]:
        return CompiledRoute, ()

    def __call__(self, module: Any, args: tuple[Any, ...], output: Tensor) -> Tensor | None:
        if not torch.compiler.is_compiling() or self.kind is None:
            return None
        weight = module.weight
        if not (torch.is_grad_enabled() and args and isinstance(weight, nn.Parameter) and weight.requires_grad):
            return None
        inputs, frozen, padding = args[0], weight.detach(), None
        if self.kind == _EMBEDDING:
            output, kept, padding = functional.embedding(inputs, frozen), inputs, module.padding_idx
        else:
            output = functional.linear(inputs, frozen.T if self.kind == _TRANSPOSED else frozen, module.bias)
            kept = inputs.detach().to(output.dtype)
            if self.kept_inputs is not None:
                kept = torch.ops.memopt.narrow(kept, frozen, self.kind, padded_width(self.kept_inputs, kept.dtype))
        tapped: Tensor = _Tap.apply(output, weight, self.anchor, kept, self.kind, self.kept_inputs is not None, padding)
        return tapped
