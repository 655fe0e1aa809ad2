"""The overlay: a trainable tensor beside a quantised layer, whose product is added to that layer's output."""

import copy
import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from memopt_core._compat import is_left_out_of_running_ddp, may_recompute
from memopt_core.engine.roles import own_quantised_tensors
from memopt_core.optimizers.columns.layers import start_graph
from memopt_core.options import OptionError

CHILD = "column_delta"  # the name under which a layer holds its overlay. Saved models have it

_PROBES = 64
_TOLERANCE = 0.25  # a quantiser may round its input too
_REMEDY = "Use a weight-only quantiser that can be trained through, such as bitsandbytes' NF4."


class Overlay(nn.Module):
    """Computes `x[..., columns] @ weight.T`, where `weight` starts at zero. `rms` is that of the layer's weights."""

    columns: Tensor
    rms: Tensor

    def __init__(self, sides: tuple[int, int], columns: Tensor, rms: Tensor, dtype: torch.dtype) -> None:
        super().__init__()
        outputs, self.width = sides
        self.weight = nn.Parameter(torch.zeros(outputs, len(columns), dtype=dtype, device=rms.device))
        self.register_buffer("columns", columns.to(rms.device))
        self.register_buffer("rms", rms, persistent=False)  # a buffer, so that DDP gives every rank the first one's
        self.early: list[Tensor] = []  # a result that waits for the layer's. Setting a module's attribute is slow

    def extra_repr(self) -> str:
        return f"{len(self.columns)} of {self.width} columns"

    def forward(self, inputs: Tensor) -> Tensor:
        columns, weight, rows = self.columns, self.weight, inputs.reshape(-1, self.width)
        kept = (rows if rows.device == columns.device else rows.to(columns.device)).index_select(1, columns)
        return functional.linear(kept if kept.dtype is weight.dtype else kept.to(weight.dtype), weight)

    def add_to(self, layer: nn.Module) -> None:
        layer.add_module(CHILD, self)
        layer.register_forward_pre_hook(_compute_early, with_kwargs=True)
        layer.register_forward_hook(_add_change, with_kwargs=True, prepend=True, always_call=True)
        layer.register_load_state_dict_pre_hook(_skip_scales)


def _compute_early(layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """Under checkpointing, run the overlay before its layer, so that recomputing can skip a block's last layer."""
    if not torch.compiler.is_compiling() and (overlay := getattr(layer, CHILD)) is not None:
        is_recomputed = torch.is_grad_enabled() and may_recompute()
        overlay.early[:] = [overlay.forward((*args, *kwargs.values())[0])] if is_recomputed else []


def _add_change(layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any], output: Tensor | None) -> Tensor | None:
    if (overlay := getattr(layer, CHILD)) is None:
        return output
    early = overlay.early.pop() if overlay.early else None
    if output is None:  # recomputing has stopped inside the layer, and nothing may keep its graph alive
        return None
    change: Tensor = overlay.forward((*args, *kwargs.values())[0]) if early is None else early
    total = output + (change if change.device == output.device else change.to(output.device)).view_as(output)
    return total if total.dtype is output.dtype else total.to(output.dtype)


def _skip_scales(layer: nn.Module, saved: dict[str, Any], prefix: str, *others: Any) -> None:
    """Compare the saved scales of a weight and drop them, since bitsandbytes saves them but cannot load them."""
    own, errors = layer.state_dict(prefix=prefix), others[-1]
    loadable = {prefix + name for name, _ in (*layer.named_parameters(), *layer.named_buffers())}
    for key in (own.keys() & saved.keys()) - loadable:
        if not torch.equal(saved.pop(key).cpu(), own[key].cpu()):
            errors.append(f"{key} differs from the model's. Load and quantise the base as in the run that saved it.")
            saved.pop(f"{prefix}weight", None)


def overlays_in(model: nn.Module) -> dict[str, Overlay]:
    """Return each overlay by its layer's name."""
    return {name.rpartition(".")[0]: each for name, each in model.named_modules() if isinstance(each, Overlay)}


def sides_of_layer(layer: Any) -> tuple[int, int] | None:
    """Return a linear layer's numbers of outputs and inputs, or None for any other module."""
    for names in (("out_features", "in_features"), ("outfeatures", "infeatures"), ("nf", "nx")):
        if all(isinstance(getattr(layer, name, None), int) for name in names):
            return getattr(layer, names[0]), getattr(layer, names[1])
    return None


def whole_modules(model: nn.Module) -> dict[str, nn.Module]:
    """Return the modules that an adapter can hold whole: unquantised ones with parameters, but none in a child."""
    return {
        name: module
        for name, module in model.named_modules()
        if [*module.parameters(recurse=False)] and not any([*child.parameters()] for child in module.children())
        if not (isinstance(module, Overlay) or any(own_quantised_tensors(module)))
    }


def _activation_dtype(model: nn.Module) -> torch.dtype:
    plain = (param for param in model.parameters() if type(param) is nn.Parameter and param.is_floating_point())
    return next((param.dtype for param in plain if param.itemsize > 1), torch.float32)


def overlay_dtype(model: nn.Module) -> torch.dtype:
    """Return bf16 if the model or its quantised layers compute in that. Never fp16, which a loss scaler refuses."""
    dtypes = {dtype := _activation_dtype(model), *(getattr(each, "compute_dtype", None) for each in model.modules())}
    return torch.bfloat16 if torch.bfloat16 in dtypes else torch.promote_types(dtype, torch.float32)


