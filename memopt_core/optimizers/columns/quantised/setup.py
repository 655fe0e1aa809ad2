"""Deciding what trains on a quantised model: which layers get an overlay, what trains in place, and what is refused."""

from collections.abc import Collection
from typing import Any

import torch
from torch import nn

from memopt_core._compat import class_name
from memopt_core._logs import logger
from memopt_core.base.origin import pretrained_parts
from memopt_core.base.record import note_new_rows, records_in, shapes_in_base
from memopt_core.engine.roles import HEAD_ROLES, in_frozen_blocks, quantised_tensors, roles_in, token_tables
from memopt_core.optimizers.columns.layout import is_excluded
from memopt_core.optimizers.columns.new_weights import check_new_tokens
from memopt_core.optimizers.columns.quantised import peft_lora
from memopt_core.optimizers.columns.quantised.adapter import save_as_adapter
from memopt_core.optimizers.columns.quantised.overlay import (
    Change,
    Overlay,
    overlays_in,
    set_overlays,
    whole_modules,
)
from memopt_core.optimizers.columns.quantised.probing import overlay_dtype, record_quantised_base, sides_of_layer
from memopt_core.optimizers.columns.quantised.trainable import (
    note_choices,
    plain_parameters,
    set_flags,
)
from memopt_core.optimizers.columns.selection import random_columns
from memopt_core.options import OptionError

_SKIP = "Leave it unquantised (llm_int8_skip_modules in bitsandbytes)"

Sides = dict[str, tuple[int, int]]


def refuse_beside_adapters(model: Any) -> None:
    if hasattr(model, "peft_config") and overlays_in(model):
        raise OptionError("peft's files would leave out the columns that this model has trained. Merge them first.")


def _refuse_to_disable() -> None:
    raise OptionError("This model's adapter has become part of its base, and cannot be disabled.")


def _take_over_frozen_adapter(model: Any) -> None:
    """Make a frozen peft adapter part of the base. A `PeftModel` around the model goes on running and saving it."""
    inner = model.get_base_model() if hasattr(model, "get_base_model") else model
    if obstacle := peft_lora.obstacle_on(inner) if "peft_config" in vars(inner) else "it is on a part of the model":
        raise OptionError(f"This model's frozen adapter cannot be trained on from: {obstacle}. {peft_lora.REMEDY}")
    changes = peft_lora.remove_adapter(inner.requires_grad_(False))
    record_quantised_base(inner)
    note_choices(inner, quantised_layers(inner))
    set_overlays(inner, changes)
    set_flags(inner, ())
    save_as_adapter(inner)
    if inner is not model:
        vars(model).update(save_pretrained=inner.save_pretrained, disable_adapter=_refuse_to_disable)


