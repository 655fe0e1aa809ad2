"""A delta on disk: one safetensors file, with the changes' parts, a manifest and the model's small files."""

import functools
import json
import math
import zlib
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path, PureWindowsPath
from typing import Any

import torch
from torch import Tensor

from memopt_core.binding import (
    CHANGES_FILE,
    BaseRecord,
    DeltaError,
    TensorFile,
    digest,
    format_bytes,
    raw_bytes,
    weight_files,
)
from memopt_integrations.base.tensor_files import PathLike, Spool
from memopt_integrations.deltas.forms import Change, fits, fitted, patch_

_MARK = "memopt_delta"
_FORMATS = ("1", "2")  # the second added subfolders and a run's changes, and both are read alike
_LARGEST_MANIFEST = 1 << 28  # bytes, which is over half a million tensors
_PARTS = {"same": (), "whole": ("values",), "columns": ("indices", "values"), "entries": ("gaps", "values")}


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


@functools.cache
def _dtype(name: str) -> torch.dtype:
    return {dtype_name(each): each for each in vars(torch).values() if isinstance(each, torch.dtype)}[name]


@dataclass
class Record:
    """How to make one tensor of the tuned model."""

    file: str
    dtype_name: str
    shape: list[int]
    digest: str
    source: str | None = None  # the base's tensor that it starts from
    kept: list[int] = field(default_factory=list)  # the shape that the two have in common
    rounded_to: str | None = None  # the dtype that the base was trained in, if it is narrower than both files'
    start_digests: dict[str, str] = field(default_factory=dict)  # by dtype, so that a model in bf16 can be checked
    form: str = "same"
    dim: int = 0
    stored_as: str = ""  # the name on its parts, which tied tensors share
    parts_digest: str = ""
    rest: int | None = None  # for a run's changes, in place of the digests: the checksum of all other entries

    @property
    def dtype(self) -> torch.dtype:
        return _dtype(self.dtype_name)

    def is_plausible(self, stored: int) -> bool:
        """Return whether the base's entries and the `stored` ones fill enough of the shape to justify allocating it."""
        return math.prod(self.shape) <= max(1 << 24, 16 * (math.prod(self.kept) * (self.source is not None) + stored))


def _packed(data: bytes) -> Tensor:
    return torch.frombuffer(bytearray(zlib.compress(data)), dtype=torch.uint8)


class DeltaWriter:
    def __init__(self, path: Path) -> None:
        self._path, self._spool = path, Spool(path.parent)
        self._records: dict[str, Record] = {}
        self._stored: dict[str, str] = {}

    def add(self, name: str, record: Record, change: Change) -> int:
        """Store one tensor's change, and return the bytes that this adds."""
        record.form, record.dim = change.form, change.dim
        record.parts_digest = digest(*(change.parts[part] for part in _PARTS[change.form]))
        record.stored_as = self._stored.setdefault(record.parts_digest, name)
        self._records[name] = record
        if record.stored_as != name:
            return 0
        for part, tensor in change.parts.items():
            self._spool.add(f"{name}:{part}", tensor)
        return change.nbytes

    def finish(
        self,
        base: str,
        base_config: str | None,
        metadata: dict[str, dict[str, str]],
        files: dict[str, Path],
        run: BaseRecord | None = None,
    ) -> None:
        records = {name: asdict(record) for name, record in self._records.items()}
        manifest = {"base": base, "base_config": base_config, "metadata": metadata, "files": [*files]}
        manifest |= {} if run is None else {"record": run.to_json()}
        self._spool.add("manifest", _packed(json.dumps(manifest | {"tensors": records}).encode()))
        for name, path in files.items():
            self._spool.add(f"file/{name}", _packed(path.read_bytes()))
        self._spool.write(self._path, {_MARK: _FORMATS[-1]})


def _is_list_of(kind: type, values: Any) -> bool:
    return isinstance(values, list) and all(type(value) is kind for value in values)


