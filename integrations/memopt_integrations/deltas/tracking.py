"""Where a model differs from its base, known without a copy of the base.

At the start the model is compared with the base's files. The optimizer then marks entries before it first trains them,
and a checksum covers the rest. If anything else edits a tensor, the checksum shows that, and the tensor is saved whole.
"""

import weakref
from collections.abc import Collection
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from memopt_core.binding import (
    CHANGES_FILE,
    BaseRecord,
    DeltaError,
    Provenance,
    TensorRecord,
    can_take,
    checksum_of_rest,
    find_origins,
    logger,
    names_by_tensor,
    overwrite,
    tensors_of,
    tie,
    whole_values,
)
from memopt_integrations.base.config import as_keywords, changed_settings, is_vocabulary_size, settings_like
from memopt_integrations.base.tensor_files import PathLike, staged
from memopt_integrations.deltas.delta_file import Delta, DeltaWriter, Record, changes_in, dtype_name
from memopt_integrations.deltas.forms import UndoLog, bits, encode, fitted, marks_of, patch_, start_of

_TRACKERS: "weakref.WeakKeyDictionary[nn.Module, ChangeTracker]" = weakref.WeakKeyDictionary()


def _distinct_tensors(model: nn.Module) -> dict[str, Tensor]:
    """Return what `state_dict()` holds, with one name for a tied tensor."""
    return {names[0]: tensor for tensor, names in names_by_tensor(tensors_of(model)).items()}


def _not_from_base(values: Tensor, found: Provenance) -> Tensor:
    """Mark the entries that loading the base again would not give."""
    if found.shape is None or found.is_new or len(found.shape) != values.dim() or not values.dim():
        return torch.tensor(True)
    marks = torch.tensor(False)
    for dim, (former, size) in enumerate(zip(found.shape, values.shape, strict=True)):
        if size > former:
            marks = marks | (torch.arange(size) >= former).view(-1, *[1] * (values.dim() - dim - 1))
    if found.read is not None:
        if (start := start_of(found.read().to(values.device), values)[0]) is None:
            return torch.tensor(True)
        if (edited := (bits(start) != bits(values)).cpu() & ~marks).any():
            marks = marks | edited if 2 * edited.count_nonzero() < edited.numel() else torch.tensor(True)
    return marks.view(*[1] * (values.dim() - marks.dim()), *marks.shape) if marks.dim() else marks


class _Tracked:
    """One tensor: which entries may differ from the base's, and a checksum of the `rest`."""

    def __init__(self, values: Tensor, marks: Tensor) -> None:
        self.originals = UndoLog()
        self.mark(values, marks)

    @property
    def marks(self) -> Tensor:
        flags = np.unpackbits(self._packed, count=self._marks_shape.numel())
        return torch.from_numpy(flags).view(torch.bool).view(self._marks_shape)

    def mark(self, values: Tensor, marks: Tensor) -> None:
        """Record that only the marked entries may change, and that the others have the base's values."""
        self._packed, self._marks_shape = np.packbits(marks.numpy().ravel()), marks.shape
        self.shape, self.rest = values.shape, checksum_of_rest(values, marks)

    def checked_marks(self, values: Tensor) -> Tensor:
        """Return the marks, after extending them to the whole tensor if any other entry has changed."""
        if values.shape != self.shape or checksum_of_rest(values, self.marks) != self.rest:
            self.mark(values, torch.tensor(True))
        return self.marks


def _add_changes(writer: DeltaWriter, name: str, values: Tensor, marks: Tensor, rest: int) -> None:
    change = encode(marks, values)
    if marks.any() and not torch.equal(*torch.broadcast_tensors(marks, written := marks_of(change, values.shape))):
        rest = checksum_of_rest(values, written)  # a form with more entries was smaller on disk
    writer.add(name, Record(CHANGES_FILE, dtype_name(values.dtype), list(values.shape), "", rest=rest), change)


