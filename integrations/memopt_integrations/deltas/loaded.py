"""Putting a delta on a model in memory, and taking it off again."""

import weakref
from collections.abc import Mapping

import torch
from torch import Tensor, nn
from transformers import PretrainedConfig

from memopt_core.binding import DeltaError, can_take, digest, overwrite
from memopt_integrations.base.config import (
    as_keywords,
    changed_settings,
    is_vocabulary_size,
    settings_like,
)
from memopt_integrations.base.names import Locator
from memopt_integrations.base.tensor_files import PathLike
from memopt_integrations.deltas.delta_file import Delta, changes_in, dtype_name
from memopt_integrations.deltas.forms import UndoLog, bits

_REBUILD = "Write the tuned model with `memopt apply`, and load that."
_OTHER_WAY = "Or write the tuned model with `memopt apply`, and load that."
_LOAD_AS_TUNED = f"Load the base with the tuned model's class and num_labels. {_OTHER_WAY}"

# Each changed tensor's log, with the digest of its tuned values, by which later edits are noticed.
_Undos = dict[str, tuple[UndoLog, str]]
_UNDOS: "weakref.WeakKeyDictionary[nn.Module, _Undos]" = weakref.WeakKeyDictionary()


def _match_tensors(model: nn.Module, delta: Delta) -> dict[str, str]:
    """Map each of the model's tensors to its name in the delta, with one name for tied ones."""
    tensors, locator, places = model.state_dict(keep_vars=True), Locator(model), {}
    claimed: dict[Tensor, str] = {}
    for name, record in delta.records.items():
        if locator.is_rearranged(name):
            raise DeltaError(f"Transformers fuses or rearranges {name} as it loads this model. {_REBUILD}")
        if (place := locator.place(name)) is None:
            if record.form == "same":  # such as a mask that older releases of Transformers saved
                continue
            raise DeltaError(f"The delta changes {name}, which this model lacks. {_LOAD_AS_TUNED}")
        tensor = tensors[place]
        if tensor.is_meta or type(tensor) not in (Tensor, nn.Parameter):
            raise DeltaError(f"{place} is offloaded, sharded or quantised. Apply the delta before that. {_OTHER_WAY}")
        if not can_take(model, tensor, record.shape):
            raise DeltaError(f"{place} is {list(tensor.shape)} here, and {record.shape} when tuned. {_LOAD_AS_TUNED}")
        first = claimed.setdefault(tensor, name)
        if first == name:
            places[place] = name
        elif delta.records[first].digest != record.digest:
            raise DeltaError(f"This model ties {name} to {first}, and the tuned one does not. {_REBUILD}")
    if extra := [name for name, param in model.named_parameters() if param not in claimed]:
        raise DeltaError(f"This model has {extra[0]}, which the tuned one lacks or ties. {_LOAD_AS_TUNED}")
    return places


def _check_settings(model: nn.Module, delta: Delta) -> None:
    """Raise if the model lacks a setting that the fine-tune changed. The caller's other overrides stand."""
    own = getattr(model, "config", None)
    if not (isinstance(own, PretrainedConfig | Mapping) and delta.base_config and "config.json" in delta.files):
        return
    texts = delta.base_config, delta.unpacked("file/config.json")
    base, tuned = (settings_like(own, text) for text in texts)
    lacking = changed_settings(base, tuned).keys() & (wanted := changed_settings(own, tuned)).keys()
    if listed := as_keywords({key: wanted[key] for key in lacking if not is_vocabulary_size(key)}, model):
        raise DeltaError(f"The tuned config.json differs. Load the base with {listed}. {_OTHER_WAY}")


def _tuned(delta: Delta, name: str, tensor: Tensor) -> Tensor:
    """Return the tuned tensor in the model's dtype, as loading the tuned model in that dtype would give it."""
    if (record := delta.records[name]).source is None:
        return delta.change(name).parts["values"].to(tensor, copy=True)
    dtype = tensor.dtype if dtype_name(tensor.dtype) in record.start_digests else record.dtype
    return delta.patched(name, tensor.clone(), "This model", dtype).to(tensor.dtype)


def _restore(model: nn.Module, undos: _Undos) -> None:
    tensors = model.state_dict(keep_vars=True)
    for name, (log, _) in undos.items():
        overwrite(model, tensors[name], log.reverted(tensors[name]))


class AppliedDelta:
    """The handle that `apply_delta` returns. `remove()`, or the end of a `with` block, restores the base."""

    def __init__(self, model: nn.Module) -> None:
        self._model, self._undos = model, _UNDOS[model]

    def remove(self) -> None:
        if _UNDOS.get(self._model) is self._undos:
            remove_delta(self._model)

    def __enter__(self) -> "AppliedDelta":
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()


@torch.no_grad()
def apply_delta(model: nn.Module, delta: PathLike) -> AppliedDelta:
    """Give a loaded base the tuned model's weights, in place, and return an `AppliedDelta`.

    Args:
        model: The base model. After an error, it is as it was.
        delta: The file that `diff` wrote.
    """
    if not isinstance(model, nn.Module):
        raise DeltaError(f"A {type(model).__name__} is no torch module. {_REBUILD}")
    if model in _UNDOS:
        raise DeltaError("This model already has a delta on it. Call remove_delta(model) first.")
    changes, tensors = changes_in(delta) or Delta(delta), model.state_dict(keep_vars=True)
    if changes.is_from_a_run:
        raise DeltaError(f"{delta} is a run's checkpoint. Call load_changes(), or make a delta with `memopt diff`.")
    places = _match_tensors(model, changes)
    _check_settings(model, changes)
    undos: _Undos = {}
    try:
        for place, name in places.items():
            tensor = tensors[place]
            new = _tuned(changes, name, old := tensor.detach())
            marks = bits(old) != bits(new) if old.shape == new.shape else torch.tensor(True)
            if marks.any():
                (log := UndoLog()).keep(old, marks)
                undos[place] = log, digest(new)
                overwrite(model, tensor, new)
    except BaseException:
        _restore(model, undos)
        raise
    _UNDOS[model] = undos
    return AppliedDelta(model)


@torch.no_grad()
def remove_delta(model: nn.Module) -> None:
    """Restore the base's weights, bit for bit.

    Args:
        model: A model that `apply_delta` changed, and that has not been trained or cast since.
    """
    if model not in _UNDOS:
        raise DeltaError("This model has no delta on it. Only what apply_delta() put on can be taken off.")
    tensors = model.state_dict(keep_vars=True)
    for name, (_, tuned) in _UNDOS[model].items():
        if name not in tensors or digest(tensors[name]) != tuned:
            raise DeltaError(f"{name} was trained or cast after the delta went on. Load the base again.")
    _restore(model, _UNDOS.pop(model))
