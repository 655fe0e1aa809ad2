"""Putting a delta on a model in memory, and taking it off again."""

import weakref
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import PretrainedConfig

from memopt_integrations.deltas.delta_file import Delta, dtype_name
from memopt_integrations.deltas.files import DeltaError, PathLike
from memopt_integrations.deltas.forms import Change, digest, encode, patch_
from memopt_integrations.deltas.names import Locator
from memopt_integrations.deltas.settings import changed_settings, is_free, is_vocabulary_size, settings_like
from memopt_integrations.deltas.tracking import changes_in

_REBUILD = "Write the tuned model with `memopt apply`, and load that."
_OTHER_WAY = "Or write the tuned model with `memopt apply`, and load that."
_LOAD_AS_TUNED = f"Load the base with the tuned model's class and num_labels. {_OTHER_WAY}"


class _Undo(NamedTuple):
    name: str
    change: Change  # on the CPU, and about as small as the delta's
    digest: str  # of the tuned tensor, to notice later edits


_UNDOS: "weakref.WeakKeyDictionary[nn.Module, list[_Undo]]" = weakref.WeakKeyDictionary()


def _tensors_of(model: nn.Module) -> dict[str, Tensor]:
    return {name: each for name, each in model.state_dict(keep_vars=True).items() if isinstance(each, Tensor)}


def _vocabulary_size(model: nn.Module) -> int | None:
    config = getattr(model, "config", None)
    return getattr(config.get_text_config(), "vocab_size", None) if isinstance(config, PretrainedConfig) else None


def _write(model: Any, tensor: Tensor, values: Tensor) -> None:
    """Overwrite a tensor, resizing the vocabulary if need be. It stays the same object, so that ties hold."""
    if tensor.shape == values.shape:
        tensor.copy_(values)
        return
    tensor.data, tensor.grad = values.to(tensor.device), None
    for module in model.modules():
        if isinstance(module, nn.Embedding | nn.Linear) and module.weight is tensor:
            setattr(module, "num_embeddings" if isinstance(module, nn.Embedding) else "out_features", len(values))
    model.config.get_text_config().vocab_size = len(values)  # the loss reads it


def _match_tensors(model: nn.Module, delta: Delta) -> dict[str, str]:
    """Map each of the model's tensors to its name in the delta, with one name for tied ones."""
    tensors = _tensors_of(model)
    locator, places = Locator(model), {}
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
        is_vocabulary = tensor.shape[:1] == (_vocabulary_size(model),) and list(tensor.shape[1:]) == record.shape[1:]
        if list(tensor.shape) != record.shape and not is_vocabulary:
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
    listed = [
        f"{key}={wanted[key]!r}" for key in sorted(lacking) if not (is_free(key, model) or is_vocabulary_size(key))
    ]
    if listed:
        raise DeltaError(f"The tuned config.json differs. Load the base with {', '.join(listed)}. {_OTHER_WAY}")


def _tuned(delta: Delta, name: str, tensor: Tensor) -> Tensor:
    """Return the tuned tensor in the model's dtype, as loading the tuned model in that dtype would give it."""
    record, change = delta.records[name], delta.change(name)
    if record.source is None:
        return change.parts["values"].to(tensor.device, tensor.dtype, copy=True)
    if not record.can_start_from(tensor):
        raise delta.wrong_base("This model", f"its {name} has the shape {tuple(tensor.shape)}")
    start, own = record.start(tensor), dtype_name(tensor.dtype)
    dtype = tensor.dtype if own in record.start_digests else record.dtype
    if digest(start, dtype=dtype) != record.start_digests[dtype_name(dtype)]:
        raise delta.wrong_base("This model", f"its {name}, in {own}, has other values")
    return patch_(start, change).to(tensor.dtype)


def _undo(place: str, old: Tensor, new: Tensor) -> _Undo:
    change = encode(new, old) if old.shape == new.shape else Change("whole", {"values": old})
    parts = {name: part.to("cpu", copy=True) for name, part in change.parts.items()}
    return _Undo(place, change._replace(parts=parts), digest(new))


def _restore(model: nn.Module, undos: list[_Undo]) -> None:
    tensors = _tensors_of(model)
    for name, change, _ in reversed(undos):
        tensor = tensors[name]
        _write(model, tensor, change.parts["values"] if change.form == "whole" else patch_(tensor.contiguous(), change))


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
    changes, tensors = Delta(changes_in(delta) or delta), _tensors_of(model)
    if changes.is_from_a_run:
        raise DeltaError(f"{delta} is a run's checkpoint. Call load_changes(), or make a delta with `memopt diff`.")
    places = _match_tensors(model, changes)
    _check_settings(model, changes)
    undos: list[_Undo] = []
    try:
        for place, name in places.items():
            tensor = tensors[place]
            new = _tuned(changes, name, tensor.detach())
            if (undo := _undo(place, tensor.detach(), new)).change.form != "same":
                undos.append(undo)
                _write(model, tensor, new)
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
    tensors = _tensors_of(model)
    for undo in _UNDOS[model]:
        if undo.name not in tensors or digest(tensors[undo.name]) != undo.digest:
            raise DeltaError(f"{undo.name} was trained or cast after the delta went on. Load the base again.")
    _restore(model, _UNDOS.pop(model))
