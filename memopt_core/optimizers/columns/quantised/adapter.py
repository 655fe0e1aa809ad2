"""Saving what has been trained over a quantised base as a LoRA adapter, and reading that back.

In such an adapter, `lora_B` begins with a layer's overlay, and `lora_A` with a one-hot matrix that picks its columns.
The changes of earlier stages follow. Any other tensor that is not the base's is held whole.
"""

import json
import os
import tempfile
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from memopt_core._logs import announce
from memopt_core.base.files import ADAPTER_FILE, DeltaError, TensorFile, set_other_results_aside
from memopt_core.base.names import names_by_tensor, tensors_of
from memopt_core.base.peft_format import ADAPTER_CONFIG, PEFT_PREFIX, VLLM_RANKS, AdapterWriter, vllm_advice
from memopt_core.base.record import (
    BaseRecord,
    TensorRecord,
    changed_tensors,
    differs_only_in_rows,
    is_base_folder,
    plain_tensors,
    records_in,
)
from memopt_core.base.writing import can_take, text_config
from memopt_core.optimizers.columns.quantised import peft_lora
from memopt_core.optimizers.columns.quantised.overlay import Change, changes_in_state_dict, overlays_in, whole_modules
from memopt_core.optimizers.columns.quantised.probing import sides_of_layer
from memopt_core.optimizers.columns.quantised.trainable import with_present_flags
from memopt_core.state.checkpoint import CheckpointError

_MARK = "memopt_column_adapter"  # in the file's metadata, with the format's number
_FORMATS = ("1", "2")  # the second added the record of the base, earlier stages, and tensors outside peft's modules
_ROWS = "token_adapter.trainable_tokens_delta"  # peft's name for some rows' new values
_CONTAINERS = (nn.ModuleList, nn.ParameterList, nn.ParameterDict)  # which peft does not take whole

Folder = str | os.PathLike[str]


def _values(model: nn.Module, state_dict: Mapping[str, Tensor] | None) -> dict[str, Tensor]:
    """Return each tensor's values. Of a tied one's names, the first that has other values in `state_dict` decides."""
    tensors, values = tensors_of(model), dict[str, Tensor]()
    given = {key.replace("_orig_mod.", ""): value for key, value in (state_dict or {}).items()}
    if unknown := given.keys() - tensors.keys():
        raise ValueError(f"state_dict has {min(unknown)}, which the model lacks. Give the unwrapped model's names.")
    for tensor, names in names_by_tensor(tensors).items():
        others = (given[name] for name in names if name in given)
        other = next((each for each in others if len(names) == 1 or not torch.equal(each.to(tensor), tensor)), tensor)
        values |= dict.fromkeys(names, other.detach() if isinstance(other, nn.Parameter) else other)
    return values


def _tables_with_new_rows(model: nn.Module, values: Mapping[str, Tensor]) -> dict[tuple[str, ...], list[int]]:
    """Return the names of the tables that peft can hold as some rows, and those rows.

    peft ties the head to the embedding's rows if the configuration says so, and knows no other ties.
    """
    records, ties, found = records_in(model), bool(getattr(text_config(model), "tie_word_embeddings", False)), {}
    for names in names_by_tensor(plain_tensors(model)).values():
        record = next((records[name] for name in names if name in records and records[name].rows), None)
        layer = model.get_submodule(names[0].rpartition(".")[0])
        is_known = type(layer) in (nn.Embedding, nn.Linear) or hasattr(layer, "embed_scale")
        fits = is_known and len(names) == 1 + ties and getattr(layer, "bias", None) is None and not overlays_in(layer)
        if record and fits and differs_only_in_rows(record, values[names[0]]):
            found[tuple(names)] = record.rows
    return found


