"""One tensor's names: in the base's files, in the tuned model's, and in memory."""

import re
from collections.abc import Callable
from typing import Any

from torch import nn
from transformers import PreTrainedModel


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


def _conversions(model: Any) -> tuple[list[Any], list[Any]]:
    """Return the renamings that Transformers applies as it loads, and the conversions that also rearrange values."""
    if not isinstance(model, PreTrainedModel):
        return [], []
    try:
        from transformers.conversion_mapping import get_model_conversion_mapping
        from transformers.core_model_loading import WeightRenaming
    except ImportError:  # Transformers 4 renames little, and such a name is refused
        return [], []
    steps = get_model_conversion_mapping(model)
    renamings = [step for step in steps if isinstance(step, WeightRenaming)]
    return renamings, [step for step in steps if not isinstance(step, WeightRenaming)]


class Locator:
    """Finds the name in a loaded model of a tensor in its files."""

    def __init__(self, model: nn.Module) -> None:
        self._find = matcher(list(model.state_dict()))
        self._renamings, self._converters = _conversions(model)

    def _renamed(self, key: str) -> str:
        for renaming in self._renamings:
            key = renaming.rename_source_key(key)[0]
        return key

    def is_rearranged(self, key: str) -> bool:
        """Return whether loading fuses, splits or transposes this tensor, as it does experts."""
        renamed = self._renamed(key)
        return any(converter.rename_source_key(renamed)[1] for converter in self._converters)

    def is_fused(self, place: str) -> bool:
        """Return whether loading makes this tensor of the model's from others."""
        targets = (target for converter in self._converters for target in converter.target_patterns)
        return any(re.search(target, place) for target in targets)

    def is_renamed(self, key: str) -> bool:
        return self.place(key) != self._find(key)

    def place(self, key: str) -> str | None:
        return None if self.is_rearranged(key) else self._find(self._renamed(key)) or self._find(key)
