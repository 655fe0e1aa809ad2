"""Routing under `torch.compile`, which would otherwise form every dense gradient before any is freed.

While it is traced, a layer's output is replaced by the same product with a detached weight, and the compiler drops
the first. Two custom operators, which it treats as opaque, keep the input and add the weight's gradient. A layer
whose output may be anything else is left alone.
"""

import functools
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge
from torch.nn import functional

from memopt_core._compat import (
    accumulates_into,
    accumulation_hooks,
    class_name,
    functorch_is_active,
    gradient_hooks,
    is_first_forward_hook,
    may_create_graph,
    own_parameter,
    products_are_patched,
    runs_while_compiling,
    with_autograd,
)
from memopt_core._logs import logger
from memopt_core.distributed.averaging import rank
from memopt_core.gradients.columns import padded_width
from memopt_core.gradients.owners import GradientOwner, owner_of, parameter_at
from memopt_core.gradients.routing.functions import (
    WHOLE_GRADIENT,
    factors_for,
    needs_gradient,
    next_selection,
    token_rows,
)

_LINEAR, _TRANSPOSED, _EMBEDDING = range(3)
_PLAIN_HOMES = (
    "torch.nn.modules.linear",
    "torch.nn.modules.sparse",
    "transformers.pytorch_utils",
    f"{__package__}.layers",
)
NOT_FOR_CUDA_GRAPHS = [torch.Tag.cudagraph_unsafe] if hasattr(torch.Tag, "cudagraph_unsafe") else []

_library = torch.library.Library("memopt", "DEF")
_library.define("narrow(Tensor inputs, Tensor weight, int kind, int width) -> Tensor", tags=NOT_FOR_CUDA_GRAPHS)
_library.define(
    "accumulate(Tensor grad, Tensor kept, Tensor weight, Tensor unique, int kind, bool narrowed, int? pad) -> Tensor",
    tags=NOT_FOR_CUDA_GRAPHS,
)


def _parameter(weight: Tensor) -> tuple[Tensor, GradientOwner]:
    if (param := parameter_at(weight)) is None or (store := owner_of(param)) is None:
        raise RuntimeError("This compiled model ran on weights that its optimizer lacks. Set compact_grads=False.")
    return param, store


def _narrow(inputs: Tensor, weight: Tensor, kind: int, width: int) -> Tensor:
    selection = next_selection(_parameter(weight)[0], kind == _TRANSPOSED)
    kept = None if selection is None else selection.narrowed(inputs, 0 if kind == _TRANSPOSED else 1)
    if kept is None or kept.shape[-1] != width:
        raise RuntimeError("This model was compiled for another selection. Call torch.compiler.reset().")
    return kept.contiguous()


def _is_wanted(param: Tensor, store: GradientOwner) -> bool:
    """Whether the running pass adds to this weight's `.grad`. A pass that needs the whole gradient is refused."""
    with with_autograd():
        node = get_gradient_edge(param).node if param.requires_grad else None
    if node is None:
        return False
    is_needed, label = needs_gradient(param, node), store.label(param)
    # The graph of an input's gradient would not lead to the weight.
    if accumulates_into(node) is None or (not is_needed and may_create_graph()):
        raise RuntimeError(WHOLE_GRADIENT.format(label))
    if not is_needed:
        return False
    if not store.can_bypass_autograd(param, node):
        raise RuntimeError(
            f"{label} has a hook that the compiled forward pass could not see. Add it to the parameter itself, before "
            "that pass, or set compact_grads=False."
        )
    return True


def _accumulate(
    grad: Tensor, kept: Tensor, weight: Tensor, unique: Tensor, kind: int, narrowed: bool, padding: int | None
) -> Tensor:
    param, store = _parameter(weight)
    if _is_wanted(param, store):
        with store.accumulating(param) as entries:
            selection = entries.selection
            if kind == _EMBEDDING:
                selection.add_embedding(entries.values, kept.reshape(-1), token_rows(grad.detach()), padding)
            else:
                pair = factors_for(selection, kept, grad, kind == _TRANSPOSED, selection if narrowed else None)
                selection.add_product(entries.values, *pair)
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
        unique = torch.empty(0, device="cpu")  # equal calls are merged, but no two results of `empty` count as equal
        anchored = torch.ops.memopt.accumulate(grad, kept, weight, unique, *context.how)
        return grad, None, anchored, None, None, None, None


