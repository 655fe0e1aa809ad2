"""A layer's trained weight as one unquantised tensor, for a merged model or a server."""

import sys
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from memopt_core.base.record import is_transposed
from memopt_core.engine.roles import quantised_tensors
from memopt_core.kernels.reference.rounding import rounded
from memopt_core.optimizers.columns.quantised.overlay import CHILD, Change, overlays_in
from memopt_core.optimizers.columns.quantised.probing import activation_dtype, read_rows, sides_of_layer
from memopt_core.options import OptionError

_CPU_CHUNK, _GPU_CHUNK = 1 << 17, 1 << 23  # entries that are rounded at a time
_ROWS = 1024  # that are read at a time


def fill_stochastically(exact: Callable[[slice], Tensor], output: Tensor, name: str) -> Tensor:
    """Fill `output` with `exact(rows)`, rounded stochastically, since a change may be below bf16's resolution."""
    per_row = max(1, output[:1].numel())
    for start in range(0, len(output), count := max(1, (_CPU_CHUNK if output.is_cpu else _GPU_CHUNK) // per_row)):
        values = exact(rows := slice(start, start + count))
        places = slice(start * per_row, start * per_row + values.numel())
        output[rows] = rounded(values.flatten(), output.dtype, zlib.crc32(name.encode()), places).view(values.shape)
    return output


def add_change_(weight: Tensor, change: Change, name: str) -> None:
    """Add an overlay's change to its layer's weight, which has a row for each output."""
    columns, values, earlier, _ = change
    part = weight[:, columns.long()] if earlier is None else weight

    def exact(rows: slice) -> Tensor:
        total = part[rows].to(torch.promote_types(weight.dtype, torch.float32), copy=True)
        if earlier is None:
            return total if values is None else total + values[rows]
        total += earlier[1][rows].to(total) @ earlier[0].to(total)
        return total if values is None else total.index_add_(1, columns, values[rows].to(total))

    fill_stochastically(exact, part, name)
    if earlier is None:
        weight[:, columns.long()] = part


def _dequantised(layer: Any, dtype: torch.dtype) -> Tensor:
    if (state := getattr(layer.weight, "quant_state", None)) is not None:
        weight: Tensor = sys.modules["bitsandbytes"].functional.dequantize_4bit(layer.weight.data, state)
        return weight.to(dtype)
    outputs = range((sides_of_layer(layer) or (0, 0))[0])
    return torch.cat([read_rows(layer, outputs[start : start + _ROWS], dtype) for start in outputs[::_ROWS]]).to(dtype)


def with_dense_weights(model: nn.Module, named: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
    """Yield these tensors of a model with overlays as the unquantised model would have them, one at a time."""
    overlays, dtype = overlays_in(model), activation_dtype(model)
    packed = quantised_tensors(model) if overlays else {}
    for name in (name for name, layer in packed.items() if not (name.endswith(".weight") and sides_of_layer(layer))):
        raise OptionError(f"{name} cannot be sent to a server unquantised. Generate without one, or use bitsandbytes.")
    for name, tensor in named:
        path = name.removesuffix(".weight")
        if name in packed or path in overlays:
            is_flipped = is_transposed(layer := model.get_submodule(path))
            weight = (
                _dequantised(layer, dtype) if name in packed else (tensor.T if is_flipped else tensor).detach().clone()
            )
            if path in overlays:
                with torch.autocast(weight.device.type, enabled=False):
                    add_change_(weight, overlays[path].change, name)
            yield name, (weight.T if is_flipped else weight).contiguous()
        elif f".{CHILD}." not in name:
            yield name, tensor
