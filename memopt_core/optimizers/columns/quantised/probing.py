"""What can be learnt about a quantised layer by calling it, whichever library made it."""

import math
import zlib
from typing import Any

import torch
from torch import Tensor, nn

from memopt_core.base.origin import SAMPLED_ROWS, pretrained_parts
from memopt_core.base.record import Probe, record_base
from memopt_core.engine.roles import own_quantised_tensors, quantised_tensors
from memopt_core.options import OptionError

_PROBES = 64
_TOLERANCE = 0.25  # a quantiser may round its input too


def sides_of_layer(layer: Any) -> tuple[int, int] | None:
    """Return a linear layer's numbers of outputs and inputs, or None for any other module."""
    for names in (("out_features", "in_features"), ("outfeatures", "infeatures"), ("nf", "nx")):
        if all(isinstance(getattr(layer, name, None), int) for name in names):
            return getattr(layer, names[0]), getattr(layer, names[1])
    return None


def activation_dtype(model: nn.Module) -> torch.dtype:
    plain = (param for param in model.parameters() if type(param) is nn.Parameter and param.is_floating_point())
    return next((param.dtype for param in plain if param.itemsize > 1), torch.float32)


def overlay_dtype(model: nn.Module) -> torch.dtype:
    """Return bf16 if the model or its quantised layers compute in that. Never fp16, which a loss scaler refuses."""
    dtypes = {dtype := activation_dtype(model), *(getattr(each, "compute_dtype", None) for each in model.modules())}
    return torch.bfloat16 if torch.bfloat16 in dtypes else torch.promote_types(dtype, torch.float32)


def _keep_trainable(layer: Any) -> None:
    """Undo and forbid the layout for inference that bitsandbytes gives a 4-bit layer when a CPU evaluates it."""
    layer.support_avx512bf16_for_cpu = False
    layer.state_dict()  # which restores the codes, but leaves unquantised scales transposed and in bf16
    if (state := getattr(layer.weight, "quant_state", None)) is not None and state.absmax.dim() == 2:
        state.absmax = state.absmax.T.flatten().float()


def _like_inputs(layer: nn.Module, dtype: torch.dtype) -> Tensor:
    first = next(iter([*layer.parameters(), *layer.buffers()]))
    return torch.zeros((), dtype=dtype if any(own_quantised_tensors(layer)) else first.dtype, device=first.device)


def checked_rms(layer: nn.Module, name: str, dtype: torch.dtype) -> Tensor:
    """Estimate the RMS of a layer's weights, by calling it on random signs.

    This also checks its backward pass: the gradient for half of the inputs must predict its output for the other half.
    """
    sides, like = sides_of_layer(layer) or (0, 0), _like_inputs(layer, dtype)
    if like.is_meta:
        return like.float()
    bits = torch.randint(2, (2 * _PROBES + 1, sides[1]), generator=torch.Generator().manual_seed(0), device="cpu")
    signs = (2 * bits - 1).to(like)
    signs[0] = 0  # which gives the bias
    refusal = (
        f"{name} ({type(layer).__name__}) passes {{}} to its input, so the layers before it could not train. "
        "Use a weight-only quantiser that can be trained through, such as bitsandbytes' NF4."
    )
    try:
        with torch.enable_grad():
            outputs = layer(signs.requires_grad_()).float()
            first, second = (outputs[1:] - outputs[:1].detach()).chunk(2)
            (grad,) = torch.autograd.grad(first, signs, second.detach())
    except (RuntimeError, AssertionError) as error:
        raise OptionError(f"{refusal.format('no gradient')} The error was: {error}") from error
    squares: Tensor = second.detach().square().sum()
    predicted = (grad[1 : _PROBES + 1].float() * signs[_PROBES + 1 :].detach()).sum()
    if not math.isclose(float(squares), float(predicted), rel_tol=_TOLERANCE):
        raise OptionError(refusal.format("a wrong gradient"))
    return (squares / (_PROBES * math.prod(sides))).sqrt()


@torch.enable_grad()
def read_rows(layer: Any, rows: range, dtype: torch.dtype) -> Tensor:
    """Read some of a layer's rows as gradients of its outputs, which no bias enters."""
    ones = _like_inputs(layer, dtype).new_ones(len(rows), (sides_of_layer(layer) or (0, 0))[1], requires_grad=True)
    return torch.autograd.grad(layer.forward(ones).diagonal(rows.start).sum(), ones)[0]


def _probe(layer: Any, dtype: torch.dtype, settings: str) -> Probe | None:
    (outputs, _), weight = sides_of_layer(layer) or (0, 0), getattr(layer, "weight", None)
    if _like_inputs(layer, dtype).is_meta:
        return None
    try:
        rows = read_rows(layer, range(min(outputs, SAMPLED_ROWS)), dtype)
    except (RuntimeError, AssertionError):  # it is refused if it gets an overlay
        return None
    kinds = type(layer).__name__, type(weight).__name__, getattr(weight, "quant_type", ""), dtype, settings
    return Probe(rows.cpu(), outputs, f"{zlib.crc32(repr(kinds).encode()):x}")


def record_quantised_base(model: nn.Module) -> None:
    """Make the record of a model's base, or add to it whatever the model has gained."""
    for module in model.modules():  # frozen ones too: saving a checkpoint would scramble them
        if getattr(module, "support_avx512bf16_for_cpu", None) is not None:
            _keep_trainable(module)
    config = next((each.config for each in pretrained_parts(model).values()), None)
    settings = repr([getattr(config, name, None) for name in ("dtype", "quantization_config")])
    layers = {
        name.rpartition(".")[0]: layer for name, layer in quantised_tensors(model).items() if sides_of_layer(layer)
    }
    dtype = activation_dtype(model)
    record_base(model, layers, lambda path: _probe(layers[path], dtype, settings))
