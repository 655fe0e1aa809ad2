"""Putting a saved adapter, or the overlays in a `state_dict`, on a base."""

import json
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional

from memopt_core.base.files import open_tensors, weight_files
from memopt_core.base.names import names_by_tensor, tensors_of
from memopt_core.base.origin import pretrained_parts
from memopt_core.base.record import before_overwriting, note_new_rows, records_in
from memopt_core.base.writing import overwrite, tie
from memopt_core.optimizers.columns.quantised.adapter import Adapter, Folder, save_as_adapter
from memopt_core.optimizers.columns.quantised.overlay import (
    changes_in_state_dict,
    overlays_in,
    refuse_other_scales,
    set_overlays,
)
from memopt_core.optimizers.columns.quantised.probing import record_quantised_base
from memopt_core.optimizers.columns.quantised.setup import in_place_by_default, quantised_layers, refuse_unsloth
from memopt_core.optimizers.columns.quantised.trainable import note_choices, set_flags
from memopt_core.state.checkpoint import CheckpointError


def add_saved_overlays(model: nn.Module, saved: Mapping[str, Tensor]) -> None:
    """Add the overlays that a `state_dict` holds, so that the model can load it."""
    if changes := changes_in_state_dict(saved):
        record_quantised_base(model)
        refuse_other_scales(model, saved, changes)
        set_overlays(model, changes)
        save_as_adapter(model)


@torch.no_grad()
def load_adapter(model: nn.Module, folder: Folder) -> None:
    """Put a saved adapter on its base, in place of any earlier one, so that it can be run or go on training.

    Args:
        model: The base, loaded as it was for training. Any other is refused, and left as it was.
        folder: What `save_adapter`, `save_pretrained` or a `Trainer` wrote, or a LoRA adapter of peft's.
    """
    listing = Path(folder, "modules.json")
    if listing.is_file() and not hasattr(type(model), "base_model_prefix"):  # a sentence-transformer
        entries = json.loads(listing.read_bytes())
        loads = [_checked_part(model.get_submodule(each["name"]), Path(folder, each["path"])) for each in entries]
    else:
        loads = [_checked(model, Adapter(folder))]
    for load in loads:
        load()


def _checked_part(module: nn.Module, folder: Path) -> Callable[[], object]:
    if parts := pretrained_parts(module):
        return _checked(next(iter(parts.values())), Adapter(folder))
    own = module.state_dict()
    files = map(open_tensors, weight_files(folder) if own else ())
    saved = {key: file.read(key) for file in files for key in file.shapes}
    for name in (name for name, each in own.items() if name not in saved or saved[name].shape != each.shape):
        raise CheckpointError(f"{folder} has no {name} of the shape {tuple(own[name].shape)}, as the model has.")
    return partial(module.load_state_dict, {name: saved[name] for name in own})


def _checked(model: nn.Module, adapter: Adapter) -> Callable[[], object]:
    """Refuse another base, and return what loads the adapter."""
    if (saved := adapter.record) is not None:  # the model may be inside a wrapper
        model = next((each for each in model.modules() if type(each).__name__ == saved.kind), model)
    adapter.check_fits(model)
    refuse_unsloth(model)
    record_quantised_base(model)
    restored = {} if saved is None else saved.to_restore(model, adapter.whole, adapter.refusal)
    return partial(_load, model, adapter, restored)


def _load(model: nn.Module, adapter: Adapter, restored: Mapping[str, Tensor]) -> None:
    saved, records, is_first = adapter.record, records_in(model), not overlays_in(model)
    note_choices(model, quantised_layers(model))
    set_overlays(model, {name: adapter.change(name) for name in adapter.sides})
    before_overwriting(model, adapter.whole.keys() | adapter.rows)
    if saved is not None:
        tie(model, saved.tensors.keys() | adapter.whole, saved.ties)
    elif adapter.peft_config is not None:
        tied = names_by_tensor(tensors_of(model)).values()
        tie(model, tensors_of(model), [names for names in tied if not adapter.unties(names)])
    tensors = tensors_of(model)
    for name in (*restored, *adapter.whole):
        overwrite(model, tensors[name], restored[name] if name in restored else adapter.read(name))
    for record in records.values():
        record.rows, record.rest = [], None
    for name, rows in adapter.rows.items():
        table, former = tensors[name], records[name].base
        if len(table) != (length := max(former.shape[0] if former else len(table), max(rows) + 1)):
            overwrite(model, table, functional.pad(table, (0, 0, 0, length - len(table))))
        note_new_rows(records[name], table, rows)
        table[rows] = adapter.read_rows(name).to(table)
    if saved is None:
        wanted = in_place_by_default(model) | {name for name, each in records.items() if each.trains}
        wanted |= {f"{name}.weight" for name in adapter.sides}
        for name in adapter.sides if adapter.peft_config is None else ():  # format 1 trained all its overlays
            records[f"{name}.weight"].choice = None
    else:
        wanted = {name for name, each in saved.tensors.items() if each.trains} | (
            in_place_by_default(model) - saved.tensors.keys()
        )
        for name in records.keys() & saved.tensors.keys():
            if records[name].choice is None or not is_first:
                records[name].choice = saved.tensors[name].choice
            records[name].is_new |= saved.tensors[name].is_new
    set_flags(model, wanted)
    save_as_adapter(model)
