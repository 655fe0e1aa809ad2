"""The record of a fine-tune's base: where it came from, which tensors it supplied, and what trains.

It is made at set-up, kept on the model's modules, and saved with every adapter and checkpoint of changes.
"""

import json
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from memopt_core._compat import class_name
from memopt_core.base.checksum import checksum_of_rest
from memopt_core.base.fingerprint import Fingerprint, sketch_of
from memopt_core.base.names import names_by_tensor, tensors_of
from memopt_core.base.origin import Origin, Provenance, open_base, pretrained_parts, trace
from memopt_core.engine.roles import own_quantised_tensors

_RECORDS, _ORIGIN, _ORIGINALS = "_memopt_records", "_memopt_origin", "_memopt_originals"  # attributes of modules


@dataclass
class TensorRecord:
    """For a layer with an overlay, `trains` and `choice` of its weight's record are about the overlay."""

    base: Fingerprint | None = None  # None if the base lacks it
    is_new: bool = False
    is_edited: bool = False  # whether it differed from the base's at set-up
    trains: bool | None = None  # as set-up left it
    choice: bool | None = None  # whether the user has unfrozen it or frozen it, if either
    length: int | None = None  # of its first dimension at set-up, which added tokens make longer than the base's
    rows: list[int] = field(default_factory=list)  # of a token table, if only these may differ from the base's
    rest: int | None = None  # then the checksum of the others


class Probe(NamedTuple):
    """What can be seen of a quantised layer."""

    rows: Tensor  # the first ones of its weight
    outputs: int
    quantiser: str


def _owner(model: nn.Module, name: str) -> tuple[Any, str]:
    path, _, attribute = name.rpartition(".")
    return model.get_submodule(path), attribute


def is_transposed(layer: nn.Module) -> bool:
    """Return whether files hold this layer's weight with a row for each input. bitsandbytes notes what it replaced."""
    return class_name(layer) == "Conv1D" or getattr(getattr(layer, "source_cls", None), "__name__", "") == "Conv1D"


def plain_tensors(model: nn.Module) -> dict[str, Tensor]:
    """Return the saved tensors that are neither overlays nor a quantiser's codes and scales."""
    modules = dict(model.named_modules(remove_duplicate=False))
    packed = {path for path, module in modules.items() if any(own_quantised_tensors(module))}

    def is_plain(path: str, _: str, attribute: str) -> bool:
        return path in modules and not path.endswith("column_delta") and (path not in packed or attribute == "bias")

    return {name: tensor for name, tensor in tensors_of(model).items() if is_plain(*name.rpartition("."))}


def records_in(model: nn.Module) -> dict[str, TensorRecord]:
    return {
        f"{path}.{attribute}".lstrip("."): record
        for path, module in model.named_modules(remove_duplicate=False)
        for attribute, record in vars(module).get(_RECORDS, {}).items()
    }


def _first_rows(tensor: Tensor, shape: Sequence[int]) -> Tensor:
    """Return a tensor without any rows that were added to one of this shape."""
    return tensor[: shape[0]] if shape and tensor.dim() else tensor


def _of_tensor(tensor: Tensor, found: Provenance) -> TensorRecord:
    record, own = (
        TensorRecord(is_new=found.is_new, length=len(tensor) if tensor.dim() else None),
        _first_rows(tensor, found.shape or ()),
    )
    if found.read is not None:
        record.base = Fingerprint.of(found.read().to(tensor.device), True)
        record.is_edited = not record.base.describes(own)
    elif found.shape == own.shape and not tensor.is_meta:
        record.base = Fingerprint.of(own, False)
    return record


def _of_layer(layer: nn.Module, probe: Probe, found: Provenance) -> TensorRecord:
    seen = Fingerprint([probe.outputs, probe.rows.shape[1]], sketch=sketch_of(probe.rows), quantiser=probe.quantiser)
    saved = torch.empty(0) if found.read is None else found.read()
    if saved.dim() == 2 and saved.is_floating_point() and saved.itemsize > 1:  # or else it was saved quantised
        exact = Fingerprint.of_layer(saved.T if is_transposed(layer) else saved)
        seen.checksums = exact.checksums if seen.agrees(exact) else []
    return TensorRecord(seen)


