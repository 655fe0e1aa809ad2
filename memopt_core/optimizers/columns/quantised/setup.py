"""Deciding what trains on a quantised model: which layers get a `ColumnDelta`, and what trains in place."""

from collections.abc import Collection
from typing import Any

from torch import Tensor, nn

from memopt_core._logs import logger
from memopt_core.engine.roles import own_quantised_tensors, quantised_tensors, roles_in
from memopt_core.optimizers.columns.layout import is_excluded
from memopt_core.optimizers.columns.quantised.adapter import resized_embeddings, save_as_adapter
from memopt_core.optimizers.columns.quantised.building import (
    NEW_ROLES,
    add_deltas,
    delta_dtype,
    hold_whole,
    unsavable,
    whole_modules,
)
from memopt_core.optimizers.columns.quantised.layer import deltas_in, is_plain_linear, sides_of_layer
from memopt_core.optimizers.columns.quantised.refusals import (
    refuse_beside_adapters,
    refuse_frozen_adapters,
    refuse_layers,
    refuse_unreachable,
)
from memopt_core.optimizers.columns.selection import random_columns
from memopt_core.state.member import Role

# By default, 96 columns in bf16. With their gradient, that is less than rank-16 LoRA holds with AdamW's moments.
_MOST_BYTES_IN_A_ROW = 192

Sides = dict[str, tuple[int, int]]


def _outputs(model: nn.Module) -> list[Any]:
    owners: list[Any] = [each for each in model.modules() if hasattr(type(each), "get_output_embeddings")]
    return [owner.get_output_embeddings() for owner in owners]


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
    """Return these quantised layers, and the other linear ones that are no heads."""
    tied = {module.weight for module in model.modules() if isinstance(module, nn.Embedding)}
    heads, found = set(_outputs(model)), {}
    for name, layer in model.named_modules():
        weight: Any = getattr(layer, "weight", None)
        if layer in quantised:
            is_wanted = layer not in heads or options.layers == "all"
        elif is_wanted := is_plain_linear(layer) and not any(own_quantised_tensors(layer)):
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
    count = min(options.columns_among(mean_width), _MOST_BYTES_IN_A_ROW // itemsize)
    return {name: min(width, count) for name, (_, width) in layers.items()}


def _add_deltas(model: nn.Module, quantised: set[nn.Module], options: Any, roles: dict[Tensor, Role]) -> bool:
    """Add the changes, but not to frozen blocks unless all are, as peft leaves them. Return whether all were."""
    unfrozen = quantised - _in_frozen_blocks(model, quantised)
    layers = _layers_to_change(model, unfrozen or quantised, options, roles, takes_frozen=not unfrozen)
    counts = enumerate(_counts(layers, options, delta_dtype(model).itemsize).items())
    add_deltas(model, {name: random_columns(options.seed, index, layers[name][1], k) for index, (name, k) in counts})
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
    """Make a quantised model trainable by columns. Any other model is left alone, and so is one with peft's adapters.

    `quantised` are layers to take for quantised, in a model without values.
    """
    packed = quantised_tensors(model)
    if not (packed or quantised or deltas_in(model)):
        return
    if "adapter" in (named_roles := roles_in(model)).values():
        refuse_beside_adapters(model)
        refuse_frozen_adapters(model)
        return
    refuse_unreachable(packed, options.layers == "all")
    quantised = {*quantised, *filter(sides_of_layer, packed.values())}
    if not (quantised or deltas_in(model)):
        return
    refuse_layers(model, quantised, options)
    roles: dict[Tensor, Role] = {param: named_roles[name] for name, param in model.named_parameters()}
    is_new = not deltas_in(model)
    was_frozen = is_new and _add_deltas(model, quantised, options, roles)
    _train_in_place(model, options, roles, is_by_hand=was_frozen or not is_new, was_frozen=was_frozen)
    save_as_adapter(model)
    if not all(param.requires_grad for module in resized_embeddings(model) for param in module.parameters()):
        logger.warning(
            "Tokens were added to this model, but its embeddings are frozen over a quantised base. To train them, set "
            "layers=all, or name the embeddings and the head in exclude_layers."
        )