def refuse_unsloth(model: nn.Module) -> None:
    patched = (type(each).forward.__module__.startswith("unsloth") for each in model.modules())
    if hasattr(model, "save_pretrained_merged") or any(patched):
        raise OptionError(
            "Unsloth reads quantised weights without calling their layers, so it would generate and save without "
            "what is trained here. Load the model with Transformers, in a script that does not import unsloth."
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


def _layers_to_change(model: nn.Module, quantised: Collection[nn.Module], options: Any) -> Sides:
    """Return the layers whose overlays train: the quantised ones, and the base's other linear ones but its heads."""
    records, roles = records_in(model), roles_in(model)
    trains = {param: records[name].choice is not False for name, param in plain_parameters(model).items()}
    left_out = in_frozen_blocks(model, quantised, trains)
    overlays = {name for name, overlay in overlays_in(model).items() if len(overlay.columns)}
    owners: list[Any] = [each for each in model.modules() if hasattr(type(each), "get_output_embeddings")]
    heads, found = {owner.get_output_embeddings() for owner in owners}, {}
    tied = {module.weight for module in model.modules() if isinstance(module, nn.Embedding)}
    for name, layer in model.named_modules():
        weight, key = getattr(layer, "weight", None), f"{name}.weight"
        is_linear = type(layer) is nn.Linear or class_name(layer) == "Conv1D"
        if layer in quantised:
            is_frozen = layer in left_out or records[key].choice is False
            is_wanted = (name in overlays or not is_frozen) and (layer not in heads or options.layers == "all")
        elif is_wanted := is_linear and key in records:
            is_whole = weight in tied or roles.get(key) in ("vocabulary_head", *HEAD_ROLES) or records[key].is_new
            is_whole = is_whole or is_excluded(key, options.exclude_layers)
            is_wanted = name in overlays or not (is_whole or records[key].choice is not None)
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


def _next_change(overlay: Overlay | None, index: int, width: int, count: int, options: Any, is_seeded: bool) -> Change:
    """Return a layer's change for this stage. It goes on with the same columns, unless the options ask for others."""
    if overlay is None:
        return Change(random_columns(options.seed, index, width, count), seed=options.seed)
    old = overlay.change
    seed = options.seed if is_seeded or old.seed is None else old.seed
    count = count if options.rank or options.density or not len(old.columns) else len(old.columns)
    if count == len(old.columns) and (not is_seeded or seed == old.seed):
        return old
    if torch.equal(columns := random_columns(seed, index, width, count), old.columns.cpu()):
        return old
    return Change(columns, None, old.folded(width) if overlay.weight.any() else old.earlier, seed)


def in_place_by_default(model: nn.Module) -> set[str]:
    """Return what is new, the heads, and the loose parameters of a module around the pretrained ones."""
    records, roles, modules = records_in(model), roles_in(model), whole_modules(model)
    inside = (*pretrained_parts(model), *(f"{name}." for name in overlays_in(model)))
    return {
        name
        for name in plain_parameters(model)
        if records[name].is_new
        or roles.get(name) in HEAD_ROLES
        or not (name.startswith(inside) or name.rpartition(".")[0] in modules)
    }


def _in_place(model: nn.Module, options: Any) -> set[str]:
    modules = whole_modules(model)
    return in_place_by_default(model) | {
        name
        for name in plain_parameters(model)
        if is_excluded(name, options.exclude_layers) or (options.layers == "all" and name.rpartition(".")[0] in modules)
    }


def _with_new_rows(model: nn.Module, options: Any) -> set[str]:
    """Return the tensors that have grown, and the tables with `new_tokens`, after recording which rows will change."""
    records, shapes, found = records_in(model), shapes_in_base(model), set()
    check_new_tokens(options.new_tokens, named := token_tables(model) if options.new_tokens else set())
    for name, param in plain_parameters(model).items():
        if param in named or shapes.get(param):
            found.add(name)
            if param.dim() == 2 and not is_excluded(name, options.exclude_layers):
                note_new_rows(records[name], param, options.new_tokens if param in named else ())
    return found


def quantised_layers(model: nn.Module) -> set[nn.Module]:
    return set(filter(sides_of_layer, quantised_tensors(model).values()))


def prepare_quantised(
    model: nn.Module, options: Any, is_seeded: bool = False, quantised: Collection[nn.Module] = ()
) -> None:
    """Give a quantised model its overlays. Any other model is left alone, and so is one that trains peft's adapters.

    `is_seeded` says whether the user gave `seed`. `quantised` are further layers to treat as quantised, for sizing a
    model on the meta device.
    """
    packed = quantised_tensors(model)
    if not (packed or quantised or overlays_in(model)):
        return
    if has_adapters := "adapter" in roles_in(model).values():
        refuse_beside_adapters(model)
        # `from_pretrained` leaves the modules that a frozen adapter holds whole trainable.
        if any(each.requires_grad for name, each in model.named_parameters() if ".modules_to_save." not in name):
            return
    refuse_unsloth(model)
    if has_adapters:
        _take_over_frozen_adapter(model)
        packed = quantised_tensors(model)
    _refuse_unreachable(packed, options.layers == "all")
    quantised = {*quantised, *quantised_layers(model)}
    if not (quantised or overlays_in(model)):
        return
    _refuse_layers(model, quantised, options)
    record_quantised_base(model)
    note_choices(model, quantised)
    overlays, layers = overlays_in(model), _layers_to_change(model, quantised, options)
    changes = {name: overlay.change for name, overlay in overlays.items()}
    if layers:
        for index, (name, count) in enumerate(_counts(layers, options, overlay_dtype(model).itemsize).items()):
            changes[name] = _next_change(overlays.get(name), index, layers[name][1], count, options, is_seeded)
    else:  # a LoRA adapter must have a layer, so the first gets an overlay with no columns
        changes = changes or {
            next(name for name, each in model.named_modules() if each in quantised): Change(torch.zeros(0).int())
        }
    unfrozen = {name for name, param in plain_parameters(model).items() if param.requires_grad}
    set_overlays(model, changes)
    wanted = {f"{name}.weight" for name in layers} | _in_place(model, options) | _with_new_rows(model, options)
    set_flags(model, wanted)
    if not any(overlay.weight.requires_grad for overlay in overlays_in(model).values()):
        set_flags(model, wanted | unfrozen)
        logger.warning(
            "All blocks with quantised layers are frozen, so none of those layers trains. If "
            "prepare_model_for_kbit_training() froze them, remove that call."
        )
    save_as_adapter(model)