def _keep_trainable(layer: Any) -> None:
    """Undo and forbid the layout for inference that bitsandbytes gives a 4-bit layer when a CPU evaluates it."""
    layer.support_avx512bf16_for_cpu = False
    layer.state_dict()  # which restores the codes, but leaves unquantised scales transposed and in bf16
    if (state := getattr(layer.weight, "quant_state", None)) is not None and state.absmax.dim() == 2:
        state.absmax = state.absmax.T.flatten().float()


def _checked_rms(layer: nn.Module, name: str, sides: tuple[int, int], like: Tensor) -> Tensor:
    """Estimate the RMS of a layer's weights, by calling it on random signs of the dtype and device of `like`.

    This also checks its backward pass: the gradient for half of the inputs must predict its output for the other half.
    """
    bits = torch.randint(2, (2 * _PROBES + 1, sides[1]), generator=torch.Generator().manual_seed(0), device="cpu")
    signs = (2 * bits - 1).to(like)
    signs[0] = 0  # which gives the bias
    refusal = f"{name} ({type(layer).__name__}) passes {{}} to its input, so the layers before it could not train. "
    try:
        with torch.enable_grad():
            outputs = layer(signs.requires_grad_()).float()
            first, second = (outputs[1:] - outputs[:1].detach()).chunk(2)
            (grad,) = torch.autograd.grad(first, signs, second.detach())
    except (RuntimeError, AssertionError) as error:
        raise OptionError(f"{refusal.format('no gradient')}{_REMEDY} The error was: {error}") from error
    squares: Tensor = second.detach().square().sum()
    predicted = (grad[1 : _PROBES + 1].float() * signs[_PROBES + 1 :].detach()).sum()
    if not math.isclose(float(squares), float(predicted), rel_tol=_TOLERANCE):
        raise OptionError(refusal.format("a wrong gradient") + _REMEDY)
    return (squares / (_PROBES * math.prod(sides))).sqrt()


def _new_overlay(layer: nn.Module, name: str, columns: Tensor, dtype: torch.dtype, own_dtype: torch.dtype) -> Overlay:
    sides, first = sides_of_layer(layer), next(iter([*layer.parameters(), *layer.buffers()]))
    assert sides is not None
    like = torch.zeros((), dtype=dtype if any(own_quantised_tensors(layer)) else first.dtype, device=first.device)
    rms = like.float() if first.is_meta else _checked_rms(layer, name, sides, like)
    return Overlay(sides, columns, rms, own_dtype)


class _DdpGuard:
    def __init__(self, overlay: Overlay) -> None:
        self._overlay = overlay

    def __call__(self, model: nn.Module, args: Any) -> None:
        is_training = not torch.compiler.is_compiling() and torch.is_grad_enabled()
        if is_training and is_left_out_of_running_ddp(self._overlay.weight):
            raise OptionError(
                "The model was wrapped in DDP before it had the parameters that train over its quantised layers, so "
                "the processes would drift apart. Create the optimizer first."
            )


def add_overlays(model: nn.Module, columns: Mapping[str, Tensor]) -> None:
    """Give each named layer an overlay for these columns. If any layer is refused, none gets one."""
    layers = {name: model.get_submodule(name) for name in columns}
    dtypes = _activation_dtype(model), overlay_dtype(model)
    for module in model.modules():  # frozen ones too: saving a checkpoint would scramble them
        if hasattr(module, "support_avx512bf16_for_cpu"):
            _keep_trainable(module)
    overlays = {name: _new_overlay(layer, name, columns[name], *dtypes) for name, layer in layers.items()}
    for name, layer in layers.items():
        overlays[name].add_to(layer.requires_grad_(False))
    for module in whole_modules(model).values():
        if any(param.dim() > 1 for param in module.parameters()):
            module.register_forward_hook(start_graph)
    model.register_forward_pre_hook(_DdpGuard(next(iter(overlays.values()))))


def add_saved_overlays(model: nn.Module, saved: Mapping[str, Tensor]) -> None:
    """Add the overlays that a `state_dict` holds, unless the model has overlays already."""
    ending = f".{CHILD}.columns"
    columns = {key.removesuffix(ending): value for key, value in saved.items() if key.endswith(ending)}
    if columns and not overlays_in(model):
        add_overlays(model, columns)


class _SharingTensors(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return args[0] if function is Tensor.__deepcopy__ else function(*args, **kwargs or {})


def frozen_copy(model: nn.Module) -> nn.Module:
    """Return a copy of the model that does not train, as DPO's reference. It shares every frozen tensor."""
    memo: dict[int, Any] = {id(param): param for param in model.parameters()}
    trained = [param for param in model.parameters() if param.requires_grad]
    unchanged = {id(overlay.weight) for overlay in overlays_in(model).values() if not overlay.weight.any()}
    for param in trained:
        memo[id(param)] = nn.Parameter(param.detach()[:0] if id(param) in unchanged else param.detach().clone(), False)
    for module in whole_modules(model).values():  # batch normalisation's statistics change too
        memo |= {id(buffer): buffer.clone() for buffer in module.buffers()}
    with _SharingTensors():
        twin = copy.deepcopy(model, memo)
    for name, overlay in overlays_in(twin).items():
        if not overlay.weight.numel():
            setattr(twin.get_submodule(name), CHILD, None)
    return twin.eval()
