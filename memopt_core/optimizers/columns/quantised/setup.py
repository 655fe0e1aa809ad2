"""Deciding what trains on a quantised model: which layers get a `ColumnDelta`, and what trains in place."""

from collections.abc import Collection
from contextlib import suppress
from typing import Any

from torch import Tensor, nn

from memopt_core._logs import logger
from memopt_core.engine.quantised import own_quantised_tensors, quantised_tensors
from memopt_core.engine.roles import roles_in
from memopt_core.optimizers.columns.layout import is_excluded
from memopt_core.optimizers.columns.quantised.adapter import save_as_adapter
from memopt_core.optimizers.columns.quantised.building import add_deltas, delta_dtype, hold_whole, whole_modules
from memopt_core.optimizers.columns.quantised.layer import deltas_in, is_plain_linear, sides_of_layer
from memopt_core.optimizers.columns.selection import random_columns
from memopt_core.options import OptionError
from memopt_core.state.member import Role

# By default, 96 columns in bf16. With their gradient, that is less than rank-16 LoRA holds with AdamW's moments.
_MOST_BYTES_IN_A_ROW = 192

Sides = dict[str, tuple[int, int]]


def _refuse_unreachable(packed: dict[str, nn.Module], trains_all: bool) -> None:
    has_linear = any(map(sides_of_layer, packed.values()))
    for name, module in packed.items():
        if isinstance(module, nn.Embedding):
            if trains_all:
                raise OptionError(f"layers='all' cannot train the quantised {name}. Load it unquantised.")
        elif sides_of_layer(module) is None and (has_linear or "expert" in name.lower()):
            raise OptionError(
                f"{name} is quantised, but belongs to no linear layer, as with stacked experts, so it cannot be "
                "trained. Leave that module unquantised, or load the model in bf16."
            )


def _outputs(model: nn.Module) -> list[Any]:
    owners: list[Any] = [each for each in model.modules() if hasattr(type(each), "get_output_embeddings")]
    return [owner.get_output_embeddings() for owner in owners]


def _layers_to_change(
    model: nn.Module, quantised: Collection[nn.Module], options: Any, roles: dict[Tensor, Role]
) -> Sides:
    """Return the quantised layers, and the other linear ones that are trainable and no heads."""
    tied = {module.weight for module in model.modules() if isinstance(module, nn.Embedding)}
    heads, found = set(_outputs(model)), {}
    is_all_frozen = not any(param.requires_grad for param in model.parameters())
    for name, layer in model.named_modules():
        weight: Any = getattr(layer, "weight", None)
        if layer in quantised:
            is_wanted = layer not in heads or options.layers == "all"
        elif is_wanted := is_plain_linear(layer) and not is_excluded(f"{name}.weight", options.exclude_layers):
            is_head = weight in tied or roles[weight] in ("vocabulary_head", "task_head")
            is_wanted = not is_head and (weight.requires_grad or is_all_frozen)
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


def _refuse_other_counts(model: nn.Module, options: Any) -> None:
    for name, delta in deltas_in(model).items() if options.rank or options.density else ():
        if len(delta.columns) != options.columns_among(delta.width):
            raise OptionError(
                f"{name} already trains {len(delta.columns)} columns, not {options.columns_among(delta.width)}. "
                "Remove rank or density to go on with those, or load the base again."
            )


def _train_in_place(model: nn.Module, options: Any, roles: dict[Tensor, Role], was_all_frozen: bool) -> None:
    """Freeze what `layers` leaves out. If all that it asks for is frozen, as peft leaves it, unfreeze that."""
    modules = {name: each for name, each in whole_modules(model).items() if not any(own_quantised_tensors(each))}
    named = [pair for name, module in modules.items() for pair in module.named_parameters(name)]
    heads = {param for _, param in named if roles[param] == "task_head"}
    excluded = {param for name, param in named if is_excluded(name, options.exclude_layers)}
    others = {param for _, param in named if options.layers == "all" and param.is_floating_point()} - heads - excluded
    wanted = heads | excluded | others
    for param in (each for each in model.parameters() if each not in wanted and roles[each] != "delta"):
        param.requires_grad_(False).grad = None
    for kind in (heads if was_all_frozen else (), excluded, others):
        for param in () if any(each.requires_grad for each in kind) else kind:
            param.requires_grad_()
    for module in modules.values():
        if any(param.requires_grad for param in module.parameters()):
            hold_whole(module)


def _hold_resized_embeddings(model: Any) -> None:
    """The base's files cannot restore added tokens, so the adapter holds their layers, as peft's would."""
    with suppress(AttributeError, OSError, ValueError):  # a model with no vocabulary, or no files
        saved = type(model.config).from_pretrained(model.name_or_path, local_files_only=True)
        if saved.get_text_config().vocab_size != model.config.get_text_config().vocab_size:
            for module in filter(None, (embeddings := model.get_input_embeddings(), model.get_output_embeddings())):
                hold_whole(module)
            if not embeddings.weight.requires_grad:
                logger.warning(
                    "Tokens were added to this model, but its embeddings are frozen over a quantised base. To train "
                    "them, set layers=all, or name the embeddings and the head in exclude_layers."
                )


def prepare_quantised(model: nn.Module, options: Any, quantised: Collection[nn.Module] = ()) -> None:
    """Make a quantised model trainable by columns. Any other model is left alone, and so is one with peft's adapters.

    `quantised` are layers to take for quantised, in a model without values.
    """
    packed = quantised_tensors(model)
    if not (packed or quantised or deltas_in(model)):
        return
    if "adapter" in (named_roles := roles_in(model)).values():
        if deltas_in(model):
            raise OptionError("peft's files would leave out the columns that this model has trained. Merge them first.")
        return
    _refuse_unreachable(packed, options.layers == "all")
    quantised = {*quantised, *filter(sides_of_layer, packed.values())}
    for name, layer in model.named_modules():
        if layer in quantised and is_excluded(f"{name}.weight", options.exclude_layers):
            raise OptionError(
                f"exclude_layers names {name}, which is quantised and so cannot train densely. Leave it unquantised "
                "(llm_int8_skip_modules in bitsandbytes), or remove it from exclude_layers."
            )
    if not (quantised or deltas_in(model)):
        return
    if offloaded := [name for name, module in packed.items() if any(each.is_meta for each in module.parameters())]:
        raise OptionError(f"{offloaded[0]} is offloaded, and cannot be trained through. Fit the model on its devices.")
    roles: dict[Tensor, Role] = {param: named_roles[name] for name, param in model.named_parameters()}
    is_new = not deltas_in(model)
    was_all_frozen = not any(param.requires_grad for param in model.parameters() if roles[param] != "delta")
    if is_new:
        layers = _layers_to_change(model, quantised, options, roles)
        counts = enumerate(_counts(layers, options, delta_dtype(model).itemsize).items())
        add_deltas(
            model, {name: random_columns(options.seed, index, layers[name][1], k) for index, (name, k) in counts}
        )
        roles |= {delta.weight: "delta" for delta in deltas_in(model).values()}
    else:
        _refuse_other_counts(model, options)
    _train_in_place(model, options, roles, was_all_frozen)
    save_as_adapter(model)
    if is_new:
        _hold_resized_embeddings(model)