def is_compiling_for_training() -> bool:
    """Whether `torch.compile` is tracing a pass with gradients. An exported program must run without memopt."""
    if not torch.compiler.is_compiling():
        return False
    return torch.is_grad_enabled() and not (hasattr(torch.compiler, "is_exporting") and torch.compiler.is_exporting())


@functools.cache
def _warn_once(cause: str) -> None:
    if rank() == 0:
        logger.warning(
            f"Under torch.compile, the dense gradient is formed for {cause}, and held until the compiled backward pass "
            "ends. To save that memory, compile each block by itself or leave those layers out."
        )


@runs_while_compiling
def warn_of_dense(cause: str) -> None:
    _warn_once(cause)


def home_of(function: Any) -> str | None:
    """Return the module that a function was written in. Unlike `__module__`, a wrapper does not copy it."""
    home: str | None = getattr(function, "__globals__", {}).get("__name__")
    return home


def _plain_forward(module: nn.Module) -> Any:
    """Return the `forward` of this layer's kind, if no one has replaced it."""
    layer: Any = next((each for each in (nn.Linear, nn.Embedding) if isinstance(module, each)), type(module))
    return layer.forward if home_of(layer.forward) in _PLAIN_HOMES else None


class CompiledRoute:
    """Replaces a layer's output, as a forward hook does. Outside the compiler, removed or copied, it does nothing."""

    def __init__(self, module: nn.Module | None = None, kept_inputs: int | None = None) -> None:
        self.kind: int | None = None
        if module is not None:
            is_transposed, weight = class_name(module) == "Conv1D", own_parameter(module, "weight")
            assert weight is not None
            self.kind = _EMBEDDING if isinstance(module, nn.Embedding) else _TRANSPOSED if is_transposed else _LINEAR
            self.kept_inputs = None if self.kind == _EMBEDDING else kept_inputs
            self.forward = _plain_forward(module)
            self.hooks = gradient_hooks(weight), accumulation_hooks(weight)  # the compiler cannot ask a tensor
            self.anchor = torch.zeros((), dtype=torch.float32, device="cpu", requires_grad=True)

    def remove(self) -> None:
        self.kind = None

    def __reduce__(self) -> tuple[Any, ...]:
        return CompiledRoute, ()

    def _obstacle(self, module: Any, args: tuple[Any, ...], is_hook: bool) -> str | None:
        """Return why the output may not be replaced. The compiler traces again when any of this changes."""
        if is_hook and ("forward" in module.__dict__ or type(module).forward is not self.forward):
            return "layers whose `forward` is patched or overridden"
        if is_hook and not is_first_forward_hook(module, self):
            return "layers with a global or prepended forward hook"
        if functorch_is_active() or products_are_patched():
            return "layers under torch.func, a torch function mode, or a patched F.linear"
        if len(self.hooks[0]) > 1 or len(self.hooks[1]) > 1:
            return "weights with gradient hooks"
        if self.kind == _EMBEDDING and (module.max_norm or module.scale_grad_by_freq or module.sparse):
            return "embeddings with max_norm, scale_grad_by_freq or sparse"
        return None if args else "layers that are called with keywords"

    def __call__(self, module: Any, args: tuple[Any, ...], output: Tensor, is_hook: bool = True) -> Tensor:
        if not is_compiling_for_training() or self.kind is None:
            return output
        weight = module.weight
        if not (isinstance(weight, nn.Parameter) and weight.requires_grad):
            return output
        if (cause := self._obstacle(module, args, is_hook)) is not None:
            warn_of_dense(cause)
            return output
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
