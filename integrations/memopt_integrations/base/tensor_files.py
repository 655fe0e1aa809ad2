"""Writing files of tensors, one tensor at a time, and never over an existing file."""

import functools
import json
import math
import os
import signal
import struct
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import save, save_file
from torch import Tensor

from memopt_core.binding import DeltaError, TensorFile, raw_bytes

PathLike = str | os.PathLike[str]
Outline = tuple[torch.dtype, tuple[int, ...]]

_ENDING_SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]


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
