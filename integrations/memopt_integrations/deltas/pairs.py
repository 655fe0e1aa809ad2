"""Which tensor of the base each tuned one started from."""

from collections import defaultdict
from contextlib import suppress

import torch
from torch import Tensor

from memopt_core import OptionError
from memopt_integrations._meta.model import meta_model
from memopt_integrations._meta.tensors import suppress_logs
from memopt_integrations.deltas.checkpoint import Checkpoint
from memopt_integrations.deltas.files import DeltaError
from memopt_integrations.deltas.forms import bits
from memopt_integrations.deltas.names import Locator, matcher

HALVES = (torch.bfloat16, torch.float16)


def _locator(tuned: Checkpoint, trust_remote_code: bool) -> Locator | None:
    with suppress(OptionError), suppress_logs():  # it is no model of Transformers', and is never renamed
        return Locator(meta_model(str(tuned.folder), torch.float32, trust_remote_code))
    return None


class Pairs:
    """The base's name for each tuned tensor that it has."""

    def __init__(self, base: Checkpoint, tuned: Checkpoint, trust_remote_code: bool = False) -> None:
        find = matcher(list(base.shapes))
        self.namesakes = {name: source for name in tuned.shapes if (source := find(name))}
        self.rearranged: set[str] = set()  # those that one of the two holds fused, and the other apart
        unused = base.shapes.keys() - set(self.namesakes.values())
        if unused and len(self.namesakes) < len(tuned.shapes) and (locator := _locator(tuned, trust_remote_code)):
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


def are_comparable(old: Tensor, new: Tensor) -> bool:
    return old.dim() == new.dim() and (old.dtype == new.dtype or (old.is_floating_point() and new.is_floating_point()))


def trained_in(start: Tensor, new: Tensor) -> torch.dtype | None:
    """Return the half dtype that the base was rounded to for training, if that explains most differences."""
    if not new.is_floating_point() or new.element_size() <= 2:
        return None
    start, new = (tensor.reshape(-1)[:: (new.numel() >> 12) | 1] for tensor in (start, new))
    differing = {
        half: int((bits(start.to(half or new.dtype).to(new.dtype)) != bits(new)).sum()) for half in (None, *HALVES)
    }
    best = min(differing, key=differing.__getitem__)
    return best if differing[best] < differing[None] / 2 else None
