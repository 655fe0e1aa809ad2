"""LoRA adapters in peft's format, and what has been trained over a quantised base as one.

In such an adapter, `lora_B` is a layer's overlay, and `lora_A` is a one-hot matrix that picks its columns.
"""

import json
import os
import zlib
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from memopt_core._compat import class_name
from memopt_core._logs import logger
from memopt_core.engine.roles import own_quantised_tensors, roles_in
from memopt_core.kernels.interface import compute_dtype
from memopt_core.kernels.noise import noise_key
from memopt_core.kernels.reference.rounding import rounded
from memopt_core.optimizers.columns.quantised.overlay import add_overlays, overlays_in, sides_of_layer, whole_modules
from memopt_core.state.checkpoint import CheckpointError

ADAPTER_FILE = "adapter_model.safetensors"
NEW_ROLES = ("task_head", "pooler")  # the base's files may lack these, so they train and are saved whole

_PREFIX = "base_model.model."
_MARK = "memopt_column_adapter"  # in the file's metadata, with the format's number
_IS_HELD = "is_held_by_adapter"
_WHOLE_MODEL_FILES = ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin")

Folder = str | os.PathLike[str]


class AdapterWriter:
    """Collects a model's adapter and writes it.

    Zeros pad all layers to one rank, and alpha equals it, since servers disagree on the scale of any other adapter.
    """

    def __init__(self, model: nn.Module, base: str | None, rank: int) -> None:
        self._model, self._rank, kind = model, rank, type(model)
        self._tensors: dict[str, Tensor] = {}
        self.config: dict[str, Any] = {
            "r": rank,
            "base_model_name_or_path": base,
            # peft's other task types add their own guesses to `modules_to_save`.
            "task_type": "CAUSAL_LM" if kind.__name__.endswith(("ForCausalLM", "LMHeadModel")) else None,
            "auto_mapping": {"base_model_class": kind.__name__, "parent_library": kind.__module__},
            "inference_mode": True,
        }

    def add(self, name: str, tensor: Tensor) -> None:
        self._keep(_PREFIX + name, tensor)

    def add_lora(self, name: str, down: Tensor, up: Tensor) -> None:
        """Add a layer's change `up @ down`, which has a row for each output and a column for each input."""
        layer, padding = self._model.get_submodule(name), self._rank - len(down)
        form = "{}.lora_embedding_{}" if type(layer) is nn.Embedding else "{}.lora_{}.weight"
        self.add(form.format(name, "A"), functional.pad(down, (0, 0, 0, padding)))
        self.add(form.format(name, "B"), functional.pad(up, (0, padding)))
        self.config |= {"peft_type": "LORA", "lora_alpha": self._rank}
        self.config |= {"fan_in_fan_out": True} if class_name(layer) == "Conv1D" else {}

    def write(self, folder: Path, wrapped: list[str], whole: list[str], **metadata: str) -> None:
        """Write the files, given the layers that peft must wrap and those that the adapter holds whole."""
        self._save(folder / ADAPTER_FILE, {"format": "pt", **metadata})
        config = self.config | {"target_modules": wrapped, "modules_to_save": whole or None}
        (folder / "adapter_config.json").write_text(json.dumps(config, indent=2))

    def _keep(self, key: str, tensor: Tensor) -> None:
        self._tensors[key] = tensor.to("cpu", copy=True).contiguous()  # a copy, since safetensors refuses tied weights

    def _save(self, path: Path, metadata: dict[str, str]) -> None:
        from safetensors.torch import save_file

        save_file(self._tensors, path, metadata)


def hold_whole(module: nn.Module) -> None:
    """Make adapters hold this module whole from now on, even if it is frozen later."""
    setattr(module, _IS_HELD, True)


def _is_held(module: nn.Module) -> bool:
    return getattr(module, _IS_HELD, False) or any(param.requires_grad for param in module.parameters())


def _pretrained_models(model: nn.Module) -> list[nn.Module]:
    """Return the Transformers models that have overlays. Each is saved as an adapter."""
    return [each for each in model.modules() if hasattr(type(each), "base_model_prefix") and overlays_in(each)]


