"""Making an `Accelerator`'s own calls right for one of our optimizers. `Trainer` runs on one too."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor

from memopt_core import MemoptOptimizer, OptionError
from memopt_core.clipping import clip_factor, scale_, total_norm

_SUPPORTED_MODES = ("NO", "MULTI_")


def refuse_unsupported_mode(accelerator: Any, name: str) -> None:
    mode = accelerator.distributed_type.name
    if not mode.startswith(_SUPPORTED_MODES):
        raise OptionError(f"{name} does not run under {mode}. Use one process, device_map or DDP.")


class Binding:
    """Overrides methods on this one accelerator, until `remove()`."""

    def __init__(self, accelerator: Any, optimizer: MemoptOptimizer[Any]) -> None:
        if accelerator.scaler is not None:
            optimizer.refuse_scaling("fp16's loss scaling")
        self.accelerator, self.optimizer = accelerator, optimizer
        self._overridden: list[str] = []
        self._override("clip_grad_norm_", self._clip_grad_norm)
        self._override("backward", self._backward)

    def _backward(self, loss: Tensor, **options: Any) -> None:
        accelerator = self.accelerator
        if options:
            type(accelerator).backward(accelerator, loss, **options)
            return
        loss = loss / accelerator.gradient_accumulation_steps
        self.optimizer.backward(loss if accelerator.scaler is None else accelerator.scaler.scale(loss))

    def _override(self, name: str, method: Any) -> None:
        setattr(self.accelerator, name, method)
        self._overridden.append(name)

    def remove(self) -> None:
        while self._overridden:
            delattr(self.accelerator, self._overridden.pop())

    def _clip_grad_norm(self, parameters: Iterable[Tensor] | Tensor, max_norm: float, norm_type: float = 2) -> Tensor:
        self.accelerator.unscale_gradients()
        ours = {member.param for member in self.optimizer.members()}
        given = [parameters] if isinstance(parameters, Tensor) else parameters
        others = [param.grad for param in given if param not in ours and param.grad is not None]
        if not others:
            return self.optimizer.clip_grad_norm_(max_norm, norm_type)
        norm = total_norm([self.optimizer.grad_norm(norm_type), *others], norm_type)
        scale_([*self.optimizer.gradients(), *others], clip_factor(norm, max_norm))
        return norm
