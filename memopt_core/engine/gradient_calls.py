"""The optimizer's own calls between a backward pass and a step. Each asks the gradient store."""

import math
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from memopt_core._moved import STORE_METHODS
from memopt_core.gradients.clipping import clip_factor, scale_
from memopt_core.gradients.store import GradientStore
from memopt_core.options import OptionError
from memopt_core.stats.norms import joint_norm


class GradientCalls:
    store: GradientStore

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            return getattr(self.store, name) if name in STORE_METHODS else super().__getattribute__(name)

    @property
    def needs_adapter(self) -> bool:
        """Whether a framework that knows only `loss.backward()` and `.grad` would get it wrong."""
        return self.store.needs_adapter

    def backward(self, loss: Tensor) -> None:
        """`loss.backward()`, plus whatever else this optimizer needs from the pass."""
        self.store.backward(loss)

    def remove_hooks(self) -> None:
        """Take this optimizer's hooks off the model. They also go when the optimizer does."""
        self.store.remove_hooks()

    def scale_gradients_(self, factor: Tensor | float) -> None:
        """Multiply all that the backward passes left, as if the loss had been multiplied."""
        self.store.scale_(factor)

    @torch.no_grad()
    def grad_norm(self, norm_type: float = 2.0) -> Tensor:
        """The norm of the gradient entries that the next step will apply."""
        members = (member for member in self.store.owner.members() if member.param.grad is not None)
        return joint_norm(((member, [self.store.applied(member)]) for member in members), norm_type)

    @torch.no_grad()
    def clip_grad_norm_(self, max_norm: float, norm_type: float = 2.0) -> Tensor:
        """Scale the gradients so that `grad_norm()` is at most `max_norm`, and return what it was."""
        if not max_norm >= 0:
            raise OptionError(f"max_norm must be at least 0; got {max_norm!r}.")
        if max_norm != math.inf:
            self.store.refuse_scaling("Clipping")
            self.store.before_clipping()
        norm = self.grad_norm(norm_type)
        if max_norm != math.inf:
            scale_(self.store.gradients(), clip_factor(norm, max_norm))
        return norm
