"""Deciding what trains on a quantised model: which layers get an overlay, what trains in place, and what is refused."""

from collections.abc import Collection
from typing import Any

from torch import Tensor, nn

from memopt_core._compat import class_name
from memopt_core._logs import logger
from memopt_core.engine.roles import own_quantised_tensors, quantised_tensors, roles_in
from memopt_core.optimizers.columns.layout import is_excluded
from memopt_core.optimizers.columns.quantised.adapter import (
    NEW_ROLES,
    hold_whole,
    resized_embeddings,
    save_as_adapter,
    unsavable,
)
from memopt_core.optimizers.columns.quantised.overlay import (
    add_overlays,
    overlay_dtype,
    overlays_in,
    sides_of_layer,
    whole_modules,
)
from memopt_core.optimizers.columns.selection import random_columns
from memopt_core.options import OptionError
from memopt_core.state.member import Role

_SKIP = "Leave it unquantised (llm_int8_skip_modules in bitsandbytes)"

Sides = dict[str, tuple[int, int]]


def refuse_beside_adapters(model: Any) -> None:
    if hasattr(model, "peft_config") and overlays_in(model):
        raise OptionError("peft's files would leave out the columns that this model has trained. Merge them first.")


def _refuse_frozen_adapters(model: nn.Module) -> None:
    if not any(param.requires_grad for param in model.parameters()):
        raise OptionError(
            "This model has a frozen peft adapter, and nothing to train. To go on from an adapter that memopt wrote, "
            "load its base, and resume from the checkpoint or call memopt_core.load_adapter(model, folder)."
        )


def _refuse_unreachable(packed: dict[str, nn.Module], trains_all: bool) -> None:
    has_linear = any(map(sides_of_layer, packed.values()))
    for name, module in packed.items():
        if isinstance(module, nn.Embedding):
            if trains_all:
                raise OptionError(f"layers='all' cannot train the quantised {name}. Load it unquantised.")
        elif sides_of_layer(module) is None and (has_linear or "expert" in name.lower()):
            raise OptionError(
                f"{name} is quantised, but belongs to no linear layer, as with stacked experts, so it cannot be "
                f"trained. {_SKIP}, or load the model in bf16."
            )
        elif has_linear and any(param.is_meta for param in module.parameters()):
            raise OptionError(f"{name} is offloaded, and cannot be trained through. Fit the model on its devices.")


def _refuse_layers(model: nn.Module, quantised: Collection[nn.Module], options: Any) -> None:
    for name, layer in model.named_modules():
        if layer in quantised and is_excluded(f"{name}.weight", options.exclude_layers):
            raise OptionError(f"exclude_layers names {name}, which is quantised and cannot train densely. {_SKIP}.")
        if hasattr(layer, "quant_storage") and getattr(layer.weight, "quant_state", None) is None:
            raise OptionError(f"{name} is a 4-bit layer with no weights in the checkpoint, and cannot run. {_SKIP}.")
    for name, overlay in overlays_in(model).items() if options.rank or options.density else ():
        if len(overlay.columns) != options.columns_among(overlay.width):
            raise OptionError(
                f"{name} already trains {len(overlay.columns)} columns, not {options.columns_among(overlay.width)}. "
                "Remove rank or density to go on with those, or load the base again."
            )


def _in_frozen_blocks(model: nn.Module, quantised: Collection[nn.Module]) -> set[nn.Module]:
    """Return the quantised layers whose nearest unquantised neighbours, such as a block's norms, are all frozen."""
    packed, found = {param for layer in quantised for param in layer.parameters()}, set()

    def visit(module: nn.Module, is_frozen: bool) -> None:
        plain = [param.requires_grad for param in module.parameters() if param not in packed]
        is_frozen = not any(plain) if plain else is_frozen
        if module in quantised and is_frozen:
            found.add(module)
        for child in module.children():
            visit(child, is_frozen)

    visit(model, is_frozen=False)
    return found


