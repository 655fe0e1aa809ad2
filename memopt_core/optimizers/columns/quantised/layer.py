"""The change to one layer's columns, and the hooks that add it to the layer's output."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from memopt_core._compat import class_name, may_recompute

CHILD = "column_delta"  # the name under which a layer holds its `ColumnDelta`


def sides_of_layer(layer: Any) -> tuple[int, int] | None:
    """Return a linear layer's numbers of outputs and inputs, or None for any other module."""
    for names in (("out_features", "in_features"), ("outfeatures", "infeatures"), ("nf", "nx")):
        if all(isinstance(getattr(layer, name, None), int) for name in names):
            return getattr(layer, names[0]), getattr(layer, names[1])
    return None


def is_plain_linear(layer: nn.Module) -> bool:
    return type(layer) is nn.Linear or class_name(layer) == "Conv1D"


class ColumnDelta(nn.Module):
    """Computes `x[..., columns] @ weight.T`, where `weight` starts at zero. `rms` is that of the layer's weights."""

    columns: Tensor
    rms: Tensor

    def __init__(self, sides: tuple[int, int], columns: Tensor, rms: Tensor, dtype: torch.dtype) -> None:
        super().__init__()
        outputs, self.width = sides
        self.weight = nn.Parameter(torch.zeros(outputs, len(columns), dtype=dtype, device=rms.device))
        self.register_buffer("columns", columns.to(rms.device))
        self.register_buffer("rms", rms, persistent=False)  # a buffer, so that DDP gives every rank the first one's
        self.early: Tensor | None = None  # a result that waits for the layer's

    def extra_repr(self) -> str:
        return f"{len(self.columns)} of {self.width} columns"

    def forward(self, inputs: Tensor) -> Tensor:
        kept = inputs.reshape(-1, self.width).to(self.columns.device).index_select(1, self.columns)
        return functional.linear(kept.to(self.weight.dtype), self.weight)

    def add_to(self, layer: nn.Module) -> None:
        layer.add_module(CHILD, self)
        layer.register_forward_pre_hook(_compute_early, with_kwargs=True)
        layer.register_forward_hook(_add_change, with_kwargs=True, prepend=True, always_call=True)
        layer.register_load_state_dict_pre_hook(_skip_scales)


def deltas_in(model: nn.Module) -> dict[str, ColumnDelta]:
    """Return each `ColumnDelta` by its layer's name."""
    return {name.rpartition(".")[0]: each for name, each in model.named_modules() if isinstance(each, ColumnDelta)}


def _compute_early(layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """Under checkpointing, go before the layer: recomputing stops once a block's last saved tensor is back."""
    if not torch.compiler.is_compiling() and (delta := getattr(layer, CHILD)) is not None:
        delta.early = delta((*args, *kwargs.values())[0]) if torch.is_grad_enabled() and may_recompute() else None


def _add_change(layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any], output: Tensor | None) -> Tensor | None:
    if (delta := getattr(layer, CHILD)) is None:
        return output
    if (early := delta.early) is not None:
        delta.early = None
    if output is None:  # recomputing has stopped inside the layer, and nothing may keep its graph alive
        return None
    change: Tensor = delta((*args, *kwargs.values())[0]) if early is None else early
    return (output + change.view(output.shape).to(output.device)).to(output.dtype)


def _skip_scales(layer: nn.Module, saved: dict[str, Any], prefix: str, *others: Any) -> None:
    """bitsandbytes saves a weight's scales but cannot load them. They have not changed, so only compare them."""
    own, errors = layer.state_dict(prefix=prefix), others[-1]
    loadable = {prefix + name for name, _ in (*layer.named_parameters(), *layer.named_buffers())}
    for key in (own.keys() & saved.keys()) - loadable:
        if not torch.equal(saved.pop(key).cpu(), own[key].cpu()):
            errors.append(f"{key} differs from the model's. Load and quantise the base as in the run that saved it.")
            saved.pop(f"{prefix}weight", None)
