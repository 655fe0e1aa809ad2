"""Which tensor of the base each tuned one started from."""

import torch
from torch import Tensor

from memopt_integrations.deltas.checkpoint import Checkpoint
from memopt_integrations.deltas.files import DeltaError
from memopt_integrations.deltas.forms import bits
from memopt_integrations.deltas.names import matcher

HALVES = (torch.bfloat16, torch.float16)


def sources(base: Checkpoint, tuned: Checkpoint) -> dict[str, str]:
    find = matcher(list(base.shapes))
    found = {name: source for name in tuned.shapes if (source := find(name))}
    if not found:
        raise DeltaError(f"{base.name} and {tuned.name} have no tensor's name in common. Give the model's own base.")
    for name in tuned.shapes.keys() - found.keys():
        # A head that the base ties to its embedding is missing from its files.
        alike = [other for other, shape in base.shapes.items() if len(shape) == 2 and shape == tuned.shapes[name]]
        if len(alike) == 1:
            found[name] = alike[0]
    return found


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
