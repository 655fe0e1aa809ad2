"""The overlay: a trainable tensor beside a quantised layer, whose product is added to that layer's output."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from memopt_core._compat import is_left_out_of_running_ddp, may_recompute
from memopt_core.engine.roles import own_quantised_tensors
from memopt_core.optimizers.columns.layers import start_graph
from memopt_core.optimizers.columns.quantised.probing import (
    activation_dtype,
    checked_rms,
    overlay_dtype,
    sides_of_layer,
)
from memopt_core.options import OptionError
from memopt_core.state.checkpoint import CheckpointError

CHILD = "column_delta"  # the name under which a layer holds its overlay. Saved models have it

_OTHER_SCALES = "{} differs from the model's. Load and quantise the base as in the run that saved it."


class Change(NamedTuple):
    """What an overlay holds."""

    columns: Tensor
    values: Tensor | None = None  # None for zeros
    earlier: tuple[Tensor, Tensor] | None = None  # a frozen change `up @ down`, as `(down, up)`
    seed: int | None = None  # that drew the columns

    def folded(self, width: int) -> tuple[Tensor, Tensor] | None:
        """Return the whole change as LoRA's two factors. The first picks the columns."""
        if self.values is None:
            return self.earlier
        down, up = functional.one_hot(self.columns.long(), width).to(self.values), self.values
        if self.earlier is None:
            return down, up
        return torch.cat([down, self.earlier[0].to(down)]), torch.cat([up, self.earlier[1].to(up)], 1)


class Overlay(nn.Module):
    """Computes `x[..., columns] @ weight.T`, where `weight` starts at zero. `rms` is that of the layer's weights.

    It also adds what earlier stages have changed, which is `earlier_up @ earlier_down` and no longer trains.
    """

    columns: Tensor
    rms: Tensor

    def __init__(self, sides: tuple[int, int], change: Change, rms: Tensor, dtype: torch.dtype) -> None:
        super().__init__()
        outputs, self.width = sides
        self.weight = nn.Parameter(torch.zeros(outputs, len(change.columns), dtype=dtype, device=rms.device))
        self.register_buffer("columns", change.columns.to(rms.device, copy=True))
        self.register_buffer("rms", rms, persistent=False)  # a buffer, so that DDP gives every rank the first one's
        self.earlier_rank, self.is_replaced = 0, False
        if change.earlier is not None:
            self.earlier_rank = len(change.earlier[0])
            self.earlier_down, self.earlier_up = (nn.Parameter(each.to(self.weight), False) for each in change.earlier)
        self.early: list[Tensor] = []  # a result that waits for the layer's. Setting a module's attribute is slow
        self.take(change)

    def extra_repr(self) -> str:
        return f"{len(self.columns)} of {self.width} columns"

    @property
    def change(self) -> Change:
        earlier = (self.earlier_down.detach(), self.earlier_up.detach()) if self.earlier_rank else None
        return Change(self.columns, self.weight.detach(), earlier, self.seed)

    def can_take(self, change: Change) -> bool:
        return (len(self.columns), self.earlier_rank) == (
            len(change.columns),
            len(change.earlier[0]) if change.earlier else 0,
        )

    @torch.no_grad()
    def take(self, change: Change) -> None:
        self.seed: int | None = change.seed
        self.columns.copy_(change.columns)
        self.weight.zero_() if change.values is None else self.weight.copy_(change.values)
        if change.earlier is not None:
            self.earlier_down.copy_(change.earlier[0])
            self.earlier_up.copy_(change.earlier[1])

    def forward(self, inputs: Tensor) -> Tensor:
        columns, weight, rows = self.columns, self.weight, inputs.reshape(-1, self.width)
        rows = rows if rows.device == columns.device else rows.to(columns.device)
        kept = rows.index_select(1, columns)
        change = functional.linear(kept if kept.dtype is weight.dtype else kept.to(weight.dtype), weight)
        if not self.earlier_rank:
            return change
        return change + functional.linear(functional.linear(rows.to(weight.dtype), self.earlier_down), self.earlier_up)

    def add_to(self, layer: nn.Module) -> None:
        if not hasattr(layer, CHILD):
            layer.register_forward_pre_hook(_compute_early, with_kwargs=True)
            layer.register_forward_hook(_add_change, with_kwargs=True, prepend=True, always_call=True)
            layer.register_load_state_dict_pre_hook(_skip_scales)
        layer.add_module(CHILD, self)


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


