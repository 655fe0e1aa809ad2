"""Reading and writing files of tensors, one tensor at a time, and never over an existing file."""

import functools
import json
import math
import os
import pickle
import signal
import struct
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save, save_file
from torch import Tensor

PathLike = str | os.PathLike[str]
Outline = tuple[torch.dtype, tuple[int, ...]]

_ENDING_SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]
_RESIDENT_PER_TENSOR = 1 << 16  # bytes, which take about as long to read as a tensor's line in the header


class DeltaError(ValueError):
    """Raised when a delta cannot be made or applied. Nothing has been changed."""


def _refuse_existing(path: Path, is_folder: bool) -> None:
    is_empty_folder = path.is_dir() and not path.is_symlink() and not any(path.iterdir())
    if os.path.lexists(path) and not (is_folder and is_empty_folder):
        raise DeltaError(f"{path} exists, and memopt overwrites nothing. Choose another output, or remove it.")


@contextmanager
def _exiting_on_signals() -> Iterator[None]:
    """Turn the signals that would end the process at once into `SystemExit`, so that it cleans up first."""
    with ExitStack() as stack:
        for number in _ENDING_SIGNALS if threading.current_thread() is threading.main_thread() else ():
            if signal.getsignal(number) is signal.SIG_DFL:
                stack.callback(signal.signal, number, signal.signal(number, lambda number, _: sys.exit(128 + number)))
        yield


@contextmanager
def staged(output: PathLike, is_folder: bool) -> Iterator[Path]:
    """Yield a temporary path, which becomes `output` only if all goes well. Its parent is free for scratch files."""
    final = Path(output).expanduser().absolute()
    _refuse_existing(final, is_folder)
    try:
        final.parent.mkdir(parents=True, exist_ok=True)
        with _exiting_on_signals(), tempfile.TemporaryDirectory(prefix=".memopt-", dir=final.parent) as scratch:
            draft = Path(scratch, "draft")
            if is_folder:
                draft.mkdir()
            yield draft
            _refuse_existing(final, is_folder)
            draft.rename(final)
    except (OSError, SafetensorError) as error:
        raise DeltaError(f"Cannot write {output}: {error}") from error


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
        try:
            yield
        except (SafetensorError, OSError, RuntimeError) as error:
            raise DeltaError(f"{self.path} is damaged, or is no safetensors file: {error}. Fetch it again.") from error

    def _open(self) -> Any:
        return safe_open(self.path, "pt")

    def _outline(self) -> tuple[dict[str, tuple[int, ...]], dict[str, str]]:
        file = self._mapped
        return {key: tuple(file.get_slice(key).get_shape()) for key in file.offset_keys()}, file.metadata() or {}

    def _tensor(self, name: str) -> Any:
        return self._mapped.get_tensor(name)

    def read(self, name: str) -> Tensor:
        """Return a tensor that the caller may change."""
        with self._reading():
            if self._mapped is None:
                self._mapped, self._supplied = self._open(), 0
            tensor: Tensor = self._tensor(name)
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
        return self._mapped[name].detach().clone()


def raw_bytes(tensor: Tensor) -> memoryview:
    return tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data


@functools.cache
def _code(dtype: torch.dtype) -> str:
    return str(json.loads(save({"probe": torch.empty(0, dtype=dtype)})[8:])["probe"]["dtype"])


def write_tensors(
    path: Path, outlines: Mapping[str, Outline], make: Callable[[str], Tensor], metadata: Mapping[str, str]
) -> None:
    """Write a safetensors file one tensor at a time. `save_file` would need them all in memory at once."""
    names = sorted(outlines, key=lambda name: (-outlines[name][0].itemsize, name))  # so that each is aligned
    header: dict[str, object] = {"__metadata__": dict(metadata)} if metadata else {}
    end = 0
    for name in names:
        dtype, shape = outlines[name]
        start, end = end, end + math.prod(shape) * dtype.itemsize
        header[name] = {"dtype": _code(dtype), "shape": shape, "data_offsets": (start, end)}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    with path.open("xb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        for name in names:
            file.write(raw_bytes(make(name)))


class Spool:
    """Keeps tensors on disk until all their sizes are known and a header can be written."""

    def __init__(self, scratch: Path) -> None:
        self._scratch = scratch
        self._outlines: dict[str, Outline] = {}
        self._paths: dict[str, Path] = {}

    def add(self, name: str, tensor: Tensor) -> None:
        self._outlines[name] = tensor.dtype, tuple(tensor.shape)
        self._paths[name] = self._scratch / f"{len(self._paths)}.safetensors"
        save_file({name: tensor.contiguous()}, self._paths[name])

    def write(self, path: Path, metadata: Mapping[str, str]) -> None:
        write_tensors(path, self._outlines, lambda name: TensorFile(self._paths[name]).read(name), metadata)
