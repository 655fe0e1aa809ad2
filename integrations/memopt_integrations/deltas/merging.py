"""Writing a tuned model from its base and what a run saved: an adapter over a quantised base, or its changes."""

import json
import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor
from torch.nn.functional import pad

from memopt_core.binding import (
    Adapter,
    BaseRecord,
    DeltaError,
    Overrides,
    SavedTensors,
    add_change_,
    checksum_of_rest,
    fill_stochastically,
    is_transposed,
    names_by_tensor,
    tensors_of,
    weight_files,
)
from memopt_integrations.base.config import read_config, with_infinities, with_parts
from memopt_integrations.base.files import ModelFiles
from memopt_integrations.base.model import build_on_meta, suppress_logs
from memopt_integrations.base.names import conversions_of
from memopt_integrations.base.tensor_files import PathLike, staged
from memopt_integrations.base.writing import LARGEST_SHARD, write_model
from memopt_integrations.deltas.delta_file import Delta
from memopt_integrations.deltas.forms import HALVES, fitted, marks_of, patch_


class _Base:
    """The trained `model` on the meta device, and the base's tensors by their names in it."""

    def __init__(self, files: ModelFiles, config: Any, dtype: torch.dtype, trust_remote_code: bool) -> None:
        self.files = files
        with suppress_logs():
            self.model: Any = build_on_meta(config, dtype, trust_remote_code)
        self.tensors = tensors_of(self.model)
        own = read_config(str(files.folder), trust_remote_code)
        # Some types of model load as another's class, with their own renamings.
        is_part = type(config) in map(type, with_parts(own))
        with Overrides().set(config, "model_type", config.model_type if is_part else own.model_type):
            self._saved = SavedTensors(files.folder, self.model, conversions_of(self.model))
        self._ties: dict[str, Sequence[str]] = {}
        tied = getattr(self.model, "_tied_weights_keys", None)
        self._sources = (
            tied if isinstance(tied, dict) and getattr(own.get_text_config(), "tie_word_embeddings", False) else {}
        )

    def tie_as_trained(self, record: BaseRecord | None, are_apart: Callable[[list[str]], bool]) -> None:
        """Without a record, the configuration's ties hold, except between tensors that were saved apart."""
        own: Iterable[list[str]] = (names for names in names_by_tensor(self.tensors).values() if not are_apart(names))
        self._ties = {name: names for names in (record.ties if record else own) for name in names}

    def tied_with(self, name: str) -> Sequence[str]:
        return self._ties.get(name, [name])

    def source(self, name: str) -> str | None:
        """Return a tensor's name in the files, which may tie a head that was untied for training."""
        return next(
            (each for each in (name, *self.tied_with(name), self._sources.get(name)) if each in self._saved.shapes),
            None,
        )

    def read(self, name: str) -> Tensor | None:
        """Return a copy, since a mapped tensor would keep the pages around it in memory."""
        return None if (source := self.source(name)) is None else self._saved.read(source).clone()

    def write(self, make: Callable[[str], Tensor | None], run: Path, output: Path) -> None:
        sizes = [path.stat().st_size for path in weight_files(self.files.folder)]
        limit = min(max(sizes), LARGEST_SHARD) if len(sizes) > 1 else LARGEST_SHARD
        with suppress_logs():
            write_model(self.model, make, self.tied_with, output, limit)
        self.files.copy_side_files(run, output)


def write_changed(base: PathLike, delta: Delta, output: Path, trust_remote_code: bool) -> ModelFiles:
    """Write the model of a checkpoint that `save=changes` wrote, and return its base."""
    if not ((run := delta.path.parent) / "config.json").is_file():
        raise DeltaError(
            f"{run} has no config.json, so its model is none of Transformers'. Build the model as for "
            "training, and call memopt_integrations.deltas.load_changes(model, checkpoint)."
        )
    files, config = ModelFiles(base, delta.run), read_config(str(run), trust_remote_code)
    trained_in = max(delta.records.values(), key=lambda record: torch.Size(record.shape).numel()).dtype
    before = _Base(files, config, trained_in, trust_remote_code)
    before.tie_as_trained(delta.run, lambda names: len(delta.records.keys() & names) > 1)
    if unknown := delta.records.keys() - before.tensors.keys():
        raise DeltaError(f"{type(before.model).__name__} would not load {min(unknown)}. Call load_changes() instead.")

    def make(name: str) -> Tensor:
        stored = next((each for each in before.tied_with(name) if each in delta.records), None)
        if stored is None or delta.records[stored].shape != list(before.tensors[name].shape):
            raise DeltaError(f"The run's config.json does not describe its {name}. Call load_changes() instead.")
        record, change = delta.records[stored], delta.change(stored)
        if change.form == "whole":
            return change.parts["values"]
        if (old := before.read(name)) is None or old.dim() != len(record.shape):
            raise delta.wrong_base(files.name, f"it has no {name}")
        kept, marks = list(map(min, old.shape, record.shape)), marks_of(change, record.shape)
        for loaded_in in (old.dtype, *HALVES):  # it may have been cast after it was loaded
            if (
                checksum_of_rest(start := fitted(old.to(loaded_in), kept, record.shape, record.dtype), marks)
                == record.rest
            ):
                return patch_(start, change)
        raise delta.wrong_base(files.name, f"its {name} has other values")

    before.write(make, run, output)
    return files


