"""A model's files, from a folder or the hub, read a tensor at a time.

A sentence-transformers model and a diffusers pipeline have parts in subfolders. Their tensors' names begin with the
subfolder, as in `unet/conv_in.weight`.
"""

import json
import os
import shutil
from collections.abc import Callable, Iterable
from pathlib import Path, PurePosixPath
from typing import Any

from huggingface_hub import snapshot_download
from torch import Tensor

from memopt_integrations.base.tensor_files import DeltaError, PathLike, PickledFile, TensorFile

CHANGES_FILE = "changes.safetensors"  # in a Trainer's checkpoint, in place of the weights

# In the order in which Transformers and diffusers prefer them, with what `apply` writes in their place.
_WEIGHTS = {
    "model.safetensors": "model.safetensors",
    "diffusion_pytorch_model.safetensors": "diffusion_pytorch_model.safetensors",
    "pytorch_model.bin": "model.safetensors",
    "diffusion_pytorch_model.bin": "diffusion_pytorch_model.safetensors",
}
# Configurations, tokenizers, chat templates, a model's own code and its card.
_SIDE_FILES = (
    *(".json", ".yaml", ".yml", ".txt", ".jinja", ".py", ".md"),
    *(".model", ".tiktoken", ".spm", ".codes", ".bpe", ".vocab", ".tokenizer"),
)
_TEMPLATES = "additional_chat_templates"
_NOT_COPIED = ("config.json", "adapter_config.json", "trainer_state.json", "modules.json")
# Where a tokenizer finds these, they win over its other files.
_OVERRIDING = ("special_tokens_map.json", "added_tokens.json", "chat_template.jinja", "chat_template.json", _TEMPLATES)
# The files that list a model's subfolders.
_LISTINGS: dict[str, Callable[[Any], Iterable[str]]] = {
    "model_index.json": list,
    "modules.json": lambda modules: [str(module["path"]) for module in modules],
    "router_config.json": lambda router: list(router["types"]),
}


def _is_side_file(path: Path) -> bool:
    return path.is_file() and path.suffix in _SIDE_FILES


def _listed(index: Path, names_in: Callable[[Any], Iterable[str]]) -> list[str]:
    """Return the names that a JSON file lists, or none if there is no such file."""
    try:
        return sorted(set(names_in(json.loads(index.read_bytes())))) if index.is_file() else []
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise DeltaError(f"{index} is damaged: {error!r}. Save or fetch the model again.") from error


def _parts(folder: Path) -> list[Path]:
    """Return the folder, and the subfolders that belong to the model."""
    names = {_TEMPLATES, *(name for file, names_in in _LISTINGS.items() for name in _listed(folder / file, names_in))}
    inner = [path for path in sorted(folder.iterdir()) if path.name in names and path.is_dir()]
    nested = (path for part in inner for path in [part, *sorted(part.rglob("*"))] if path.is_dir())
    return [folder, *(path for path in nested if not any(each[0] == "." for each in path.relative_to(folder).parts))]


def _weight_files(folder: Path) -> list[Path]:
    for single in _WEIGHTS:
        if (folder / single).is_file():
            return [folder / single]
        if shards := _listed(folder / f"{single}.index.json", lambda index: index["weight_map"].values()):
            return [folder / name for name in shards]
    stems = ("model", "diffusion_pytorch_model")
    variants = sorted(path for stem in stems for path in folder.glob(f"{stem}.*.safetensors"))
    return variants if len({path.suffixes[0].partition("-")[0] for path in variants}) == 1 else []  # such as fp16


def _download(name: str) -> Path:
    try:
        folder = Path(snapshot_download(name, allow_patterns=[f"*{suffix}" for suffix in _SIDE_FILES]))
        parts = [part for part in _parts(folder) if (part / "config.json").is_file()] or [folder]
        for single in _WEIGHTS:
            prefixes = [part.relative_to(folder) for part in parts if not _has_weights(part)]
            patterns = [
                (prefix / each).as_posix() for prefix in prefixes for each in (single, single.replace(".", "-*."))
            ]
            if patterns:
                snapshot_download(name, allow_patterns=patterns)
    except Exception as error:  # the hub's errors have no one base class
        raise DeltaError(f"{name} is no folder, and the hub did not supply it: {error}") from error
    return folder