def find_origins(model: nn.Module, probes: Mapping[str, Probe]) -> dict[str, Provenance]:
    """Record where the model's pretrained parts came from, and return what the base has for each tensor."""
    rows = {
        f"{path}.weight": each.rows.T if is_transposed(model.get_submodule(path)) else each.rows
        for path, each in probes.items()
    }
    origins, found = trace(model, rows)
    for prefix, part in pretrained_parts(model).items():
        vars(part).setdefault(_ORIGIN, origins[prefix])
    return found


@torch.no_grad()
def record_base(model: nn.Module, layers: Iterable[str], probe: Callable[[str], Probe | None]) -> None:
    """Record the plain tensors and these quantised layers, unless that has been done."""
    known = records_in(model)
    tensors = {name: tensor for name, tensor in plain_tensors(model).items() if name not in known}
    probes = {path: probe(path) for path in layers if f"{path}.weight" not in known}
    if not (tensors or probes):
        return
    found = find_origins(model, {path: each for path, each in probes.items() if each is not None})
    records = {name: _of_tensor(tensor, found[name]) for name, tensor in tensors.items()}
    for name, record in records.items():
        if known and record.base:  # a resized head is a new module, with the flag that set-up gave the old one
            record.trains = tensors[name].requires_grad
    for path, each in probes.items():
        name, layer = f"{path}.weight", model.get_submodule(path)
        records[name] = TensorRecord() if each is None else _of_layer(layer, each, found.get(name, Provenance(None)))
    for name, record in records.items():
        module, attribute = _owner(model, name)
        vars(module).setdefault(_RECORDS, {})[attribute] = record


def shapes_in_base(model: nn.Module) -> dict[Tensor, Sequence[int] | None]:
    """Return None for each tensor that has never been trained, and the base's shape for each that has grown."""
    if records := records_in(model):
        found = {
            name: Provenance(tuple(each.base.shape) if each.base else None, None, each.is_new)
            for name, each in records.items()
        }
    else:
        found = trace(model, {})[1] if pretrained_parts(model) else {}
    shapes: dict[Tensor, Sequence[int] | None] = {}
    for name, tensor in plain_tensors(model).items() if found else ():
        shape, _, is_new = found.get(name, Provenance(None))
        if is_new or (shape and len(shape) == tensor.dim() and any(map(int.__lt__, shape, tensor.shape))):
            shapes[tensor] = None if is_new else shape
    return shapes


def differs_only_in_rows(record: TensorRecord, values: Tensor) -> bool:
    """Return whether a table has the base's values, apart from any rows that were added or are in `record.rows`."""
    if record.rest is None:
        return record.base is not None and record.base.describes(_first_rows(values, record.base.shape))
    return len(values) > record.rows[-1] and _checksum_outside(record.rows, values) == record.rest


def _checksum_outside(rows: list[int], values: Tensor) -> int:
    marks = torch.zeros(len(values), 1, dtype=torch.bool, device="cpu")
    marks[rows] = True
    return checksum_of_rest(values.detach(), marks)


def note_new_rows(record: TensorRecord, table: Tensor, rows: Iterable[int]) -> None:
    """Record that these rows of a table are about to change, so that an adapter need hold no others."""
    if record.base is not None and differs_only_in_rows(record, table):
        record.rows = sorted({*record.rows, *rows, *range(record.base.shape[0], len(table))})
        record.rest = _checksum_outside(record.rows, table) if record.rows else None


def changed_tensors(model: nn.Module, values: Mapping[str, Tensor]) -> set[str]:
    """Return the names of the plain tensors whose `values` the base would not supply."""
    records, changed = records_in(model), set[str]()
    for names in names_by_tensor(plain_tensors(model)).values():
        bases = [base for name in names if (base := records.get(name, TensorRecord()).base)]
        if not bases or not all(base.describes(values[names[0]]) for base in bases):
            changed.update(names if not values[names[0]].is_meta else ())
    return changed


def base_folders(model: nn.Module) -> list[Path]:
    """Return where the files of the model's base lie, as far as that is known."""
    origins = (vars(part).get(_ORIGIN) for part in pretrained_parts(model).values())
    return [Path(origin.folder) for origin in origins if origin and origin.folder]


def is_base_folder(model: nn.Module, folder: Path) -> bool:
    return folder.resolve() in base_folders(model)


def _original(model: nn.Module, name: str) -> Tensor | None:
    """Return the base's values of a tensor, as a load put them aside or from its files."""
    module, attribute = _owner(model, name)
    kept: Tensor | None = vars(module).get(_ORIGINALS, {}).get(attribute)
    for prefix, part in pretrained_parts(model).items():
        for folder in base_folders(part) if kept is None and name.startswith(prefix) else ():
            saved, key = open_base(part, folder), name.removeprefix(prefix)
            return saved.read(key) if key in saved.shapes else None
    return kept


