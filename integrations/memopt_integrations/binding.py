"""Making an `Accelerator`'s own calls right for one of our optimizers. `Trainer` runs on one too."""

from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor, nn

from memopt_core import REGISTRY, MemoptOptimizer, OptionError
from memopt_core.adapting import settle_compact_grads
from memopt_core.clipping import clip_factor, scale_, total_norm
from memopt_core.ddp import adopt_ddp, compact_parameters, ddp_in, hidden_from_ddp, leaves_alone
from memopt_integrations.overrides import Overrides

Original = Callable[..., Any]

_SUPPORTED_MODES = ("NO", "MULTI_")


def _shards(accelerator: Any) -> bool:
    return bool(getattr(accelerator, "is_fsdp2", False))


def refuse_unsupported_mode(accelerator: Any, name: str) -> None:
    mode, entry = accelerator.distributed_type.name, REGISTRY.get(name)
    can_shard = entry is not None and not (entry.local or entry.second_order)
    if not (mode.startswith(_SUPPORTED_MODES) or (can_shard and _shards(accelerator))):
        alternatives = "one process, device_map, DDP or FSDP2" if can_shard else "one process, device_map or DDP"
        raise OptionError(f"{name} does not run under this {mode} set-up. Use {alternatives}.")


class Binding:
    """Overrides methods on this one accelerator, until `remove()`."""

    def __init__(self, accelerator: Any, optimizer: Any, model: nn.Module) -> None:
        self.accelerator, self.optimizer, self.model = accelerator, optimizer, model
        self.inner = getattr(optimizer, "optim", optimizer)  # what a LocalOptimizer wraps
        self.overrides = Overrides()
        optimizer.attach(model)
        self.overrides.add(accelerator, "prepare_model", self._prepare_model)
        if isinstance(self.inner, MemoptOptimizer):
            if accelerator.scaler is not None:
                self.inner.refuse_scaling("fp16's loss scaling")
            self.overrides.add(accelerator, "backward", self._backward)
            self.overrides.add(accelerator, "clip_grad_norm_", self._clip_grad_norm)
            self.overrides.add(accelerator, "clip_grad_value_", self._clip_grad_value)
            self.overrides.on_removal(self.inner.discard_held_gradients)

    def start(self, wrapped: nn.Module | None, compact_grads: bool | None, obstacle: str | None = None) -> None:
        """`wrapped` is the model as the accelerator has prepared it, if it already has."""
        optimizer, ddp = self.optimizer, ddp_in(wrapped)
        if not isinstance(optimizer, MemoptOptimizer):
            compact_grads = False
        elif optimizer.defaults.get("compact_grads"):
            compact_grads = True
        elif "compact_grads" in optimizer.defaults:
            self.overrides.on_removal(optimizer.remove_hooks)
        if _shards(self.accelerator):
            obstacle = "FSDP2 reduces dense gradients itself"
        elif ddp is not None and compact_grads is not False:
            sparse = [
                member.param for member in optimizer.members() if member.compressed and member.param.requires_grad
            ]
            if not leaves_alone(ddp, sparse):
                obstacle = "the model was wrapped in DDP first; create the optimizer before prepare()"
        settle_compact_grads(optimizer, self.model, compact_grads, obstacle)
        if ddp is not None:
            self._adopt(ddp)

    def remove(self) -> None:
        self.overrides.remove()

    def _adopt(self, ddp: Any) -> None:
        self.overrides.on_removal(lambda: setattr(ddp, "require_backward_grad_sync", True))
        adopt_ddp(ddp, self.optimizer)

    def _prepare_model(self, original: Original, model: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if not any(module is self.model for module in model.modules()):
            return original(model, *args, **kwargs)
        with hidden_from_ddp(model, compact_parameters(self.optimizer)):
            prepared = original(model, *args, **kwargs)
        if (ddp := ddp_in(prepared)) is not None:
            self._adopt(ddp)
        return prepared

    def _backward(self, original: Original, loss: Tensor, **options: Any) -> None:
        if options:
            original(loss, **options)
            return
        loss, scaler = loss / self.accelerator.gradient_accumulation_steps, self.accelerator.scaler
        self.inner.backward(loss if scaler is None else scaler.scale(loss))

    def _split(self, parameters: Iterable[Tensor] | Tensor) -> tuple[list[Tensor], list[Tensor] | None]:
        """The given parameters, and the gradients among them that are not ours: None if none is ours."""
        given = [parameters] if isinstance(parameters, Tensor) else list(parameters)
        ours = {member.param for member in self.inner.members() if member.param.requires_grad}
        if ours.isdisjoint(given):
            return given, None
        if not ours.issubset(given):
            raise OptionError(f"Clip all of {self.inner.method}'s parameters in one call, or none of them.")
        self.accelerator.unscale_gradients()
        return given, [param.grad for param in given if param not in ours and param.grad is not None]

    def _clip_grad_norm(
        self, original: Original, parameters: Iterable[Tensor] | Tensor, max_norm: float, norm_type: float = 2
    ) -> Any:
        given, others = self._split(parameters)
        if others is None:
            return original(given, max_norm, norm_type)
        if not others:
            return self.inner.clip_grad_norm_(max_norm, norm_type)
        if max_norm != float("inf"):
            self.inner.refuse_scaling("Clipping")
        norm = total_norm([self.inner.grad_norm(norm_type), *others], norm_type)
        scale_([*self.inner.gradients(), *others], clip_factor(norm, max_norm))
        return norm

    def _clip_grad_value(self, original: Original, parameters: Iterable[Tensor] | Tensor, clip_value: float) -> None:
        given, others = self._split(parameters)
        if others is None:
            original(given, clip_value)
            return
        self.inner.refuse_scaling("Clipping")
        for grad in [*self.inner.gradients(), *others]:
            grad.clamp_(-clip_value, clip_value)