def _trained_config(adapter: Adapter, base: Any) -> Any:
    """Return the trained model's configuration, which may have other labels or tokens, or be a part of the base's."""
    if adapter.config is None:  # peft's does not say. Its tables show any added tokens
        for name in (
            name for name in adapter.whole if "embed" in name or name.endswith(("lm_head.weight", "wte.weight"))
        ):
            text = base.get_text_config()
            text.vocab_size = max(text.vocab_size, adapter.whole[name][0])
        return base
    settings = json.loads(adapter.config, object_hook=with_infinities)
    for key in ("quantization_config", "use_cache"):  # training turns the second off
        settings.pop(key, None)
    own = getattr(getattr(transformers, settings.get("architectures", [""])[0], None), "config_class", None)
    kinds = (type(part) for part in with_parts(base) if type(part).model_type == settings.get("model_type"))
    if (kind := next(kinds, own)) is None:
        raise adapter.refusal(f"it was not trained on a {base.model_type} model")
    try:
        config = kind.from_dict(settings)
    except Exception as error:  # Transformers has no one type for a configuration that it rejects
        raise DeltaError(f"Transformers would not load the trained model's configuration: {error}") from error
    for part in with_parts(config):
        vars(part).pop("quantization_config", None)
    return config


def _merged(adapter: Adapter, before: _Base, name: str) -> Tensor | None:
    layer, like, record = name.removesuffix(".weight"), before.tensors[name], adapter.record
    held = next((each for each in before.tied_with(name) if each in adapter.whole), None)
    is_flipped = like.dim() == 2 and is_transposed(before.model.get_submodule(name.rpartition(".")[0]))
    tensor = before.read(name)
    if record and tensor is not None and not record.accepts(str(before.source(name)), tensor, is_flipped, bool(held)):
        raise adapter.refusal(f"{before.files.name} has another {name}")
    if held is not None:
        values, dtype = adapter.read(held), like.dtype if tensor is None else tensor.dtype
        tensor = values.to(dtype)
        if values.is_floating_point() and values.dtype != dtype and values.dim():
            fill_stochastically(values.__getitem__, tensor, name)
    if tensor is not None and (table := next((each for each in before.tied_with(name) if each in adapter.rows), None)):
        rows, values = adapter.rows[table], adapter.read_rows(table)
        tensor = pad(tensor, (0, 0, 0, max(0, max(rows) + 1 - len(tensor))))
        tensor[rows] = fill_stochastically(values.__getitem__, tensor[rows], name)
    if tensor is None or tensor.shape != like.shape:
        if tensor is None and any(re.search(each, name) for each in before.model._keys_to_ignore_on_load_missing or ()):
            return None
        raise adapter.refusal(f"{before.files.name} has no {name} of the trained model's shape")
    if layer in adapter.sides:
        add_change_(tensor.T if is_flipped else tensor, adapter.change(layer), name)
    return tensor


@torch.no_grad()
def merge(base: PathLike, adapter: PathLike, output: PathLike, *, trust_remote_code: bool = False) -> Path:
    """Write the unquantised model with an adapter's changes added, and return its folder.

    Args:
        base: The unquantised checkpoint: a folder or a name on the hub.
        adapter: The folder that training over a quantised base wrote.
        output: The folder to write, which must be new or empty.
        trust_remote_code: Run the model's own code, if it has any.
    """
    with staged(output, is_folder=True) as draft:
        saved = Adapter(Path(adapter).expanduser())
        files = ModelFiles(base, saved.record)
        if getattr(config := read_config(str(files.folder), trust_remote_code), "quantization_config", None):
            raise DeltaError(
                f"{files.name} is quantised, and rounding would lose most of the change. Give the unquantised "
                "checkpoint that it was made from."
            )
        largest = max(
            (name for name in files.shapes if "/" not in name), key=lambda name: torch.Size(files.shapes[name]).numel()
        )
        before = _Base(files, _trained_config(saved, config), files.read(largest).dtype, trust_remote_code)
        saved.check_fits(before.model)
        before.tie_as_trained(saved.record, saved.unties)
        before.write(lambda name: _merged(saved, before, name), Path(saved.folder), draft)
    return Path(output)
