"""A model's tensors by their names in memory, and where its files hold each under another name or in pieces."""

import copy
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from memopt_core.base.files import open_tensors, weight_files

# What Transformers 4 renames in every model. Transformers 5 lists these among its conversions.
_LEGACY = {
    r"LayerNorm\.gamma$": "LayerNorm.weight",
    r"LayerNorm\.beta$": "LayerNorm.bias",
    r"weight_g$": "parametrizations.weight.original0",
    r"weight_v$": "parametrizations.weight.original1",
}
_WRAPPERS = re.compile(r"\b(_orig_mod|base_layer|original_module)\.")


def tensors_of(model: nn.Module) -> dict[str, Tensor]:
    """Return what `state_dict()` holds. A tied tensor is there under each of its names."""
    saved = model.state_dict(keep_vars=True)
    return {name.replace("_orig_mod.", ""): each for name, each in saved.items() if isinstance(each, Tensor)}


def names_by_tensor(tensors: dict[str, Tensor]) -> dict[Tensor, list[str]]:
    names = defaultdict(list)
    for name, tensor in tensors.items():
        names[tensor].append(name)
    return names


def _in_numeric_order(keys: Iterable[str]) -> list[str]:
    return sorted(keys, key=lambda key: re.sub(r"\d+", lambda number: number[0].zfill(9), key))


class Conversions:
    """What Transformers does to a file's tensors as it loads them. Some steps rename, and others rearrange values."""

    def __init__(self, model: nn.Module, steps: Sequence[Any]) -> None:
        own = [step for step in steps if not any(hasattr(op, "hf_quantizer") for op in getattr(step, "operations", ()))]
        self._renamings = [step for step in copy.deepcopy(own) if not hasattr(step, "operations")]
        self.converters = [step for step in own if hasattr(step, "operations")]
        self._patterns = {} if steps else _LEGACY | (getattr(model, "_checkpoint_conversion_mapping", None) or {})

    def renamed(self, key: str) -> str:
        for renaming in self._renamings:
            key = renaming.rename_source_key(key)[0]
        changed = (re.sub(old, new, key) for old, new in self._patterns.items() if re.search(old, key))
        return next(changed, key)

    def converter_of(self, renamed: str) -> tuple[Any, str, str] | None:
        """Return the step that rearranges this tensor, the name of its first result, and the pattern that matched."""
        matches = ((step, *step.rename_source_key(renamed)) for step in self.converters)
        return next((match for match in matches if match[2] is not None), None)


class SavedTensors:
    """The weights in a folder, read one at a time by their names in a model. `shapes` has those that are there."""

    def __init__(self, folder: Path, model: nn.Module, conversions: Sequence[Any]) -> None:
        self.folder, self._model = folder, model
        self._files = {key: file for file in map(open_tensors, weight_files(folder)) for key in file.shapes}
        self._names = {_WRAPPERS.sub("", name): name for name in tensors_of(model)}
        self._keys: dict[str, str] = {}
        self._pieces: dict[str, list[tuple[Any, str, str]]] = defaultdict(list)  # by the first tensor made of them
        steps = Conversions(model, conversions)
        for key in _in_numeric_order(self._files):
            renamed = steps.renamed(key)
            if (match := steps.converter_of(renamed)) and self._place(match[1]):
                self._pieces[match[1]].append((match[0], match[2], key))
            elif place := self._place(renamed) or self._place(key):
                self._keys[place] = key
        self.shapes = {name: self._files[key].shapes[key] for name, key in self._keys.items()}
        self._made_with: dict[str, str] = {}
        for first in self._pieces:
            with suppress(Exception):  # a step that needs values, or pieces that the files lack
                made = self._converted(first, lambda key: torch.empty(self._files[key].shapes[key], device="meta"))
                self.shapes |= {name: tuple(tensor.shape) for name, tensor in made.items()}
                self._made_with |= dict.fromkeys(made, first)

    def _place(self, key: str) -> str | None:
        """A model with a head has a prefix that one without lacks, and either loads the other's files."""
        prefix = f"{getattr(self._model, 'base_model_prefix', '')}."
        spellings = key.removeprefix(prefix), prefix + key, key
        return next((self._names[name] for name in spellings if name in self._names), None)

    def _converted(self, first: str, read: Callable[[str], Tensor]) -> dict[str, Tensor]:
        converter = copy.deepcopy(self._pieces[first][0][0])
        for _, pattern, key in self._pieces[first]:
            converter.add_tensor(first, key, pattern, read(key))
        made = converter.convert(self._place(first), model=self._model, config=self._model.config)
        return {
            place: each[0] if isinstance(each, list) else each
            for key, each in made.items()
            if (place := self._place(key))
        }

    def read(self, name: str) -> Tensor:
        """Return a tensor that the caller may change."""
        if name in self._made_with:
            return self._converted(self._made_with[name], lambda key: self._files[key].read(key))[name]
        return self._files[self._keys[name]].read(self._keys[name])

    def peek(self, name: str) -> Tensor | None:
        """Return a tensor to take a sample of, unless it would have to be read whole."""
        return self._files[self._keys[name]].peek(self._keys[name]) if name in self._keys else None
