"""A delta on disk: one safetensors file, with the changes' parts, a manifest and the model's small files."""

import json
import zlib
from dataclasses import asdict, dataclass, field
from pathlib import Path

import torch
from torch import Tensor

from memopt_integrations.deltas.files import DeltaError, PathLike, Spool, opened, raw_bytes, read_tensor
from memopt_integrations.deltas.forms import Change, digest, fitted

_MARK, _VERSION = "memopt_delta", "1"
_PARTS = {"same": (), "whole": ("values",), "columns": ("indices", "values"), "entries": ("gaps", "values")}


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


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

    @property
    def dtype(self) -> torch.dtype:
        return _dtype(self.dtype_name)

    def can_start_from(self, base: Tensor) -> bool:
        return base.dim() == len(self.kept) and all(
            has >= kept for has, kept in zip(base.shape, self.kept, strict=True)
        )

    def start(self, base: Tensor, may_share: bool = False) -> Tensor:
        """Return the tensor that the change is written into: a new one, unless it `may_share` the base's memory."""
        is_alike = list(base.shape) == self.kept == self.shape and base.dtype == self.dtype and base.is_contiguous()
        if may_share and is_alike and not self.rounded_to:
            return base
        return fitted(base.to(_dtype(self.rounded_to)) if self.rounded_to else base, self.kept, self.shape, self.dtype)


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
        self, base: str, base_config: str | None, metadata: dict[str, dict[str, str]], files: list[Path]
    ) -> None:
        records = {name: asdict(record) for name, record in self._records.items()}
        names = [path.name for path in files]
        manifest = {"base": base, "metadata": metadata, "files": names, "tensors": records, "base_config": base_config}
        self._spool.add("manifest", _packed(json.dumps(manifest).encode()))
        for path in files:
            self._spool.add(f"file/{path.name}", _packed(path.read_bytes()))
        self._spool.write(self._path, {_MARK: _VERSION})


class Delta:
    def __init__(self, path: PathLike) -> None:
        self.path = Path(path).expanduser()
        if (self.path / "adapter_config.json").is_file():
            raise DeltaError(f"{path} is a peft adapter. Load it with peft.PeftModel.from_pretrained().")
        if not self.path.is_file():
            raise DeltaError(f"There is no file {path}. Give the one that `memopt diff` wrote.")
        with opened(self.path) as file:
            version = (file.metadata() or {}).get(_MARK)
        if version is None:
            raise DeltaError(f"{path} is damaged, or is no delta. Give the file that `memopt diff` wrote.")
        if version != _VERSION:
            raise DeltaError(f"{path} has format {version}, and this memopt reads {_VERSION}. Upgrade memopt.")
        manifest = json.loads(self.unpacked("manifest"))
        self.base: str = manifest["base"]
        self.base_config: str | None = manifest["base_config"]
        self.metadata: dict[str, dict[str, str]] = manifest["metadata"]
        self.files: list[str] = manifest["files"]
        self.records = {name: Record(**fields) for name, fields in manifest["tensors"].items()}
        for name in (*self.files, *self.metadata):
            if Path(name).name != name or name.startswith("."):
                raise self.damaged(f"it names a file outside its folder, {name}")

    def damaged(self, cause: str) -> DeltaError:
        return DeltaError(f"{self.path} is damaged: {cause}. Fetch it again, or make it again with `memopt diff`.")

    def wrong_base(self, what: str, cause: str) -> DeltaError:
        return DeltaError(f"{what} is not this delta's base: {cause}. The delta was made from {self.base}.")

    def unpacked(self, name: str) -> bytes:
        try:
            return zlib.decompress(raw_bytes(read_tensor(self.path, name)))
        except zlib.error as error:  # zlib keeps a checksum
            raise self.damaged(f"{name} cannot be unpacked") from error

    def change(self, name: str) -> Change:
        record = self.records[name]
        parts = {part: read_tensor(self.path, f"{record.stored_as}:{part}") for part in _PARTS[record.form]}
        if digest(*parts.values()) != record.parts_digest:
            raise self.damaged(f"the checksum of {name} is wrong")
        return Change(record.form, parts, record.dim)
