"""The base's and the tuned model's tensors, by the names that peft will find in memory."""

import math

import torch
from torch import Tensor, nn

from memopt_integrations.deltas.checkpoint import Checkpoint
from memopt_integrations.deltas.files import DeltaError
from memopt_integrations.deltas.forms import fitted
from memopt_integrations.deltas.names import Locator
from memopt_integrations.deltas.pairs import Pairs, are_comparable, trained_in
from memopt_integrations.deltas.peft_trace import OTHER_WAY


class Models:
    def __init__(self, base: Checkpoint, tuned: Checkpoint, model: nn.Module, trust_remote_code: bool) -> None:
        self.base, self.tuned = base, tuned
        self._sources = Pairs(base, tuned, trust_remote_code).namesakes
        tensors, locator = model.state_dict(keep_vars=True), Locator(model)
        places = {key: locator.place(key) for key in tuned.shapes}
        if inner := [key for key in tuned.shapes if "/" in key]:
            raise DeltaError(f"An adapter cannot hold {inner[0]}, which is in a subfolder. {OTHER_WAY}")
        if unknown := [key for key, place in places.items() if not place and self._differs(key)]:
            more = f" and {len(unknown) - 3} more" if len(unknown) > 3 else ""
            raise DeltaError(
                f"peft cannot hold {', '.join(unknown[:3])}{more}: Transformers fuses or drops them as it loads "
                f"{type(model).__name__}. {OTHER_WAY}"
            )
        own = {place: key for key, place in places.items() if place}
        shared = {tensors[place]: key for place, key in own.items()}
        self.keys = {name: own.get(name, shared[each]) for name, each in tensors.items() if each in shared}
        self.are_renamed = any(map(locator.is_renamed, own.values()))

    def pair(self, key: str) -> tuple[Tensor | None, Tensor]:
        """Return the tensor as training found it, in the tuned shape (None if it is new), and the tuned tensor."""
        new = self.tuned.read(key)
        if key not in self._sources or not are_comparable(old := self.base.read(self._sources[key]), new):
            return None, new
        old = fitted(old, list(map(min, old.shape, new.shape)), new.shape, new.dtype)
        return (old.copy_(old.to(half)) if (half := trained_in(old, new)) else old), new

    def is_resized(self, key: str) -> bool:
        return self.base.shapes[self._sources[key]] != self.tuned.shapes[key]

    def _differs(self, key: str) -> bool:
        old, new = self.pair(key)
        return old is None or self.is_resized(key) or not torch.equal(old, new)

    def change(self, name: str) -> Tensor:
        old, new = self.pair(self.keys[name])
        assert old is not None
        dtype = torch.promote_types(new.dtype, torch.float32)
        return new.to(dtype, copy=True).sub_(old)

    def dtype_to_load(self) -> torch.dtype | None:
        """Return the dtype that the base was trained in, if its files have another. The largest tensor decides."""
        alike = [key for key in self._sources if not self.is_resized(key)]
        if not alike:
            return None
        key = max(alike, key=lambda key: math.prod(self.tuned.shapes[key]))
        old, new = self.base.read(self._sources[key]), self.tuned.read(key)
        dtype = trained_in(old, new) or new.dtype
        return dtype if dtype != old.dtype else None
