"""Adding `ColumnDelta`s to a model's layers, and leaving them out of a copy."""

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from memopt_core._compat import is_left_out_of_running_ddp
from memopt_core.engine.roles import own_quantised_tensors
from memopt_core.optimizers.columns.layers import start_graph
from memopt_core.optimizers.columns.quantised.layer import CHILD, ColumnDelta, deltas_in, sides_of_layer
from memopt_core.optimizers.columns.quantised.probe import checked_rms
from memopt_core.options import OptionError

NEW_ROLES = ("task_head", "pooler")  # which the base's files may lack, so they train and are saved whole

_IS_HELD = "is_held_by_adapter"


def hold_whole(module: nn.Module) -> None:
    """Note that this module differs from the base's, even if it is frozen later."""
    setattr(module, _IS_HELD, True)


def whole_modules(model: nn.Module) -> dict[str, nn.Module]:
    """Return the modules that an adapter can hold whole: unquantised ones whose parameters are all their own."""
    return {
        name: module
        for name, module in model.named_modules()
        if [*module.parameters(recurse=False)] and not any([*child.parameters()] for child in module.children())
        if not (isinstance(module, ColumnDelta) or any(own_quantised_tensors(module)))
    }


def pretrained_models(model: nn.Module) -> list[nn.Module]:
    """Return the Transformers models that have changes. Each is saved as an adapter."""
    return [each for each in model.modules() if hasattr(type(each), "base_model_prefix") and deltas_in(each)]


def unsavable(model: nn.Module) -> set[Tensor]:
    """Return the parameters that must stay frozen, since no adapter could hold them."""
    layers = [model.get_submodule(name) for name in deltas_in(model)]
    inside: set[Tensor] = {param for module in (*pretrained_models(model), *layers) for param in module.parameters()}
    inside |= {param for each in model.modules() if any(own_quantised_tensors(each)) for param in each.parameters()}
    holders = *whole_modules(model).values(), *deltas_in(model).values()
    return inside - {param for module in holders for param in module.parameters()}


def is_held(module: nn.Module) -> bool:
    return getattr(module, _IS_HELD, False) or any(param.requires_grad for param in module.parameters())


def _activation_dtype(model: nn.Module) -> torch.dtype:
    plain = (param for param in model.parameters() if type(param) is nn.Parameter and param.is_floating_point())
    return next((param.dtype for param in plain if param.itemsize > 1), torch.float32)


def delta_dtype(model: nn.Module) -> torch.dtype:
    """Return bf16 if the model or its quantised layers compute in that. Never fp16, which a loss scaler refuses."""
    dtypes = {dtype := _activation_dtype(model), *(getattr(each, "compute_dtype", None) for each in model.modules())}
    return torch.bfloat16 if torch.bfloat16 in dtypes else torch.promote_types(dtype, torch.float32)


def _keep_trainable(layer: Any) -> None:
    """Undo and forbid the layout for inference that bitsandbytes gives a 4-bit layer when a CPU evaluates it."""
    layer.support_avx512bf16_for_cpu = False
    layer.state_dict()  # which restores the codes, but leaves unquantised scales transposed and in bf16
    if (state := getattr(layer.weight, "quant_state", None)) is not None and state.absmax.dim() == 2:
        state.absmax = state.absmax.T.flatten().float()


def _new_delta(layer: nn.Module, name: str, columns: Tensor, dtype: torch.dtype, own_dtype: torch.dtype) -> ColumnDelta:
    sides, first = sides_of_layer(layer), next(iter([*layer.parameters(), *layer.buffers()]))
    assert sides is not None
    like = torch.zeros((), dtype=dtype if any(own_quantised_tensors(layer)) else first.dtype, device=first.device)
    rms = like.float() if first.is_meta else checked_rms(layer, name, sides, like)
    return ColumnDelta(sides, columns, rms, own_dtype)


class _DdpGuard:
    def __init__(self, delta: ColumnDelta) -> None:
        self._delta = delta

    def __call__(self, model: nn.Module, args: Any) -> None:
        is_training = not torch.compiler.is_compiling() and torch.is_grad_enabled()
        if is_training and is_left_out_of_running_ddp(self._delta.weight):
            raise OptionError(
                "The model was wrapped in DDP before it had the parameters that train over its quantised layers, so "
                "the processes would drift apart. Create the optimizer first."
            )


def add_deltas(model: nn.Module, columns: Mapping[str, Tensor]) -> None:
    """Give each named layer a `ColumnDelta` for these columns. If any layer is refused, none gets one."""
    layers, dtypes = (
        {name: model.get_submodule(name) for name in columns},
        (_activation_dtype(model), delta_dtype(model)),
    )
    for module in model.modules():  # frozen ones too: saving a checkpoint would scramble them
        if hasattr(module, "support_avx512bf16_for_cpu"):
            _keep_trainable(module)
    deltas = {name: _new_delta(layer, name, columns[name], *dtypes) for name, layer in layers.items()}
    for name, layer in layers.items():
        deltas[name].add_to(layer.requires_grad_(False))
    for module in whole_modules(model).values():
        if any(param.dim() > 1 for param in module.parameters()):
            module.register_forward_hook(start_graph)
    model.register_forward_pre_hook(_DdpGuard(next(iter(deltas.values()))))


def add_saved_deltas(model: nn.Module, saved: Mapping[str, Tensor]) -> None:
    """Give a model that has none the `ColumnDelta`s that this `state_dict` has values for."""
    ending = f".{CHILD}.columns"
    columns = {key.removesuffix(ending): value for key, value in saved.items() if key.endswith(ending)}
    if columns and not deltas_in(model):
        add_deltas(model, columns)


class _SharingTensors(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return args[0] if function is Tensor.__deepcopy__ else function(*args, **kwargs or {})


def frozen_copy(model: nn.Module) -> nn.Module:
    """Return the model as it is now, for a reference. It shares every tensor that training leaves alone."""
    memo: dict[int, Any] = {id(param): param for param in model.parameters()}
    trained = [param for param in model.parameters() if param.requires_grad]
    unchanged = {id(delta.weight) for delta in deltas_in(model).values() if not delta.weight.any()}
    for param in trained:
        memo[id(param)] = nn.Parameter(param.detach()[:0] if id(param) in unchanged else param.detach().clone(), False)
    for module in whole_modules(model).values():  # batch normalisation's statistics change too
        memo |= {id(buffer): buffer.clone() for buffer in module.buffers()}
    with _SharingTensors():
        twin = copy.deepcopy(model, memo)
    for name, delta in deltas_in(twin).items():
        if not delta.weight.numel():
            setattr(twin.get_submodule(name), CHILD, None)
    return twin.eval()