@dataclass
class BaseRecord:
    """The record as it is saved, with the names that the tensors have in the saved model."""

    kind: str  # the model's class
    origin: Origin | None
    ties: list[list[str]]
    tensors: dict[str, TensorRecord]

    @classmethod
    def of(cls, model: nn.Module, tensors: dict[str, TensorRecord]) -> "BaseRecord":
        origin = next((vars(part).get(_ORIGIN) for part in pretrained_parts(model).values()), None)
        ties = [names for names in names_by_tensor(tensors_of(model)).values() if len(names) > 1]
        return cls(type(model).__name__, origin and origin._replace(folder=None), ties, tensors)

    def to_json(self) -> str:
        return json.dumps(asdict(self), separators=(",", ":"))

    @classmethod
    def from_json(cls, text: str) -> "BaseRecord":
        saved = json.loads(text)
        tensors = {
            name: TensorRecord(**each | {"base": each["base"] and Fingerprint(**each["base"])})
            for name, each in saved["tensors"].items()
        }
        return cls(saved["kind"], saved["origin"] and Origin(*saved["origin"]), saved["ties"], tensors)

    def describe_origin(self) -> str:
        name, revision, subfolder, _ = self.origin or Origin("a model without a name")
        return name + f", revision {revision}" * bool(revision) + f", subfolder {subfolder}" * bool(subfolder)

    def accepts(self, name: str, values: Tensor, is_transposed: bool, is_replaced: bool) -> bool:
        """Return whether an unquantised base with these values may be the one that was trained."""
        base = self.tensors.get(name, TensorRecord()).base
        if base is None or (is_replaced and not base.is_from_files):
            return True
        if base.sketch:
            return values.dim() == 2 and base.agrees(Fingerprint.of_layer(values.T if is_transposed else values))
        return base.describes(values) or base.agrees(Fingerprint.of(values, True))

    def to_restore(
        self, model: nn.Module, replaced: Collection[str], refuse: Callable[[str], Exception]
    ) -> dict[str, Tensor]:
        """Refuse a model with another base. Return the base's values of what training or a load has changed in it."""
        records, tensors, restored = records_in(model), plain_tensors(model), {}
        extra = {name for name, own in records.items() if own.base} - self.tensors.keys()
        if extra and type(model).__name__ == self.kind:
            raise refuse(f"only this model has {min(extra)}")
        for name, own in records.items():
            base, tensor = self.tensors.get(name, TensorRecord()).base, tensors.get(name)
            if base is None or (tensor is not None and tensor.is_meta):
                continue
            if tensor is None:  # it is quantised
                fits = not base.sketch or own.base is None or base.agrees(own.base)
            elif base.sketch:
                fits = self.accepts(name, tensor, is_transposed(_owner(model, name)[0]), False)
            elif name in replaced:
                fits = not (base.is_from_files and own.base and own.base.is_from_files) or base.agrees(own.base)
            else:
                values = first = _first_rows(tensor, base.shape)
                if not (fits := base.describes(first)) and own.base and not own.is_edited and base.agrees(own.base):
                    original = first if own.base.describes(first) else _original(model, name)
                    if original is None or not own.base.describes(original):
                        raise refuse(
                            f"its {name} has changed since it was loaded, and the base's files are not at hand"
                        )
                    fits, values = True, original
                if own.length is not None and len(tensor) > own.length:  # a load has added tokens
                    restored[name] = torch.cat([values.to(tensor), tensor[len(values) : own.length]])
                elif values is not first:
                    restored[name] = torch.cat([values.to(tensor), tensor[len(values) :]]) if tensor.dim() else values
            if not fits:
                raise refuse(f"its {name} has other values")
        return restored


def before_overwriting(model: nn.Module, names: Iterable[str]) -> None:
    """Keep those of the base's tensors that no file could supply again, so that another load can undo this one."""
    records, tensors = records_in(model), tensors_of(model)
    for name in records.keys() & names:
        (module, attribute), record = _owner(model, name), records[name]
        if (
            record.base
            and not record.base.is_from_files
            and record.base.describes(own := _first_rows(tensors[name], record.base.shape))
        ):
            vars(module).setdefault(_ORIGINALS, {})[attribute] = own.detach().to("cpu", copy=True)
        record.is_edited = False
