"""A model's files, from a folder or the hub, read a tensor at a time."""

import json
import os
import pickle
from pathlib import Path

import torch
from huggingface_hub import snapshot_download
from torch import Tensor

from memopt_integrations.deltas.files import DeltaError, PathLike, opened, read_tensor

_SAFE, _PICKLED = "model.safetensors", "pytorch_model.bin"
# Configurations, tokenizers, chat templates, a model's own code and its card.
_SIDE_FILES = (".json", ".txt", ".jinja", ".model", ".tiktoken", ".spm", ".codes", ".py", ".md")


def _download(name: str) -> Path:
    side_files = [f"*{suffix}" for suffix in _SIDE_FILES]
    try:
        for weights in ([_SAFE, "model-*.safetensors"], [_PICKLED, "pytorch_model-*.bin"]):
            folder = Path(snapshot_download(name, allow_patterns=[*weights, *side_files]))
            if any(any(folder.glob(pattern)) for pattern in weights):
                break
    except Exception as error:  # the hub's errors have no one base class
        raise DeltaError(f"{name} is no folder, and the hub did not supply it: {error}") from error
    return folder


def _folder(name: str) -> Path:
    path = Path(name).expanduser()
    if path.is_dir():
        return path
    if path.exists() or path.is_absolute() or name.startswith((".", "~")):
        raise DeltaError(f"There is no folder {name}. Give a model's folder, or its name on the Hugging Face hub.")
    return _download(name)


def _weight_files(folder: Path) -> list[Path]:
    """Return a folder's weight files, in the format that Transformers would prefer."""
    for single in (_SAFE, _PICKLED):
        if (folder / single).is_file():
            return [folder / single]
        if (index := folder / f"{single}.index.json").is_file():
            try:
                return [folder / name for name in sorted(set(json.loads(index.read_bytes())["weight_map"].values()))]
            except (ValueError, KeyError, TypeError, AttributeError) as error:
                raise DeltaError(f"{index} is damaged: {error!r}. Save or fetch the model again.") from error
    remedy = "Save it with save_pretrained()."
    if (folder / "adapter_config.json").is_file():
        remedy = "It is a peft adapter, which can be shared as it is. For a delta, save its merge_and_unload()."
    elif inner := [path for path in folder.glob("checkpoint-*") if path.is_dir()]:
        remedy = f"Give one of its checkpoints, such as {max(inner, key=lambda path: (len(path.name), path.name))}."
    raise DeltaError(f"{folder} has no {_SAFE} or {_PICKLED}, whole or sharded. {remedy}")


def _unpickled(path: Path) -> dict[str, Tensor]:
    try:
        tensors = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except (RuntimeError, OSError, pickle.UnpicklingError) as error:
        raise DeltaError(f"Cannot read {path} safely as weights. Save the model as safetensors.") from error
    if not isinstance(tensors, dict) or not all(isinstance(each, Tensor) for each in tensors.values()):
        raise DeltaError(f"{path} holds more than tensors by name. Save the model with save_pretrained().")
    return tensors


def is_side_file(path: Path) -> bool:
    return path.is_file() and path.suffix in _SIDE_FILES


class Checkpoint:
    def __init__(self, name: PathLike) -> None:
        self.name = os.fspath(name)
        self.folder = _folder(self.name)
        self.shapes: dict[str, tuple[int, ...]] = {}
        self.metadata: dict[str, dict[str, str]] = {}  # by safetensors file
        self._paths: dict[str, Path] = {}
        for path in _weight_files(self.folder):
            if path.suffix == ".safetensors":
                with opened(path) as file:
                    shapes = {key: tuple(file.get_slice(key).get_shape()) for key in file.offset_keys()}
                    self.metadata[path.name] = file.metadata() or {}
            else:
                shapes = {key: tuple(tensor.shape) for key, tensor in _unpickled(path).items()}
                self.metadata[_SAFE] = {"format": "pt"}
            self.shapes |= shapes
            self._paths |= dict.fromkeys(shapes, path)

    def read(self, name: str) -> Tensor:
        path = self._paths[name]
        return read_tensor(path, name) if path.suffix == ".safetensors" else _unpickled(path)[name].detach().clone()

    def config_text(self) -> str | None:
        path = self.folder / "config.json"
        return path.read_text("utf-8", "replace") if path.is_file() else None

    def file_of(self, name: str) -> str:
        """Return the file that `apply` writes this tensor to, which is never a pickle."""
        path = self._paths[name]
        return path.name if path.suffix == ".safetensors" else _SAFE

    def other_files(self) -> tuple[list[Path], list[str]]:
        """Return the files that go with the weights, and the names of the rest, such as an optimizer's state."""
        weights = set(self._paths.values())
        if len(self.metadata) == 1 and _SAFE in self.metadata:  # an index would be stale
            weights |= {self.folder / f"{single}.index.json" for single in (_SAFE, _PICKLED)}
        others = [path for path in sorted(self.folder.iterdir()) if path not in weights and path.name[0] != "."]
        carried = [path for path in others if is_side_file(path)]
        return carried, [path.name for path in others if path not in carried]
