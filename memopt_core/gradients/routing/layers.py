"""Routing a layer's product through `functions`, without changing its class or its `forward`.

A pre-hook marks the layer's input. When the marked tensor meets a watched weight in `linear`, `addmm` or
`embedding`, ours runs instead. Any other use drops the mark and takes autograd's ordinary way, which
ends in the same buffer.
"""

from collections.abc import Callable, Mapping
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn import functional

from memopt_core._compat import class_name, own_parameter, subclasses_as_plain_tensors
from memopt_core.gradients.hooks import HookSet
from memopt_core.gradients.owners import owner_of
from memopt_core.gradients.routing.compiled import CompiledRoute
from memopt_core.gradients.routing.functions import Embedding, is_routed, linear, may_route
from memopt_core.gradients.selection import Selector
from memopt_core.state.member import Member

# What `Conv1D` and `device_map` do to an input before its product.
_KEEP_MARK = {Tensor.view, Tensor.reshape, Tensor.contiguous, Tensor.to}


def _product(inputs: Tensor, weight: Tensor, bias: Tensor | None, transposed: bool) -> Any:
    device, given = weight.device.type, inputs
    if torch.is_autocast_enabled(device) and torch.float64 not in (weight.dtype, inputs.dtype):
        dtype = torch.get_autocast_dtype(device)
        inputs, bias = inputs.to(dtype), None if bias is None else bias.to(dtype)
    elif inputs.dtype != weight.dtype:
        return None
    if bias is not None and bias.dim() != 1:
        return None
    return linear(weight, inputs, bias, transposed, given)


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
    return _product(input, weight, bias, transposed=False) if is_routed(weight) else None


def _addmm(bias: Tensor, input: Tensor, weight: Tensor, **scaling: Any) -> Any:
    return _product(input, weight, bias, transposed=True) if is_routed(weight) and not scaling else None


def _embedding(input: Tensor, weight: Tensor, padding_idx: int | None = None, **extras: Any) -> Any:
    unusual = any(extras.get(name) for name in ("max_norm", "scale_grad_by_freq", "sparse"))
    return Embedding.apply(weight, input, padding_idx) if is_routed(weight) and not unusual else None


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
            if function in _ROUTES:
                plain = [value.as_subclass(Tensor) if type(value) is cls else value for value in args]
                if (result := _ROUTES[function](*plain, **kwargs)) is not None:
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


def route_layers(model: nn.Module, members: Mapping[Any, Member[Any]], selector: Selector[Any], hooks: HookSet) -> None:
    for module in model.modules():
        transposed = class_name(module) == "Conv1D"
        member = members.get(own_parameter(module, "weight"))
        if member is not None and (transposed or isinstance(module, nn.Linear | nn.Embedding)):
            hooks.add(module.register_forward_pre_hook(_mark_input))
            route = CompiledRoute(module, selector.kept_inputs(member, 0 if transposed else 1))
            hooks.add(module.register_forward_hook(route, prepend=True))
            hooks.add(route)