def _layers_to_change(
    model: nn.Module, quantised: Collection[nn.Module], options: Any, roles: dict[Tensor, Role], takes_frozen: bool
) -> Sides:
    """Return the layers that get an overlay: these quantised ones, and the other linear ones that are not heads."""
    tied = {module.weight for module in model.modules() if isinstance(module, nn.Embedding)}
    owners: list[Any] = [each for each in model.modules() if hasattr(type(each), "get_output_embeddings")]
    heads, found = {owner.get_output_embeddings() for owner in owners}, {}
    for name, layer in model.named_modules():
        weight: Any = getattr(layer, "weight", None)
        is_linear = type(layer) is nn.Linear or class_name(layer) == "Conv1D"
        if layer in quantised:
            is_wanted = layer not in heads or options.layers == "all"
        elif is_wanted := is_linear and not any(own_quantised_tensors(layer)):
            is_whole = weight in tied or roles[weight] in ("vocabulary_head", *NEW_ROLES)
            is_whole = is_whole or is_excluded(f"{name}.weight", options.exclude_layers)
            is_wanted = not is_whole and (weight.requires_grad or takes_frozen)
        if is_wanted and (sides := sides_of_layer(layer)):
            found[name] = sides
    return found


def _counts(layers: Sides, options: Any, itemsize: int) -> dict[str, int]:
    """Return how many columns each layer trains. By default it is one number for all, since an adapter has one rank."""
    if options.rank or options.density:
        return {name: options.columns_among(width) for name, (_, width) in layers.items()}
    mean_width = sum(outputs * width for outputs, width in layers.values()) // sum(each[0] for each in layers.values())
    count = min(mean_width, options.overlay_columns(mean_width, itemsize))
    return {name: min(width, count) for name, (_, width) in layers.items()}


def _add_overlays(model: nn.Module, quantised: set[nn.Module], options: Any, roles: dict[Tensor, Role]) -> bool:
    """Add overlays to the blocks that are not frozen. If all are, as peft leaves them, take all and return True."""
    unfrozen = quantised - _in_frozen_blocks(model, quantised)
    layers = _layers_to_change(model, unfrozen or quantised, options, roles, takes_frozen=not unfrozen)
    counts = enumerate(_counts(layers, options, overlay_dtype(model).itemsize).items())
    add_overlays(model, {name: random_columns(options.seed, index, layers[name][1], k) for index, (name, k) in counts})
    return not unfrozen


def _train_in_place(
    model: nn.Module, options: Any, roles: dict[Tensor, Role], is_by_hand: bool, was_frozen: bool
) -> None:
    """Freeze what `layers` leaves out, unless the user has unfrozen it. Unfreeze each kind that is wholly frozen."""
    modules = whole_modules(model)
    named = [pair for name, module in modules.items() for pair in module.named_parameters(name)]
    heads = {param for _, param in named if roles[param] in NEW_ROLES}
    excluded = {param for name, param in named if is_excluded(name, options.exclude_layers)}
    others = {param for _, param in named if param.is_floating_point()} - heads - excluded
    keeps_others = options.layers == "all" or (is_by_hand and options.layers is None)
    for param in unsavable(model) | (set() if keeps_others else others):
        param.requires_grad_(False).grad = None
    for kind in (heads if was_frozen else (), excluded, others if options.layers == "all" else ()):
        for param in () if any(each.requires_grad for each in kind) else kind:
            param.requires_grad_()
    for module in modules.values():
        if any(param.requires_grad for param in module.parameters()):
            hold_whole(module)


def prepare_quantised(model: nn.Module, options: Any, quantised: Collection[nn.Module] = ()) -> None:
    """Give a quantised model its overlays. Any other model is left alone, and so is one with peft's adapters.

    `quantised` are further layers to treat as quantised, for sizing a model on the meta device.
    """
    packed = quantised_tensors(model)
    if not (packed or quantised or overlays_in(model)):
        return
    if "adapter" in (named_roles := roles_in(model)).values():
        refuse_beside_adapters(model)
        _refuse_frozen_adapters(model)
        return
    _refuse_unreachable(packed, options.layers == "all")
    quantised = {*quantised, *filter(sides_of_layer, packed.values())}
    if not (quantised or overlays_in(model)):
        return
    _refuse_layers(model, quantised, options)
    roles: dict[Tensor, Role] = {param: named_roles[name] for name, param in model.named_parameters()}
    is_new = not overlays_in(model)
    was_frozen = is_new and _add_overlays(model, quantised, options, roles)
    _train_in_place(model, options, roles, is_by_hand=was_frozen or not is_new, was_frozen=was_frozen)
    save_as_adapter(model)
    if not all(param.requires_grad for module in resized_embeddings(model) for param in module.parameters()):
        logger.warning(
            "Tokens were added to this model, but its embeddings are frozen over a quantised base. To train them, set "
            "layers=all, or name the embeddings and the head in exclude_layers."
        )