def unsavable(model: nn.Module) -> set[Tensor]:
    """Return the parameters that must stay frozen, since no adapter could hold them."""
    layers = [model.get_submodule(name) for name in overlays_in(model)]
    inside: set[Tensor] = {param for module in (*_pretrained_models(model), *layers) for param in module.parameters()}
    inside |= {param for each in model.modules() if any(own_quantised_tensors(each)) for param in each.parameters()}
    holders = *whole_modules(model).values(), *overlays_in(model).values()
    return inside - {param for module in holders for param in module.parameters()}


def former_vocabulary_size(model: Any) -> int | None:
    """Return the number of tokens in the base's files, if the model has been resized since it was loaded."""
    with suppress(AttributeError, OSError, ValueError):  # a model with no vocabulary, or no files
        saved = type(model.config).from_pretrained(model.name_or_path, local_files_only=True)
        if (size := saved.get_text_config().vocab_size) != model.config.get_text_config().vocab_size:
            return int(size)
    return None


def resized_embeddings(model: Any) -> list[nn.Module]:
    """Return the embeddings and the head, if they have other tokens than the base's files."""
    if former_vocabulary_size(model) is None:
        return []
    return [each for each in (model.get_input_embeddings(), model.get_output_embeddings()) if each is not None]


def save_adapter(model: nn.Module, folder: Folder) -> None:
    """Write what has been trained over a quantised base as a LoRA adapter. `model.save_pretrained()` does this.

    Args:
        model: A quantised model that `column_adafactor` has been set up on.
        folder: Where to write. An earlier adapter there is replaced.
    """
    if not (overlays := overlays_in(model)):
        raise ValueError("This model has not been trained over quantised layers. `memopt diff` exports other models.")
    rank = max(len(overlay.columns) for overlay in overlays.values())
    writer = AdapterWriter(model, getattr(model, "name_or_path", None), rank)
    for name, overlay in overlays.items():
        values, columns = overlay.weight.detach().cpu(), overlay.columns.long().cpu()
        writer.add_lora(name, functional.one_hot(columns, overlay.width).to(values.dtype), values)
    resized = resized_embeddings(model)
    whole = {name: module for name, module in whole_modules(model).items() if _is_held(module) or module in resized}
    for name, module in whole.items():
        for key, value in module.state_dict(prefix=f"{name}.").items():
            writer.add(key, value)
    metadata = {_MARK: "1"}
    if hasattr(config := getattr(model, "config", None), "to_json_string"):  # for `memopt merge`
        settings = json.loads(config.to_json_string(use_diff=False))  # type: ignore[union-attr]
        metadata["config"] = json.dumps(settings | {"architectures": [type(model).__name__]})
    if stale := [name for name in _WHOLE_MODEL_FILES if Path(folder, name).exists()]:
        logger.warning(f"{folder} also has a {stale[0]}, which from_pretrained() may load too. Move one of them.")
    Path(folder).mkdir(parents=True, exist_ok=True)
    writer.write(Path(folder), [*overlays], [*whole], **metadata)
    if (generation := getattr(model, "generation_config", None)) is not None:  # training may change the end token
        generation.to_json_file(Path(folder, "generation_config.json"))


def _save_pretrained(model: nn.Module, save_directory: Folder, is_main_process: bool = True, **options: Any) -> None:
    if options.get("push_to_hub"):
        raise ValueError("Call push_to_hub() itself, since save_pretrained() only writes the adapter here.")
    if is_main_process:
        save_adapter(model, save_directory)


def _refuse_dequantising(*_: Any, **__: Any) -> None:
    raise ValueError("dequantize() would drop all that was trained. Use save_pretrained(), and then `memopt merge`.")


def save_as_adapter(model: nn.Module) -> None:
    """Make `save_pretrained` write the adapter, since `from_pretrained` would drop a whole model's overlays."""
    for module in _pretrained_models(model):
        vars(module).update(save_pretrained=partial(_save_pretrained, module), dequantize=_refuse_dequantising)