class Delta:
    """A delta's file. Its manifest is checked before anything is allocated or written for it."""

    def __init__(self, path: PathLike) -> None:
        self.path = Path(path).expanduser()
        if (self.path / "adapter_config.json").is_file():
            raise DeltaError(f"{path} is a peft adapter. Load it with peft.PeftModel.from_pretrained().")
        if not self.path.is_file():
            raise DeltaError(
                f"There is no file {path}. Give one that `memopt diff` wrote, or a checkpoint of save=changes."
            )
        self._file = TensorFile(self.path)
        if (version := self._file.metadata.get(_MARK)) is None:
            raise DeltaError(f"{path} is damaged, or is no delta. Give the file that `memopt diff` wrote.")
        if version not in _FORMATS:
            raise DeltaError(
                f"{path} has format {version}, and this memopt reads up to {_FORMATS[-1]}. Upgrade memopt."
            )
        text = self.unpacked("manifest")
        try:
            manifest = json.loads(text)
            self.base: str = manifest["base"]
            self.base_config: str | None = manifest["base_config"]
            self.metadata: dict[str, dict[str, str]] = {key: dict(each) for key, each in manifest["metadata"].items()}
            self.files: list[str] = manifest["files"]
            self.records = {name: Record(**fields) for name, fields in manifest["tensors"].items()}
            self.run = BaseRecord.from_json(manifest["record"]) if "record" in manifest else None
            problem = self._problem()
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
            raise self.damaged(f"its manifest cannot be read ({error!r})") from error
        if problem:
            raise self.damaged(problem)

    def _problem(self) -> str | None:
        if not _is_list_of(str, self.files) or not isinstance(self.base_config, str | None):
            return "its manifest cannot be read"
        for name in (*self.files, *self.metadata):
            if PureWindowsPath(name).drive or any(part[:1] in ("", ".") or "\\" in part for part in name.split("/")):
                return f"it names a file outside its folder, {name}"
        for name, record in self.records.items():
            if not self._is_sound(record):
                return f"it does not hold what it says of {name}, of the shape {record.shape}"
        return None

    def _is_sound(self, record: Record) -> bool:
        shape, kept = record.shape, record.kept
        if not (_is_list_of(int, shape) and _is_list_of(int, kept) and min([0, *shape, *kept]) == 0):
            return False
        _ = record.dtype, record.rounded_to and _dtype(record.rounded_to)
        stored = {part: self._file.shapes[f"{record.stored_as}:{part}"] for part in _PARTS[record.form]}
        if record.rest is not None:  # the model supplies the shape
            return True
        if record.source is None:
            return record.file in self.metadata and record.form == "whole" and list(stored["values"]) == shape
        is_inside = len(kept) == len(shape) and all(part <= size for part, size in zip(kept, shape, strict=True))
        is_named = isinstance(record.source, str) and record.dtype_name in dict(record.start_digests)
        return (
            is_inside
            and is_named
            and record.file in self.metadata
            and record.is_plausible(math.prod(stored.get("values", (0,))))
        )

    @property
    def is_from_a_run(self) -> bool:
        return any(record.rest is not None for record in self.records.values())

    def damaged(self, cause: str) -> DeltaError:
        return DeltaError(f"{self.path} is damaged: {cause}. Fetch it again, or make it again with `memopt diff`.")

    def wrong_base(self, what: str, cause: str) -> DeltaError:
        remedy = " Load that afresh, as the run did, and resume or call load_changes()."
        opening = f"{what} is not this delta's base: {cause}. The delta was made from {self.base}."
        return DeltaError(opening + remedy * self.is_from_a_run)

    def unpack(self, name: str) -> Iterator[bytes]:
        """Yield a packed file in pieces, since it may be a thousand times as large."""
        unpacker, packed = zlib.decompressobj(), raw_bytes(self._file.read(name))
        with suppress(zlib.error):  # zlib keeps a checksum
            for start in range(0, len(packed), 1 << 14):
                yield unpacker.decompress(packed[start : start + (1 << 14)])
        if not unpacker.eof:
            raise self.damaged(f"{name} cannot be unpacked")

    def unpacked(self, name: str) -> bytes:
        whole = bytearray()
        for piece in self.unpack(name):
            whole += piece
            if len(whole) > _LARGEST_MANIFEST:
                raise self.damaged(f"{name} is larger than {format_bytes(_LARGEST_MANIFEST)}")
        return bytes(whole)

    def change(self, name: str) -> Change:
        record = self.records[name]
        parts = {part: self._file.read(f"{record.stored_as}:{part}") for part in _PARTS[record.form]}
        if digest(*parts.values()) != record.parts_digest:
            raise self.damaged(f"the checksum of {name} is wrong")
        if not fits(change := Change(record.form, parts, record.dim), record.shape, record.dtype):
            raise self.damaged(f"the change of {name} does not fit its shape")
        return change

    def patched(self, name: str, old: Tensor, base: str, dtype: torch.dtype) -> Tensor:
        """Return a tuned tensor, made from its source `old`, which may be overwritten.

        A source with other values than the delta's base is refused. They are compared in `dtype`.
        """
        record, change = self.records[name], self.change(name)
        if old.dim() != len(record.kept) or any(has < kept for has, kept in zip(old.shape, record.kept, strict=True)):
            raise self.wrong_base(base, f"its {record.source} has the shape {tuple(old.shape)}")
        rounded = old.to(_dtype(record.rounded_to)) if record.rounded_to else old
        start = fitted(rounded, record.kept, record.shape, record.dtype)
        if digest(start, dtype=dtype) != record.start_digests[dtype_name(dtype)]:
            raise self.wrong_base(base, f"its {record.source}, in {dtype_name(old.dtype)}, has other values")
        return patch_(start, change)


def holds_changes(folder: PathLike) -> bool:
    """Whether a checkpoint holds only changes. Any whole model beside them is later, and wins."""
    return Path(folder, CHANGES_FILE).is_file() and not weight_files(Path(folder))


def changes_in(checkpoint: PathLike) -> Delta | None:
    """Open a checkpoint that `save=changes` wrote, given its folder or its file. Return None for anything else."""
    path = Path(checkpoint).expanduser()
    path = path / CHANGES_FILE if holds_changes(path) else path
    return delta if path.name == CHANGES_FILE and path.is_file() and (delta := Delta(path)).is_from_a_run else None
