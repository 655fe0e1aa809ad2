"""A model's files, from a folder or the hub, read a tensor at a time.

A sentence-transformers model and a diffusers pipeline have parts in subfolders. Their tensors' names begin with the
subfolder, as in `unet/conv_in.weight`.
"""

import os
import shutil
from collections.abc import Callable, Iterable
from pathlib import Path, PurePosixPath
from typing import Any

from huggingface_hub import snapshot_download
from torch import Tensor

from memopt_core.binding import (
    CHANGES_FILE,
    WEIGHTS,
    BaseRecord,
    DeltaError,
    Origin,
    TensorFile,
    listed_in,
    open_tensors,
    weight_files,
)
from memopt_integrations.base.tensor_files import PathLike

# Configurations, tokenizers, chat templates, a model's own code and its card.
_SIDE_FILES = (
    *(".json", ".yaml", ".yml", ".txt", ".jinja", ".py", ".md"),
    *(".model", ".tiktoken", ".spm", ".codes", ".bpe", ".vocab", ".tokenizer"),
)
_TEMPLATES = "additional_chat_templates"
_CARD = "README.md"  # the base's would claim its results for the tuned model
_NOT_COPIED = ("config.json", "adapter_config.json", "trainer_state.json")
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


def _parts(folder: Path) -> list[Path]:
    """Return the folder, and the subfolders that belong to the model."""
    names = {_TEMPLATES, *(name for file, names_in in _LISTINGS.items() for name in listed_in(folder / file, names_in))}
    inner = [path for path in sorted(folder.iterdir()) if path.name in names and path.is_dir()]
    nested = (path for part in inner for path in [part, *sorted(part.rglob("*"))] if path.is_dir())
    return [folder, *(path for path in nested if not any(each[0] == "." for each in path.relative_to(folder).parts))]


def _download(name: str, revision: str | None, subfolder: str) -> Path:
    try:
        folder = Path(
            snapshot_download(name, revision=revision, allow_patterns=[f"*{suffix}" for suffix in _SIDE_FILES])
        )
        parts = [part for part in _parts(folder / subfolder) if (part / "config.json").is_file()] or [folder]
        for single in WEIGHTS:
            prefixes = [part.relative_to(folder) for part in parts if not _has_weights(part)]
            patterns = [
                (prefix / each).as_posix() for prefix in prefixes for each in (single, single.replace(".", "-*."))
            ]
            if patterns:
                snapshot_download(name, revision=revision, allow_patterns=patterns)
    except Exception as error:  # the hub's errors have no one base class
        raise DeltaError(f"{name} is no folder, and the hub did not supply it: {error}") from error
    return folder


def _has_weights(folder: Path) -> bool:
    return bool(files := weight_files(folder)) and all(map(Path.is_file, files))


def _folder(name: str, origin: Origin | None) -> Path:
    """Return a model's folder. The `origin` of a run's base supplies the revision and subfolder that a name lacks."""
    path, subfolder = Path(name).expanduser(), origin.subfolder or "" if origin else ""
    if path.is_dir():
        return path / subfolder if (path / subfolder).is_dir() else path
    if path.exists() or path.is_absolute() or name.startswith((".", "~")):
        raise DeltaError(f"There is no folder {name}. Give a model's folder, or its name on the Hugging Face hub.")
    if origin is None or origin.name != name:
        return _download(name, None, "")
    return _download(name, origin.revision, subfolder) / subfolder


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
    return DeltaError(f"{folder} has none of {', '.join(WEIGHTS)}, whole or sharded. {remedy}")


class ModelFiles:
    """A saved model. `shapes` has the name of each tensor that `read` can give."""

    def __init__(self, name: PathLike, record: BaseRecord | None = None) -> None:
        self.name = os.fspath(name)
        self.folder = _folder(self.name, None if record is None else record.origin)
        self.parts = _parts(self.folder)
        self.shapes: dict[str, tuple[int, ...]] = {}
        self.metadata: dict[str, dict[str, str]] = {}  # by the file that `apply` writes
        self._places: dict[str, tuple[TensorFile, str]] = {}  # each tensor's file, and its name there
        for part in self.parts:
            for path in weight_files(part):
                file = open_tensors(path)
                self.metadata[self._written_as(path)] = file.metadata
                prefix = "" if part == self.folder else f"{self.relative(part)}/"
                self.shapes |= {prefix + key: shape for key, shape in file.shapes.items()}
                self._places |= {prefix + key: (file, key) for key in file.shapes}
        if not self.metadata:
            raise _no_weights(self.folder)

    def relative(self, path: Path) -> str:
        return path.relative_to(self.folder).as_posix()

    def _written_as(self, path: Path) -> str:
        pickled = next((single for single in WEIGHTS if path.name.startswith(single.removesuffix(".bin"))), "")
        return self.relative(
            path if path.suffix == ".safetensors" else path.with_name(WEIGHTS.get(pickled, "model.safetensors"))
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
            if file.name in WEIGHTS:  # an index would be stale
                known |= {self.folder / file.with_name(f"{single}.index.json") for single in WEIGHTS}
        others = [
            path for part in self.parts for path in sorted(part.iterdir()) if path not in known and path.name[0] != "."
        ]
        return list(filter(_is_side_file, others)), [self.relative(path) for path in others if not _is_side_file(path)]

    def copy_side_files(self, run: Path, output: Path) -> None:
        """Copy the tokenizer, the subfolders and the like to `output`: first this model's, and then a run's."""
        stale = _OVERRIDING if (run / "tokenizer_config.json").is_file() else ()
        for folder, left_out in ((self.folder, (*_NOT_COPIED, _CARD, *stale)), (run, _NOT_COPIED)):
            for path in (path for part in _parts(folder) for path in part.iterdir() if path.is_file()):
                first, *inner = (name := path.relative_to(folder)).parts
                if first not in left_out and (inner or (_is_side_file(path) and not first.endswith(".index.json"))):
                    (output / name).parent.mkdir(parents=True, exist_ok=True)
                    shutil.copyfile(path, output / name)