class Adapter:
    """The contents of a folder that `save_adapter` wrote."""

    def __init__(self, folder: Folder) -> None:
        from safetensors import SafetensorError, safe_open

        self.folder = folder
        try:
            with safe_open(Path(folder, ADAPTER_FILE), "pt") as file:
                metadata = file.metadata() or {}
                self.whole = {key.removeprefix(_PREFIX): file.get_tensor(key) for key in file.offset_keys()}
        except (SafetensorError, OSError) as error:
            raise CheckpointError(f"{folder} has no readable {ADAPTER_FILE}: {error}") from error
        if metadata.get(_MARK) != "1":
            raise CheckpointError(
                f"The adapter in {folder} was not written by this memopt's training over a quantised base. "
                "Load or merge it with peft."
            )
        self.config: dict[str, Any] | None = json.loads(metadata.get("config", "null"))
        self.changes: dict[str, tuple[Tensor, Tensor]] = {}  # each layer's columns, and what is added to them
        self.sides: dict[str, tuple[int, int]] = {}
        for name in [key.removesuffix(".lora_A.weight") for key in self.whole if key.endswith(".lora_A.weight")]:
            picking, values = (self.whole.pop(f"{name}.lora_{side}.weight") for side in "AB")
            columns = picking.nonzero()[:, 1]
            self.changes[name] = columns.int(), values[:, : len(columns)]
            self.sides[name] = len(values), picking.shape[1]

    def refusal(self, cause: str) -> CheckpointError:
        return CheckpointError(f"The adapter in {self.folder} does not fit this model: {cause}.")

    def merged(self, name: str, weight: Tensor) -> Tensor:
        """Return a layer's changed columns, rounded stochastically, since a change may be below bf16's resolution."""
        columns, values = self.changes[name]
        exact = weight[:, columns].to(compute_dtype(weight.dtype)) + values
        key = noise_key(0, 0, zlib.crc32(name.encode()))
        return rounded(exact.flatten(), weight.dtype, key, slice(0, exact.numel())).view(exact.shape)

    def check_fits(self, model: nn.Module) -> dict[str, Tensor]:
        """Refuse a model of other names or shapes, and return its tensors that the adapter replaces."""
        modules = dict(model.named_modules())
        for name, sides in self.sides.items():
            if sides_of_layer(modules.get(name)) != sides:
                raise self.refusal(f"the model has no linear layer {name} of {sides[0]} outputs and {sides[1]} inputs")
        own = {
            key: value
            for name in {key.rpartition(".")[0] for key in self.whole} & modules.keys()
            for key, value in modules[name].state_dict(prefix=f"{name}.").items()
        }
        for key, value in self.whole.items():
            if key not in own or own[key].shape != value.shape:
                raise self.refusal(f"the model has no {key} of the shape {tuple(value.shape)}")
        return own


@torch.no_grad()
def load_adapter(model: nn.Module, folder: Folder) -> None:
    """Put a saved adapter on its base, so that `column_adafactor` can go on training it.

    Args:
        model: The base, loaded as it was for training.
        folder: What `save_adapter`, `save_pretrained` or a `Trainer` wrote.
    """
    adapter = Adapter(folder)
    own = adapter.check_fits(model)
    if not overlays_in(model):
        add_overlays(model, {name: columns for name, (columns, _) in adapter.changes.items()})
        roles = roles_in(model)
        heads = {param for name, param in model.named_parameters() if roles[name] in NEW_ROLES}
        for param in (param for module in whole_modules(model).values() for param in module.parameters()):
            param.requires_grad_(param in heads)
        save_as_adapter(model)
    overlays = overlays_in(model)
    counts = {name: len(columns) for name, (columns, _) in adapter.changes.items()}
    for name in sorted(overlays.keys() | counts.keys()):
        saved, now = counts.get(name, 0), len(overlays[name].columns) if name in overlays else 0
        if saved != now:
            raise adapter.refusal(f"it trains {saved} columns of {name}, and this run {now}. Give the same options")
    for name, (columns, values) in adapter.changes.items():
        overlays[name].columns.copy_(columns)
        overlays[name].weight.copy_(values)
    for key, value in adapter.whole.items():
        own[key].copy_(value)
        hold_whole(model.get_submodule(key.rpartition(".")[0]))
