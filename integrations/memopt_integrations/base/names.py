"""One tensor's names: in the base's files, in the tuned model's, and in memory."""

import re
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from memopt_core import OptionError
from memopt_core.binding import Conversions, DeltaError
from memopt_integrations.base.files import ModelFiles
from memopt_integrations.base.model import meta_model, suppress_logs


def _modern(name: str) -> str:
    return name.replace("LayerNorm.gamma", "LayerNorm.weight").replace("LayerNorm.beta", "LayerNorm.bias")


def _unprefixed(name: str) -> str:
    subfolder, slash, key = name.rpartition("/")
    return subfolder + slash + key.partition(".")[2]


def matcher(names: list[str]) -> Callable[[str], str | None]:
    """Return a function that finds a name among `names`, despite a prefix (`transformer.`) or BERT's old spelling."""
    whole = {_modern(name): name for name in names}
    unprefixed: dict[str, list[str]] = {}
    for modern, name in whole.items():
        unprefixed.setdefault(_unprefixed(modern), []).append(name)

    def find(name: str) -> str | None:
        name = _modern(name)
        longer = unprefixed.get(name, [])
        return whole.get(name) or whole.get(_unprefixed(name)) or (longer[0] if len(longer) == 1 else None)

    return find


def conversions_of(model: Any) -> list[Any]:
    """Return all that Transformers would do to a file's tensors as it loads this model."""
    try:
        from transformers.conversion_mapping import get_model_conversion_mapping
    except ImportError:  # Transformers 4
        return []
    return list(get_model_conversion_mapping(model)) if isinstance(model, PreTrainedModel) else []


class Locator:
    """Finds a saved tensor's `place`: its name in the loaded model."""

    def __init__(self, model: nn.Module) -> None:
        self._find, self._steps = matcher(list(model.state_dict())), Conversions(model, conversions_of(model))

    def is_rearranged(self, key: str) -> bool:
        """Return whether loading fuses, splits or transposes this tensor, as it does experts."""
        return self._steps.converter_of(self._steps.renamed(key)) is not None

    def is_fused(self, place: str) -> bool:
        """Return whether loading builds the tensor in this place from others."""
        targets = (target for converter in self._steps.converters for target in converter.target_patterns)
        return any(re.search(target, place) for target in targets)

    def is_renamed(self, key: str) -> bool:
        return self.place(key) != self._find(key)

    def place(self, key: str) -> str | None:
        return None if self.is_rearranged(key) else self._find(self._steps.renamed(key)) or self._find(key)


class Pairs:
    """Finds the tensor of the base that each tuned one started from.

    `namesakes` are those that have its name, in any spelling. `sources` adds those that only their shape suggests.
    """

    def __init__(self, base: ModelFiles, tuned: ModelFiles, trust_remote_code: bool) -> None:
        find = matcher(list(base.shapes))
        self.namesakes = {name: source for name in tuned.shapes if (source := find(name))}
        self.rearranged: set[str] = set()  # those that one of the two holds fused, and the other apart
        unused = base.shapes.keys() - set(self.namesakes.values())
        if unused and len(self.namesakes) < len(tuned.shapes):
            with suppress(OptionError), suppress_logs():  # a model that Transformers cannot build is never renamed
                locator = Locator(meta_model(str(tuned.folder), torch.float32, trust_remote_code))
                self._pair_as_loaded(locator, unused, tuned.shapes.keys() - self.namesakes.keys())
        if not self.namesakes:
            inner = [part for part in base.parts[1:] if part.name == tuned.folder.name] or [
                part for part in tuned.parts[1:] if part.name == base.folder.name
            ]
            remedy = f"Give {inner[0]} in place of the folder above it." if inner else "Give the model's own base."
            raise DeltaError(f"{base.name} and {tuned.name} have no tensor's name in common. {remedy}")
        by_shape = defaultdict(list)
        for name, shape in base.shapes.items():
            by_shape[shape].append(name)
        # A head that the base ties to its embedding is missing from its files.
        alike = {name: by_shape[shape] for name, shape in tuned.shapes.items() if len(shape) == 2}
        self.sources = {name: others[0] for name, others in alike.items() if len(others) == 1} | self.namesakes

    def _pair_as_loaded(self, locator: Locator, in_base: set[str], in_tuned: set[str]) -> None:
        """Pair the tensors that have one name in memory, whichever of its names each file uses."""
        by_place = {locator.place(name): name for name in sorted(in_base)}
        is_fused = any(map(locator.is_rearranged, in_base | in_tuned))
        for name in in_tuned:
            if (place := locator.place(name)) is not None and place in by_place:
                self.namesakes[name] = by_place[place]
            elif is_fused and (locator.is_rearranged(name) or (place and locator.is_fused(place))):
                self.rearranged.add(name)