def _has_weights(folder: Path) -> bool:
    return bool(files := _weight_files(folder)) and all(map(Path.is_file, files))


def _folder(name: str) -> Path:
    path = Path(name).expanduser()
    if path.is_dir():
        return path
    if path.exists() or path.is_absolute() or name.startswith((".", "~")):
        raise DeltaError(f"There is no folder {name}. Give a model's folder, or its name on the Hugging Face hub.")
    return _download(name)


def _no_weights(folder: Path) -> DeltaError:
    remedy = "Save it with save_pretrained()."
    if (folder / "adapter_config.json").is_file():
        remedy = "It is a peft adapter, which can be shared as it is. For a delta, save its merge_and_unload()."
    elif (folder / CHANGES_FILE).is_file():
        remedy = "It holds only a run's changes. Write the model with `memopt apply`, and give that."
    elif inner := [path for path in folder.glob("checkpoint-*") if path.is_dir()]:
        remedy = f"Give one of its checkpoints, such as {max(inner, key=lambda path: (len(path.name), path.name))}."
    elif inner := [path for path in sorted(folder.glob("*/")) if _has_weights(path)]:
        remedy = f"Give the subfolder that has the model, such as {inner[0]}."
    return DeltaError(f"{folder} has none of {', '.join(_WEIGHTS)}, whole or sharded. {remedy}")


class ModelFiles:
    """A saved model. `shapes` has the name of each tensor that `read` can give."""

    def __init__(self, name: PathLike) -> None:
        self.name = os.fspath(name)
        self.folder = _folder(self.name)
        self.parts = _parts(self.folder)
        self.shapes: dict[str, tuple[int, ...]] = {}
        self.metadata: dict[str, dict[str, str]] = {}  # by the file that `apply` writes
        self._places: dict[str, tuple[TensorFile, str]] = {}  # each tensor's file, and its name there
        for part in self.parts:
            for path in _weight_files(part):
                file = TensorFile(path) if path.suffix == ".safetensors" else PickledFile(path)
                self.metadata[self._written_as(path)] = file.metadata
                prefix = "" if part == self.folder else f"{self.relative(part)}/"
                self.shapes |= {prefix + key: shape for key, shape in file.shapes.items()}
                self._places |= {prefix + key: (file, key) for key in file.shapes}
        if not self.metadata:
            raise _no_weights(self.folder)

    def relative(self, path: Path) -> str:
        return path.relative_to(self.folder).as_posix()

    def _written_as(self, path: Path) -> str:
        pickled = next((single for single in _WEIGHTS if path.name.startswith(single.removesuffix(".bin"))), "")
        return self.relative(
            path if path.suffix == ".safetensors" else path.with_name(_WEIGHTS.get(pickled, "model.safetensors"))
        )

    def read(self, name: str) -> Tensor:
        file, key = self._places[name]
        return file.read(key)

    def file_of(self, name: str) -> str:
        """Return the file that `apply` writes this tensor to, which is never a pickle."""
        return self._written_as(self._places[name][0].path)

    def other_files(self) -> tuple[list[Path], list[str]]:
        """Return the files that go with the weights, and the names of the rest, such as an optimizer's state."""
        known = {*self.parts, *(file.path for file, _ in self._places.values())}
        for file in map(PurePosixPath, self.metadata):
            if file.name in _WEIGHTS:  # an index would be stale
                known |= {self.folder / file.with_name(f"{single}.index.json") for single in _WEIGHTS}
        others = [
            path for part in self.parts for path in sorted(part.iterdir()) if path not in known and path.name[0] != "."
        ]
        return list(filter(_is_side_file, others)), [self.relative(path) for path in others if not _is_side_file(path)]

    def copy_side_files(self, run: Path, output: Path) -> None:
        """Copy the tokenizer and the like to `output`: first this model's, and then those in a run's folder."""
        stale = _OVERRIDING if (run / "tokenizer_config.json").is_file() else ()
        for path in (*(each for each in self.folder.iterdir() if each.name not in stale), *run.iterdir()):
            if path.name == _TEMPLATES and path.is_dir():
                shutil.copytree(path, output / path.name, copy_function=shutil.copyfile, dirs_exist_ok=True)
            elif _is_side_file(path) and path.name not in _NOT_COPIED and not path.name.endswith(".index.json"):
                shutil.copyfile(path, output / path.name)