def _write(model: nn.Module, folder: Path, values: Mapping[str, Tensor]) -> None:
    overlays, changes = overlays_in(model), changes_in_state_dict(values)
    record = BaseRecord.of(
        model, with_present_flags(model, dict.fromkeys(plain_tensors(model), TensorRecord()) | records_in(model))
    )
    sizes = {name: (len(each.columns), each.earlier_rank, each.seed) for name, each in overlays.items()}
    rank = max(1, *(columns + earlier for columns, earlier, _ in sizes.values()))
    writer = AdapterWriter(model, getattr(model, "name_or_path", None), rank)
    writer.config |= {"revision": record.origin.revision} if record.origin and record.origin.revision else {}
    for name, overlay in overlays.items():
        writer.add_lora(name, *changes[name].folded(overlay.width) or ())
    changed = changed_tensors(model, values)
    tables = _tables_with_new_rows(model, values)
    for (name, *_), rows in tables.items():
        writer.add(name.removesuffix("weight") + _ROWS, values[name][rows])
    writer.config |= (
        {"trainable_token_indices": {names[0].removesuffix(".weight"): rows for names, rows in tables.items()}}
        if tables
        else {}
    )
    changed -= {name for names in tables for name in names}
    able = [name for name, module in whole_modules(model).items() if not isinstance(module, _CONTAINERS)]
    able = [name for name in able if not any(f"{name}.weight" in names for names in tables)]
    held = tuple({name.rpartition(".")[0] for name in changed}.intersection(able))
    whole = [name for name in able if name.endswith(held)]  # peft matches them by their ends
    changed.update(key for name in whole for key in model.get_submodule(name).state_dict(prefix=f"{name}."))
    for name in changed:  # peft writes those outside its modules into the base
        path, _, attribute = name.rpartition(".")
        writer.add(f"{path}.base_layer.{attribute}" if path in overlays else name, values[name])
    metadata = {_MARK: _FORMATS[-1], "record": record.to_json(), "overlays": json.dumps(sizes)}
    metadata["rows"] = json.dumps(writer.config.get("trainable_token_indices"))
    if hasattr(config := getattr(model, "config", None), "to_json_string"):  # for `memopt merge`
        settings = json.loads(config.to_json_string(use_diff=False))  # type: ignore[union-attr]
        metadata["config"] = json.dumps(settings | {"architectures": [type(model).__name__]})
    folder.mkdir(parents=True, exist_ok=True)
    writer.write(folder, [*overlays], whole, **metadata)
    if (generation := getattr(model, "generation_config", None)) is not None:  # training may change the end token
        generation.to_json_file(folder / "generation_config.json")
    set_other_results_aside(folder, "adapter")
    if not folder.name.startswith("checkpoint-"):
        others = [*changed, *(names[0] for names in tables)]
        refusal = f"vLLM refuses it, since it holds more than LoRA's factors, such as {min(others, default='')}."
        advice = refusal if others else vllm_advice(rank)
        remedy = " To serve it, use `memopt merge`." * bool(others or rank > VLLM_RANKS[-1])
        announce(f"Saved a LoRA adapter of rank {rank} in {folder}. {advice}{remedy}")


def save_adapter(model: nn.Module, folder: Folder, state_dict: Mapping[str, Tensor] | None = None) -> None:
    """Write what has been trained over a quantised base as a LoRA adapter. `model.save_pretrained()` does this.

    Args:
        model: A quantised model that `column_adafactor` or `stream_adafactor` has been set up on.
        folder: Where to write, which must not be the base's own folder. An earlier result there is replaced.
        state_dict: Values to save in place of the model's own, such as an average's.
    """
    if not overlays_in(model):
        raise ValueError("This model has not been trained over quantised layers. `memopt diff` exports other models.")
    values, path = _values(model, state_dict), Path(folder)
    if is_base_folder(model, path):
        _write(
            model,
            beside := Path(tempfile.mkdtemp(prefix=f"{path.resolve().name}-adapter-", dir=path.resolve().parent)),
            values,
        )
        raise ValueError(f"{folder} holds the base, which would then always load with the adapter. It is in {beside}.")
    _write(model, path, values)


def _save_pretrained(
    model: nn.Module, save_directory: Folder, is_main_process: bool = True, state_dict: Any = None, **options: Any
) -> None:
    if options.get("push_to_hub"):
        raise ValueError("Call push_to_hub() itself, since save_pretrained() only writes the adapter here.")
    if is_main_process:
        save_adapter(model, save_directory, state_dict)


def _refuse_dequantising(*_: Any, **__: Any) -> None:
    raise ValueError("dequantize() would drop all that was trained. Use save_pretrained(), and then `memopt merge`.")


def save_as_adapter(model: nn.Module) -> None:
    """Make `save_pretrained` write the adapter, since `from_pretrained` would drop a whole model's overlays."""
    for module in (each for each in model.modules() if hasattr(type(each), "base_model_prefix") and overlays_in(each)):
        vars(module).update(save_pretrained=partial(_save_pretrained, module), dequantize=_refuse_dequantising)


