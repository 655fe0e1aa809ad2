"""What a run has changed in a model, known without a copy of the base and without reading it.

The optimizer marks entries before it first trains them, and a checksum covers the rest. If anything else edits a
tensor, the checksum shows that, and the tensor is saved whole.
"""

import weakref
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from memopt_core.binding import former_vocabulary_size, logger, roles_in, whole_values, write_whole_values
from memopt_integrations.base.checksum import checksum_of_rest
from memopt_integrations.base.config import as_keywords, changed_settings, settings_like
from memopt_integrations.base.files import CHANGES_FILE
from memopt_integrations.base.model import tensors_of
from memopt_integrations.base.tensor_files import DeltaError, PathLike, staged
from memopt_integrations.deltas.delta_file import Delta, DeltaWriter, Record, changes_in, dtype_name
from memopt_integrations.deltas.forms import UndoLog, encode, marks_of, patch_

_LOADED = "_is_hf_initialized"  # Transformers 5 marks the parameters that it has read from files
_TRACKERS: "weakref.WeakKeyDictionary[nn.Module, ChangeTracker]" = weakref.WeakKeyDictionary()


def _not_from_files(model: nn.Module) -> dict[Tensor, Tensor]:
    """Mark what loading the base again may not give: new layers, and the rows of added tokens."""
    params: list[Tensor] = list(model.parameters())
    marks: dict[Tensor, Tensor] = {}
    for module in (each for each in model.modules() if hasattr(type(each), "get_input_embeddings")):
        if (size := former_vocabulary_size(module)) is not None:
            tokens = module.config.get_text_config().vocab_size  # type: ignore[union-attr, operator]
            for param in (each for each in module.parameters() if each.shape[:1] == (tokens,)):
                marks[param] = (torch.arange(tokens) >= size).view(-1, *[1] * (param.dim() - 1))
    knows_files = any(hasattr(param, _LOADED) for param in params)
    heads = {model.get_parameter(name) for name, role in roles_in(model).items() if role in ("pooler", "task_head")}
    new = (param for param in params if (not hasattr(param, _LOADED) if knows_files else param in heads))
    return dict.fromkeys(new, torch.tensor(True)) | marks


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
        new = _not_from_files(model)
        self._new = {name: new[tensor] for name, tensor in tensors_of(model).items() if tensor in new}
        self._names: dict[int, str] = {}
        self.keeps_originals = False  # needed to go back to an earlier checkpoint after the selection has moved

    @classmethod
    def of(cls, model: nn.Module) -> "ChangeTracker":
        """Return the model's tracker. The first call must come before FSDP2 replaces its parameters."""
        if model not in _TRACKERS:
            _TRACKERS[model] = cls(model)
        return _TRACKERS[model]

    def start(self) -> None:
        """Make the present weights the base, unless an earlier run or a load has set one."""
        tensors, is_first = tensors_of(self._model), not self._tracked
        if offloaded := [name for name, tensor in tensors.items() if tensor.is_meta]:
            raise DeltaError(f"{offloaded[0]} is offloaded, so its changes cannot be followed")
        self._names = {id(tensor): name for name, tensor in tensors.items()}
        for name in (name for name in tensors if name not in self._tracked):
            tensor = tensors[name]
            is_weight = is_first and isinstance(tensor, nn.Parameter) and tensor.is_floating_point()
            self._tracked[name] = _Tracked(whole_values(tensor), self._new.get(name, torch.tensor(not is_weight)))

    def note(self, param: Tensor, marks: Tensor) -> None:
        """Mark entries that are about to change."""
        tracked = self._tracked.get(self._names.get(id(param), ""))
        if tracked is None or not (marks & ~tracked.marks).any():
            return
        values = whole_values(param)
        earlier = tracked.checked_marks(values)
        if self.keeps_originals:
            tracked.originals.keep(values, marks & ~earlier if earlier.any() else marks)
        tracked.mark(values, earlier | marks)

    def save(self, path: Path | None) -> None:
        """Write the changes to a new file. Ranks that only supply their shards give no path."""
        self.start()
        edited = []
        with nullcontext() if path is None else staged(path, is_folder=False) as draft:
            writer = draft and DeltaWriter(draft)
            for name, tensor in tensors_of(self._model).items():
                tracked, values = self._tracked[name], whole_values(tensor)
                was_whole, marks = bool(tracked.marks.all()), tracked.checked_marks(values)
                edited += [name] if not was_whole and marks.all() else []
                if writer:
                    _add_changes(writer, name, values, marks, tracked.rest)
            if writer:
                writer.finish(getattr(self._model, "name_or_path", "") or "a model without a name", None, {}, {})
        if writer and edited:
            logger.warning(
                f"Something other than this optimizer has changed {len(edited)} tensors, such as {edited[0]}. They are "
                "saved whole from now on, and an earlier checkpoint now loads only into a fresh copy of the base."
            )

    def _as_base(self, name: str, tensor: Tensor) -> Tensor:
        values, tracked = whole_values(tensor), self._tracked.get(name)
        return tracked.originals.reverted(values) if tracked and tracked.shape == values.shape else values

    def _check(self, delta: Delta) -> None:
        """Refuse changes that were made to another model."""
        tensors = tensors_of(self._model)
        if unknown := tensors.keys() ^ delta.records.keys():
            raise delta.wrong_base("This model", f"only one of the two has {min(unknown)}")
        for name, tensor in tensors.items():
            record = delta.records[name]
            if (shape := list(tensor.shape)) != record.shape:
                raise delta.wrong_base("This model", f"its {name} has the shape {shape}, not {record.shape}")
            if tensor.is_meta:
                raise DeltaError(f"{name} is offloaded. Load the changes before that.")
            if checksum_of_rest(self._as_base(name, tensor), marks_of(delta.change(name), record.shape)) != record.rest:
                raise delta.wrong_base("This model", f"its {name}, in {dtype_name(tensor.dtype)}, has other values")

    def load(self, path: Path) -> None:
        """Give the model the weights that it had when these changes were saved. After an error, it is as it was."""
        self._check(delta := Delta(path))
        for name, tensor in tensors_of(self._model).items():
            values, change = self._as_base(name, tensor), delta.change(name)
            tracked = _Tracked(values, marks := marks_of(change, tensor.shape))
            if self.keeps_originals:
                tracked.originals.keep(values, marks)
            write_whole_values(tensor, patch_(values.contiguous(), change))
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
        if listed := as_keywords(wanted, model):
            raise DeltaError(f"The run's config.json differs. Load the base with {listed}.")
    ChangeTracker.of(model).load(delta.path)
