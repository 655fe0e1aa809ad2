"""Finding a folder's files of weights, and reading them one tensor at a time."""

import json
import pickle
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from memopt_core._logs import logger

ADAPTER_FILE = "adapter_model.safetensors"
CHANGES_FILE = "changes.safetensors"  # in a Trainer's checkpoint, in place of the weights

# In the order in which Transformers and diffusers prefer them, with what `apply` writes in their place.
WEIGHTS = {
    "model.safetensors": "model.safetensors",
    "diffusion_pytorch_model.safetensors": "diffusion_pytorch_model.safetensors",
    "pytorch_model.bin": "model.safetensors",
    "diffusion_pytorch_model.bin": "diffusion_pytorch_model.safetensors",
}
_RESULTS = {
    "model": ("model*.safetensors", "model.*.index.json", "pytorch_model*"),
    "adapter": ("adapter_model.*", "adapter_config.json"),
    "changes": (CHANGES_FILE,),
}
_REPLACED = "_replaced"  # Trainer pushes nothing whose name begins so
_RESIDENT_PER_TENSOR = 1 << 16  # bytes, which take about as long to read as a tensor's line in the header


class DeltaError(ValueError):
    """Raised when a delta cannot be made or applied. Nothing has been changed."""


class TensorFile:
    """A safetensors file, read one tensor at a time.

    The pages of a mapped file stay resident until it is closed, but opening it reads the whole header. So it is opened
    again after every so many bytes, and less often if it has many tensors. Memory stays small, and time linear.
    """

    def __init__(self, path: Path) -> None:
        self.path, self._supplied = path, 0
        with self._reading():
            self._mapped = self._open()
            self.shapes, self.metadata = self._outline()

    @contextmanager
    def _reading(self) -> Iterator[None]:
        from safetensors import SafetensorError

        try:
            yield
        except (SafetensorError, OSError, RuntimeError) as error:
            raise DeltaError(f"{self.path} is damaged, or is no safetensors file: {error}. Fetch it again.") from error

    def _open(self) -> Any:
        from safetensors import safe_open

        return safe_open(self.path, "pt")

    def _outline(self) -> tuple[dict[str, tuple[int, ...]], dict[str, str]]:
        file = self._mapped
        return {key: tuple(file.get_slice(key).get_shape()) for key in file.offset_keys()}, file.metadata() or {}

    def _tensor(self, name: str) -> Any:
        return self._mapped.get_tensor(name)

    def peek(self, name: str) -> Tensor:
        """Return a tensor of which the caller will read little, and change nothing."""
        with self._reading():
            if self._mapped is None:
                self._mapped, self._supplied = self._open(), 0
            tensor: Tensor = self._tensor(name)
        return tensor

    def read(self, name: str) -> Tensor:
        """Return a tensor that the caller may change."""
        tensor = self.peek(name)
        self._supplied += tensor.nbytes
        if self._supplied < _RESIDENT_PER_TENSOR * len(self.shapes):
            return tensor.clone()
        self._mapped = None
        return tensor


class PickledFile(TensorFile):
    """A file that `torch.save` wrote. Nothing but tensors is unpickled."""

    def _open(self) -> Any:
        try:
            tensors = torch.load(self.path, map_location="cpu", weights_only=True, mmap=True)
        except (RuntimeError, OSError, EOFError, pickle.UnpicklingError) as error:
            raise DeltaError(f"Cannot read {self.path} safely as weights. Save the model as safetensors.") from error
        if not isinstance(tensors, dict) or not all(isinstance(each, Tensor) for each in tensors.values()):
            raise DeltaError(f"{self.path} holds more than tensors by name. Save the model with save_pretrained().")
        return tensors

    def _outline(self) -> tuple[dict[str, tuple[int, ...]], dict[str, str]]:
        return {key: tuple(tensor.shape) for key, tensor in self._mapped.items()}, {"format": "pt"}

    def _tensor(self, name: str) -> Any:
        return self._mapped[name].detach()


def open_tensors(path: Path) -> TensorFile:
    return TensorFile(path) if path.suffix == ".safetensors" else PickledFile(path)


def listed_in(index: Path, names_in: Callable[[Any], Iterable[str]]) -> list[str]:
    """Return the names that a JSON file lists, or none if there is no such file."""
    try:
        return sorted(set(names_in(json.loads(index.read_bytes())))) if index.is_file() else []
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise DeltaError(f"{index} is damaged: {error!r}. Save or fetch the model again.") from error


def weight_files(folder: Path) -> list[Path]:
    for single in WEIGHTS:
        if (folder / single).is_file():
            return [folder / single]
        if shards := listed_in(folder / f"{single}.index.json", lambda index: index["weight_map"].values()):
            return [folder / name for name in shards]
    stems = ("model", "diffusion_pytorch_model")
    variants = sorted(path for stem in stems for path in folder.glob(f"{stem}.*.safetensors"))
    return variants if len({path.suffixes[0].partition("-")[0] for path in variants}) == 1 else []  # such as fp16


def set_other_results_aside(folder: Path, kind: str) -> None:
    """Leave only this kind of result in the folder. Loaders would prefer an older one, or combine the two."""
    patterns = [pattern for other in _RESULTS.keys() - {kind} for pattern in _RESULTS[other]]
    if stale := sorted(path for pattern in patterns for path in folder.glob(pattern)):
        (folder / _REPLACED).mkdir(exist_ok=True)
        for path in [*stale, *folder.glob("config.json")] if kind == "adapter" else stale:
            shutil.rmtree(folder / _REPLACED / path.name, ignore_errors=True)  # FSDP2 writes folders
            path.replace(folder / _REPLACED / path.name)
        logger.warning(f"{folder} held an earlier result, such as {stale[0].name}. It is now in {_REPLACED} there.")