class Adapter:
    """A folder that `save_adapter` or peft wrote. Its tensors are read one at a time."""

    def __init__(self, folder: Folder) -> None:
        self.folder = folder
        try:
            self._file = TensorFile(Path(folder, ADAPTER_FILE))
        except DeltaError as error:
            raise CheckpointError(f"{folder} has no readable {ADAPTER_FILE}: {error.__cause__}") from error
        metadata = self._file.metadata
        if metadata.get(_MARK, _FORMATS[-1]) not in _FORMATS:
            raise CheckpointError(f"A later memopt wrote the adapter in {folder}. Upgrade, or load it with peft.")
        self.peft_config = None if _MARK in metadata else self._read_peft_config()
        self.config = metadata.get("config")  # the text of the trained model's config.json
        self.record = BaseRecord.from_json(metadata["record"]) if "record" in metadata else None
        self._sizes = json.loads(metadata.get("overlays", "{}"))
        self._keys = {key.removeprefix(PEFT_PREFIX).replace(".base_layer.", "."): key for key in self._file.shapes}
        self.whole = {
            name: self._file.shapes[key] for name, key in self._keys.items()
        }  # the shapes of those held whole
        self.rows: dict[str, list[int]] = {}  # of each table of which only these are held
        for key in [key for key in self.whole if key.endswith(_ROWS)]:
            del self.whole[key]
            self.rows[key.removesuffix(_ROWS) + "weight"] = self._rows_of(key.removesuffix(f".{_ROWS}"))
        self.sides: dict[str, tuple[int, int]] = {}  # of each layer with an overlay
        for name in [key.removesuffix(".lora_A.weight") for key in self.whole if key.endswith(".lora_A.weight")]:
            down, up = (self.whole.pop(f"{name}.lora_{side}.weight") for side in "AB")
            self.sides[name] = up[0], down[1]

    def _read_peft_config(self) -> dict[str, Any]:
        try:
            config: dict[str, Any] = json.loads(Path(self.folder, ADAPTER_CONFIG).read_bytes())
        except (OSError, ValueError) as error:
            raise CheckpointError(f"{self.folder} has no readable {ADAPTER_CONFIG}: {error}") from error
        self._refuse_if(peft_lora.obstacle_in(config))
        return config

    def _refuse_if(self, obstacle: str | None) -> None:
        if obstacle:
            raise CheckpointError(f"memopt cannot take the adapter in {self.folder}: {obstacle}. {peft_lora.REMEDY}")

    def _rows_of(self, table: str) -> list[int]:
        config = self.peft_config
        rows = config["trainable_token_indices"] if config else json.loads(self._file.metadata["rows"])
        return rows if isinstance(rows, list) else next(each for key, each in rows.items() if table.endswith(key))

    def unties(self, names: Sequence[str]) -> bool:
        """Return whether tensors that the base ties were trained apart, as peft's `modules_to_save` are."""
        held = [self.read(name) for name in names if len(names) > 1 and name in self.whole]
        copies = (
            self.peft_config
            and self.peft_config.get("modules_to_save")
            and not self.peft_config.get("ensure_weight_tying")
        )
        return bool(copies and 0 < len(held) < len(names)) or not all(torch.equal(held[0], each) for each in held)

    def read(self, name: str) -> Tensor:
        return self._file.read(self._keys[name])

    def read_rows(self, name: str) -> Tensor:
        return self.read(name.removesuffix("weight") + _ROWS)

    def change(self, layer: str) -> Change:
        down, up = (self.read(f"{layer}.lora_{side}.weight") for side in "AB")
        if self.peft_config is not None:
            return peft_lora.as_change(down, up, peft_lora.scale_of(self.peft_config, layer, len(down)))
        count, rank, seed = self._sizes.get(layer) or (int(down.count_nonzero()), 0, None)
        earlier = (down[count : count + rank].clone(), up[:, count : count + rank].contiguous()) if rank else None
        return Change(down[:count].nonzero()[:, 1].int(), up[:, :count], earlier, seed)

    def refusal(self, cause: str) -> CheckpointError:
        remedy = f" It was trained on {self.record.describe_origin()}: load that as the run did." if self.record else ""
        return CheckpointError(f"The adapter in {self.folder} does not fit this model: {cause}.{remedy}")

    def check_fits(self, model: nn.Module) -> None:
        """Refuse a model of other names or shapes."""
        modules, tensors = dict(model.named_modules()), tensors_of(model)
        if self.peft_config is not None:
            wrapped = {*self.sides, *(name.partition(".lora_embedding_")[0] for name in self.whole)}
            self._refuse_if(peft_lora.obstacle_among(model, map(modules.__getitem__, wrapped & modules.keys())))
        for name, sides in self.sides.items():
            if sides_of_layer(modules.get(name)) != sides:
                raise self.refusal(f"the model has no linear layer {name} of {sides[0]} outputs and {sides[1]} inputs")
        if absent := self.rows.keys() - tensors.keys():
            raise self.refusal(f"the model has no {min(absent)}")
        for name, shape in self.whole.items():
            if name not in tensors or not can_take(model, tensors[name], shape):
                raise self.refusal(f"the model has no {name} of the shape {shape}")
