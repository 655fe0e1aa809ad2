"""A loss scaler that repeats an overflowing batch instead of skipping it."""

import math
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from memopt_core.gradients.scaling import scale_
from memopt_core.options import OptionError
from memopt_core.stats.norms import total_norm


class RetryingScaler:
    """A loss scaler that repeats an overflowing batch, so that every worker takes every step and none drifts.

    Args:
        init_scale: The first loss scale.
        growth_interval: Steps without an overflow after which the scale doubles.
        max_retries: How often one batch is repeated, each time at half the scale.
    """

    def __init__(self, init_scale: float = 2.0**16, growth_interval: int = 2000, max_retries: int = 16) -> None:
        if not (0 < init_scale < math.inf and growth_interval >= 1 and max_retries >= 0):
            raise OptionError("RetryingScaler needs init_scale above 0, growth_interval from 1 and max_retries from 0.")
        self.scale, self.growth_interval, self.max_retries = float(init_scale), growth_interval, max_retries
        self._good_steps = 0

    def accumulate(self, optimizer: Any, passes: Callable[[float], Any]) -> bool:
        """Call `passes` until the gradients are finite, and unscale them, ready for clipping and `step()`.

        After `max_retries` the scale cannot be the cause: it is put back, the gradients are cleared, and this
        returns False.

        Args:
            optimizer: The optimizer whose gradients these are.
            passes: Takes the scale, and backpropagates that many times the loss.
        """
        for retries in range(self.max_retries + 1):
            scale = self.scale / 2**retries
            optimizer.zero_grad()
            store = getattr(getattr(optimizer, "optim", optimizer), "store", None)
            with nullcontext() if store is None else store.training_pass(scale):
                passes(scale)
            if _unscale(optimizer, scale).isfinite():
                self._good_steps = 0 if retries else self._good_steps + 1
                self.scale = scale * (2 if self._good_steps and self._good_steps % self.growth_interval == 0 else 1)
                return True
        optimizer.zero_grad()
        return False

    def state_dict(self) -> dict[str, Any]:
        return {"scale": self.scale, "good_steps": self._good_steps}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.scale, self._good_steps = state_dict["scale"], state_dict["good_steps"]


@torch.no_grad()
def _unscale(optimizer: Any, scale: float) -> Tensor:
    """Divide the gradients by `scale`, and return their norm."""
    if hasattr(optimizer, "scale_gradients_"):
        optimizer.scale_gradients_(1 / scale)
        norm: Tensor = optimizer.clip_grad_norm_(math.inf)
        return norm
    grads = [param.grad for group in optimizer.param_groups for param in group["params"] if param.grad is not None]
    scale_(grads, 1 / scale)
    return total_norm(grads)
