"""Routing a layer's product through `functions`, without changing its class.

`nn.Linear` gets a `forward` that knows the routed layers. Any other `forward` may do anything, so a pre-hook marks the
layer's input. When the marked tensor meets a watched weight in `linear`, `addmm` or `embedding`, ours runs instead. Any
other use drops the mark and takes autograd's ordinary way, which ends in the same buffer.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.jit import is_scripting  # type: ignore[attr-defined]
from torch.nn import functional
from torch.overrides import has_torch_function_unary

from memopt_core._compat import (
    PLAIN_LINEAR,
    class_name,
    own_parameter,
    own_weight_and_bias,
    subclasses_as_plain_tensors,
)
from memopt_core._overrides import Overrides
from memopt_core.gradients.hooks import HookSet
from memopt_core.gradients.owners import owner_of
from memopt_core.gradients.routing.compiled import CompiledRoute, home_of
from memopt_core.gradients.routing.functions import Embedding, linear, may_route, router_of
from memopt_core.gradients.selection import Selector
from memopt_core.state.member import Member

# What `Conv1D` and `device_map` do to an input before its product.
_KEEP_MARK = {Tensor.view, Tensor.reshape, Tensor.contiguous, Tensor.to}


@functools.cache
def _device_type(device: torch.device) -> str:
    return device.type  # which builds its text anew each time


def _product(inputs: Tensor, weight: Tensor, bias: Tensor | None, transposed: bool) -> Any:
    if (store := router_of(weight)) is None or (bias is not None and bias.dim() != 1):
        return None
    device, given = _device_type(weight.device), inputs
    if torch.is_autocast_enabled(device) and torch.float64 not in (weight.dtype, inputs.dtype):
        dtype = torch.get_autocast_dtype(device)
        inputs, bias = inputs if inputs.dtype is dtype else inputs.to(dtype), None if bias is None else bias.to(dtype)
    elif inputs.dtype is not weight.dtype:
        return None
    return linear(store, weight, inputs, bias, transposed, given)


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
    return _product(input, weight, bias, transposed=False)


def _addmm(bias: Tensor, input: Tensor, weight: Tensor, **scaling: Any) -> Any:
    return None if scaling else _product(input, weight, bias, transposed=True)


def _embedding(input: Tensor, weight: Tensor, padding_idx: int | None = None, **extras: Any) -> Any:
    unusual = any(extras.get(name) for name in ("max_norm", "scale_grad_by_freq", "sparse"))
    return (
        Embedding.apply(weight, input.as_subclass(Tensor), padding_idx) if router_of(weight) and not unusual else None
    )


_ROUTES: dict[Any, Callable[..., Any]] = {
    functional.linear: _linear,
    torch.addmm: _addmm,
    functional.embedding: _embedding,
}


class _Marked(Tensor):
    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with subclasses_as_plain_tensors():
            if function in _ROUTES and (result := _ROUTES[function](*args, **kwargs)) is not None:
                return result
            result = function(*args, **kwargs)
            if type(result) in (Tensor, cls):
                return result.as_subclass(cls if function in _KEEP_MARK else Tensor)
            return result


def _mark_input(module: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...] | None:
    if not may_route() or not args:
        return None
    inputs, weight = args[0], cast(Tensor, own_parameter(module, "weight"))
    ordinary = type(inputs) is Tensor and inputs.layout == torch.strided and not inputs.is_nested
    if not ordinary or owner_of(weight) is None or not weight.requires_grad:
        return None
    return inputs.as_subclass(_Marked), *args[1:]


def _routed_forward(layer: nn.Linear, input: Tensor) -> Tensor:
    if not may_route():
        output: Tensor = functional.linear(input, layer.weight, layer.bias)
        return cast(Tensor, layer._compiled_route(layer, (input,), output, is_hook=False))  # type: ignore[operator]
    weight, bias = own_weight_and_bias(layer)
    is_plain = weight is not None and functional.linear is PLAIN_LINEAR and not has_torch_function_unary(input)
    if is_plain and input.layout is torch.strided and not input.is_nested:
        routed: Tensor | None = _product(input, weight, bias, transposed=False)
        return functional.linear(input, weight, bias) if routed is None else routed
    (marked,) = _mark_input(layer, (input,)) or (input,)
    return functional.linear(marked, layer.weight, layer.bias)


def forward(self: nn.Linear, input: Tensor) -> Tensor:
    """Do what `nn.Linear.forward` does, for any layer. Routing one here takes the host half as long as by hooks.

    It belongs to the class, since a layer's own `forward` would stay bound to that layer in a shallow copy.
    """
    if not is_scripting():  # noqa: SIM102 (TorchScript leaves out a branch only in this form)
        if "_compiled_route" in self.__dict__:
            return _routed_forward(self, input)
    return functional.linear(input, self.weight, self.bias)


@functools.cache
def _replace_linear_forward() -> None:
    if home_of(nn.Linear.forward) == nn.Linear.__module__:  # otherwise someone else has
        Overrides().set(nn.Linear, "forward", forward)


def route_layers(model: nn.Module, members: Mapping[Any, Member[Any]], selector: Selector[Any], hooks: HookSet) -> None:
    _replace_linear_forward()
    for module in model.modules():
        transposed = class_name(module) == "Conv1D"
        member = members.get(own_parameter(module, "weight"))
        if member is None or not (transposed or isinstance(module, nn.Linear | nn.Embedding)):
            continue
        hooks.add(route := CompiledRoute(module, selector.kept_inputs(member, 0 if transposed else 1)))
        if getattr(module.forward, "__func__", None) is forward:
            hooks.add(Overrides().set(module, "_compiled_route", route))
        else:
            hooks.add(module.register_forward_pre_hook(_mark_input))
            hooks.add(module.register_forward_hook(route, prepend=True))