def _scales(layer: nn.Module, saved: Mapping[str, Any], prefix: str) -> dict[str, bool]:
    """Return the keys of a weight's scales, which bitsandbytes saves but cannot load, and whether each is its own."""
    own = layer.state_dict(prefix=prefix)
    loadable = {prefix + name for name, _ in (*layer.named_parameters(), *layer.named_buffers())}
    return {key: torch.equal(saved[key].cpu(), own[key].cpu()) for key in own.keys() - loadable if key in saved}


def _skip_scales(layer: nn.Module, saved: dict[str, Any], prefix: str, *others: Any) -> None:
    for key, is_own in _scales(layer, saved, prefix).items():
        del saved[key]
        if not is_own:
            others[-1].append(_OTHER_SCALES.format(key))
            saved.pop(f"{prefix}weight", None)


def refuse_other_scales(model: nn.Module, saved: Mapping[str, Any], layers: Iterable[str]) -> None:
    for name in layers:
        for key, is_own in _scales(model.get_submodule(name), saved, f"{name}.").items():
            if not is_own:
                raise CheckpointError(_OTHER_SCALES.format(key))


def overlays_in(model: nn.Module) -> dict[str, Overlay]:
    """Return each overlay by its layer's name."""
    return {name.rpartition(".")[0]: each for name, each in model.named_modules() if isinstance(each, Overlay)}


def whole_modules(model: nn.Module) -> dict[str, nn.Module]:
    """Return the modules that peft can hold whole: unquantised ones with parameters, but none in a child."""
    return {
        name: module
        for name, module in model.named_modules()
        if [*module.parameters(recurse=False)] and not any([*child.parameters()] for child in module.children())
        if not (isinstance(module, Overlay) or any(own_quantised_tensors(module)))
    }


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


def set_overlays(model: nn.Module, changes: Mapping[str, Change]) -> None:
    """Give the named layers these changes, and the others none. If any layer is refused, nothing changes.

    The model keeps its overlays if all have the right sizes, so that an optimizer of theirs stays valid.
    """
    old = overlays_in(model)
    if old.keys() == changes.keys() and all(old[name].can_take(change) for name, change in changes.items()):
        for name, change in changes.items():
            old[name].take(change)
        return
    dtype, own_dtype, new = activation_dtype(model), overlay_dtype(model), {}
    for name, change in changes.items():
        sides = sides_of_layer(layer := model.get_submodule(name))
        assert sides is not None
        new[name] = Overlay(sides, change, old[name].rms if name in old else checked_rms(layer, name, dtype), own_dtype)
    for name, overlay in old.items():
        overlay.is_replaced = True
        setattr(model.get_submodule(name), CHILD, None)
        if name in new:
            new[name].weight.requires_grad_(overlay.weight.requires_grad)
    for name, overlay in new.items():
        overlay.add_to(model.get_submodule(name))
    for module in () if old else whole_modules(model).values():
        if any(param.dim() > 1 for param in module.parameters()):
            module.register_forward_hook(start_graph)
    model.register_forward_pre_hook(_DdpGuard(next(iter(new.values()))))


def changes_in_state_dict(saved: Mapping[str, Tensor]) -> dict[str, Change]:
    """Return what the overlays in a `state_dict` hold, by their layers' names."""

    def change(prefix: str) -> Change:
        down, up = (saved.get(f"{prefix}earlier_{side}") for side in ("down", "up"))
        return Change(
            saved[f"{prefix}columns"], saved[f"{prefix}weight"], None if down is None or up is None else (down, up)
        )

    layers = (key.removesuffix(f".{CHILD}.columns") for key in saved if key.endswith(f".{CHILD}.columns"))
    return {name: change(f"{name}.{CHILD}.") for name in layers}
