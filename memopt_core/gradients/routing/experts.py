"""Routing stacked experts, which a mixture-of-experts layer keeps as one parameter and reads directly.

During the layer's forward pass its attribute is a marked alias of the parameter. Picking one expert or transposing
keeps the mark. A product with a marked tensor runs with a detached weight, and a tap on its output adds the weight's
gradient. Any other use takes autograd's ordinary way.
"""

from collections.abc import Container
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from memopt_core._compat import subclasses_as_plain_tensors
from memopt_core.gradients.hooks import HookSet
from memopt_core.gradients.routing.compiled import is_compiling_for_training, warn_of_dense
from memopt_core.gradients.routing.functions import (
    WHOLE_GRADIENT,
    factors_for,
    may_route,
    needs_gradient,
    next_selection,
    own_entries,
    router_of,
    temporary_entries,
)

_TRANSPOSES = {"t", "T", "mT"}
_PRODUCTS = {"matmul", "__matmul__", "mm", "bmm"}
_GROUPED = {"grouped_mm", "grouped_mm_fallback"}  # the second is Transformers', for devices that lack the first


class _Route(NamedTuple):
    param: Tensor
    expert: int | None = None  # None for the whole stack
    flipped: bool = False  # whether its last two dimensions have been swapped


class _Tap(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any,
        weight: Tensor,
        output: Tensor,
        inputs: Tensor,
        ends: Tensor | None,
        route: _Route,
        transposed: bool,
    ) -> Tensor:
        narrowing = context.narrowing = next_selection(weight, transposed)
        context.save_for_backward(narrowing.narrowed(inputs, 0 if transposed else 1) if narrowing else inputs, ends)
        context.route, context.transposed, context.shape = route, transposed, weight.shape
        return output.detach()

    @staticmethod
    def backward(context: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (kept, ends), (weight, expert, _), node = context.saved_tensors, context.route, context.next_functions[0][0]
        if torch.is_grad_enabled():
            raise RuntimeError(WHOLE_GRADIENT.format("stacked experts"))
        if not needs_gradient(weight, node):
            return None, grad, None, None, None, None
        own = own_entries(weight, node, context.shape)
        entries = own or temporary_entries(weight, node, context.narrowing)
        selection, rows = entries.selection, weight.shape[1]
        left, right = factors_for(selection, kept, grad, context.transposed, context.narrowing)
        if ends is not None:
            selection.add_grouped_product(entries.values, left, right, ends)
        elif expert is not None:
            selection.add_product(entries.values, left, right, expert * rows)
        else:  # as many tokens for each
            for index, pair in enumerate(zip(left.chunk(len(weight)), right.chunk(len(weight)), strict=True)):
                selection.add_product(entries.values, pair[0], pair[1], index * rows)
        return None if own else entries.dense(), grad, None, None, None, None


def _name(function: Any) -> str:
    name: str = getattr(function, "__name__", "")
    return function.__self__.__name__ if name == "__get__" else name.lstrip("_") if "grouped" in name else name


def _followed(name: str, route: _Route, before: Tensor, args: Any, result: Any) -> _Route | None:
    if result is before:
        return route
    last_two = name in ("transpose", "swapaxes") and len(args) == 3 and {args[1] % before.dim(), args[2] % before.dim()}
    if last_two == {before.dim() - 2, before.dim() - 1} or name == "mT" or (name in _TRANSPOSES and before.dim() == 2):
        return route._replace(flipped=not route.flipped)
    if name == "__getitem__" and route.expert is None and isinstance(args[1], int | Tensor) and result.dim() == 2:
        is_number = isinstance(args[1], int) or args[1].dim() == 0
        return route._replace(expert=int(args[1]) % len(before)) if is_number else None
    return None


class _Marked(Tensor):
    route: _Route

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, _name(function)
        with subclasses_as_plain_tensors():
            if len(args) > 1 and type(args[1]) is cls and type(args[0]) is Tensor and torch.is_grad_enabled():
                routed = _product(function, name, args, kwargs)
                if routed is not None:
                    return routed
            if name == "__set__":  # such as `.data`
                return function(args[0].route.param, *args[1:])
            result = function(*args, **kwargs)
            if args and type(args[0]) is cls and isinstance(result, Tensor):
                return _marked(result, _followed(name, args[0].route, args[0], args, result))
            return result


def _marked(tensor: Tensor, route: _Route | None) -> Tensor:
    if route is None or type(tensor) is _Marked:
        return tensor
    marked = tensor.as_subclass(_Marked)
    marked.route = route
    return marked


class _Before(torch.autograd.Function):
    """Holds back the weight's hooks, which may step it, until the input's gradient has read the weight."""

    @staticmethod
    def forward(context: Any, inputs: Tensor, weight: Tensor) -> Tensor:
        return inputs.view_as(inputs)

    @staticmethod
    def backward(context: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None


def _product(function: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
    (inputs, weight, *rest), ends = args, kwargs.get("offs")
    route: _Route = weight.route
    is_grouped = name in _GROUPED and ends is not None and inputs.dim() == 2 and kwargs.get("bias") is None
    is_batched = name in _PRODUCTS and inputs.dim() == 3 and len(inputs) == len(weight)
    is_single = route.expert is not None and (name in _PRODUCTS or function is functional.linear)
    if not (is_single or (route.expert is None and (is_grouped or is_batched))) or not inputs.numel():
        return None
    inputs = _Before.apply(inputs, route.param) if inputs.requires_grad else inputs
    output = function(inputs, weight.detach().as_subclass(Tensor), *rest, **kwargs)
    transposed = route.flipped == (function is functional.linear)
    return _Tap.apply(route.param, output, inputs.detach().to(output.dtype), ends, route, transposed)


def _mark_weights(module: nn.Module, args: Any) -> None:
    if is_compiling_for_training() and any(param.requires_grad for param in module.parameters(recurse=False)):
        warn_of_dense("stacked experts")
    if not may_route():
        return
    for name, param in module.named_parameters(recurse=False):
        if router_of(param, dimensions=3):
            vars(module)[name] = _marked(param, _Route(param))


def _unmark_weights(module: nn.Module, args: Any, output: Any) -> None:
    if not torch.compiler.is_compiling():
        for name in [name for name, value in vars(module).items() if type(value) is _Marked]:
            del vars(module)[name]


def holds_experts(module: nn.Module) -> bool:
    return "Expert" in type(module).__name__ or "MoE" in type(module).__name__


def route_experts(model: nn.Module, watched: Container[Any], hooks: HookSet) -> None:
    for module in filter(holds_experts, model.modules()):
        if any(param.dim() == 3 and param in watched for param in module.parameters(recurse=False)):
            hooks.add(module.register_forward_pre_hook(_mark_weights))
            hooks.add(module.register_forward_hook(_unmark_weights, always_call=True))