class ChangeTracker:
    """Follows the changes to one model. Under FSDP2 every rank must make every call, which gathers its tensors."""

    def __init__(self, model: nn.Module) -> None:
        self._model: Any = weakref.proxy(model)
        self._tracked: dict[str, _Tracked] = {}
        self._found: dict[str, Provenance] = {}
        self._names: dict[int, str] = {}
        self.keeps_originals = False  # needed to go back to an earlier checkpoint after the selection has moved

    @classmethod
    def of(cls, model: nn.Module) -> "ChangeTracker":
        """Return the model's tracker."""
        if model not in _TRACKERS:
            _TRACKERS[model] = cls(model)
        return _TRACKERS[model]

    def find_base(self) -> None:
        """Find the base's files, and what they lack. This must come before FSDP2 replaces the parameters."""
        self._found = find_origins(self._model, {})

    def start(self) -> None:
        """Compare the weights with the base's, unless an earlier run or a load has done that."""
        tensors, names = _distinct_tensors(self._model), names_by_tensor(tensors_of(self._model))
        if offloaded := [name for name, tensor in tensors.items() if tensor.is_meta]:
            raise DeltaError(f"{offloaded[0]} is offloaded, so its changes cannot be followed")
        self._names = {id(tensor): name for name, tensor in tensors.items()}
        for name, tensor in tensors.items():
            if name not in self._tracked:
                values, is_weight = (
                    whole_values(tensor),
                    isinstance(tensor, nn.Parameter) and tensor.is_floating_point(),
                )
                known = (
                    found for each in names[tensor] if (found := self._found.get(each)) and found.shape is not None
                )
                marks = _not_from_base(values, next(known, Provenance(None))) if is_weight else torch.tensor(True)
                self._tracked[name] = _Tracked(values, marks)
        self._found = {}  # which keeps the files mapped

    def note(self, param: Tensor, marks: Tensor) -> None:
        """Mark entries that are about to change."""
        tracked, values = self._tracked.get(self._names.get(id(param), "")), whole_values(param)  # on every rank
        if tracked is None or not (marks & ~tracked.marks).any():
            return
        earlier = tracked.checked_marks(values)
        if self.keeps_originals:
            tracked.originals.keep(values, marks & ~earlier if earlier.any() else marks)
        tracked.mark(values, earlier | marks)

    def save(self, path: Path | None, frozen: Collection[str]) -> None:
        """Write the changes, and the names of what the user froze, to a new file.

        Ranks that only supply their shards give no path.
        """
        self.start()
        edited = []
        with nullcontext() if path is None else staged(path, is_folder=False) as draft:
            writer = draft and DeltaWriter(draft)
            for name, tensor in _distinct_tensors(self._model).items():
                tracked, values = self._tracked[name], whole_values(tensor)
                was_whole, marks = bool(tracked.marks.all()), tracked.checked_marks(values)
                edited += [name] if not was_whole and marks.all() else []
                if writer:
                    _add_changes(writer, name, values, marks, tracked.rest)
            if writer:
                record = BaseRecord.of(self._model, dict.fromkeys(frozen, TensorRecord(trains=False, choice=False)))
                writer.finish(record.describe_origin(), None, {}, {}, record)
        if writer and edited:
            logger.warning(
                f"Something other than this optimizer has changed {len(edited)} tensors, such as {edited[0]}. They are "
                "saved whole from now on, and an earlier checkpoint now loads only into a fresh copy of the base."
            )

    def _as_base(self, name: str, tensor: Tensor, shape: list[int]) -> Tensor:
        """Return the base's values as far as they are known, in this shape."""
        values, tracked = whole_values(tensor), self._tracked.get(name)
        values = tracked.originals.reverted(values) if tracked and tracked.shape == values.shape else values
        return fitted(values, list(map(min, values.shape, shape)), shape, values.dtype)

    def _check(self, delta: Delta) -> None:
        """Refuse changes that were made to another model."""
        tensors = tensors_of(self._model)
        aliases = (
            {name for names in delta.run.ties for name in names}
            if delta.run
            else tensors.keys() - _distinct_tensors(self._model).keys()
        )
        if unknown := (tensors.keys() ^ delta.records.keys()) - aliases:
            raise delta.wrong_base("This model", f"only one of the two has {min(unknown)}")
        for name, record in delta.records.items():
            if not can_take(self._model, tensor := tensors[name], record.shape):
                raise delta.wrong_base(
                    "This model", f"its {name} has the shape {list(tensor.shape)}, not {record.shape}"
                )
            if tensor.is_meta:
                raise DeltaError(f"{name} is offloaded. Load the changes before that.")
            marks = marks_of(delta.change(name), record.shape)
            if checksum_of_rest(self._as_base(name, tensor, record.shape), marks) != record.rest:
                raise delta.wrong_base("This model", f"its {name}, in {dtype_name(tensor.dtype)}, has other values")

    def load(self, delta: Delta) -> None:
        """Give the model the weights that it had when these changes were saved. After an error, it is as it was."""
        self._check(delta)
        tie(self._model, delta.records, delta.run.ties if delta.run else ())
        tensors = tensors_of(self._model)
        for name, record in delta.records.items():
            values, change = self._as_base(name, tensors[name], record.shape), delta.change(name)
            tracked = _Tracked(values, marks := marks_of(change, record.shape))
            if self.keeps_originals:
                tracked.originals.keep(values, marks)
            overwrite(self._model, tensors[name], patch_(values, change))
            self._tracked[name] = tracked


def load_changes(model: nn.Module, checkpoint: PathLike) -> None:
    """Give a loaded base the weights of a checkpoint that `save=changes` wrote, in place.

    Args:
        model: The base, loaded as it was for training. After an error, it is as it was.
        checkpoint: The checkpoint's folder.
    """
    if (delta := changes_in(checkpoint)) is None:
        raise DeltaError(f"{checkpoint} has no {CHANGES_FILE}. Give a checkpoint that save=changes wrote.")
    own, saved = getattr(model, "config", None), delta.path.with_name("config.json")
    if hasattr(own, "from_dict") and saved.is_file():
        wanted = changed_settings(own, settings_like(own, saved.read_bytes()))
        sizes_and_ties = [key for key in wanted if is_vocabulary_size(key) or key.endswith("tie_word_embeddings")]
        if listed := as_keywords({key: wanted[key] for key in wanted.keys() - sizes_and_ties}, model):
            raise DeltaError(f"The run's config.json differs. Load the base with {listed}.")
    ChangeTracker.of(model).load(delta)
