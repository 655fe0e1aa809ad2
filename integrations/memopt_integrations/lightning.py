"""Our optimizers under Lightning's `Trainer` and under Fabric, on one device or with DDP."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from memopt_core import OptionError
from memopt_core.binding import Binding, Original, Overrides, add_saved_overlays, announce_summary, capabilities_of
from memopt_integrations._extras import needs_extra

__all__ = ["MemoptCallback", "setup_fabric"]


def _installed(*names: str) -> list[Any]:
    """Import those of these packages that are installed, or else fail on the first."""
    found = [name for name in names if find_spec(name.partition(".")[0])]
    return list(map(import_module, found or names[:1]))


with needs_extra("lightning"):
    # Lightning is published under two sets of names, and a Trainer takes only callbacks of its own package.
    _TRAINERS = _installed("lightning.pytorch", "pytorch_lightning")
    _PACKAGES = [*_TRAINERS, *_installed("lightning.fabric", "lightning_fabric")]

_Callback: Any = type("Callback", tuple(package.Callback for package in _TRAINERS), {})


def _is_strategy(strategy: Any, kind: str) -> bool:
    return any(isinstance(strategy, getattr(package.strategies, kind)) for package in _PACKAGES)


def _refuse_strategy(strategy: Any) -> None:
    is_known = _is_strategy(strategy, "SingleDeviceStrategy") or _is_strategy(strategy, "DDPStrategy")
    if not is_known or _is_strategy(strategy, "DeepSpeedStrategy"):
        raise OptionError(
            f"memopt does not run under Lightning's {type(strategy).__name__}. Use one device or strategy='ddp', "
            "or FSDP2 in a plain script or with Accelerate."
        )


def _bind(optimizer: Any, model: nn.Module, strategy: Any, precision: Any, overrides: Overrides) -> Binding:
    binding = Binding(optimizer, model)
    overrides.on_removal(binding.remove)
    if binding.capabilities.local and getattr(strategy, "world_size", 1) > 1:
        raise OptionError(
            f"{optimizer.method} keeps different weights on each process, but Lightning would validate and save one "
            "process's as the model. Use another optimizer, or local rounds with Accelerate or in a plain script."
        )
    if getattr(precision, "scaler", None) is not None:
        binding.refuse_scaling("16-mixed precision's loss scaling")
    return binding


def _wrap_model(bindings: Sequence[Binding], model: nn.Module, wrap: Callable[[], Any]) -> Any:
    for binding in bindings:
        wrap = partial(binding.wrap, model, wrap)
    return wrap()


def _second_order_optimizer(bindings: Sequence[Binding], optimizers: int) -> Any:
    """Return the optimizer that must run the backward pass itself, if any."""
    found = next((binding.optimizer for binding in bindings if binding.capabilities.second_order), None)
    if found is not None and optimizers > 1:
        raise OptionError(f"{found.method} takes over every backward pass, so it must be the only optimizer.")
    return found


def _backward(optimizer: Any, loss: Tensor, *args: Any, **kwargs: Any) -> None:
    if args or kwargs:
        raise OptionError(f"{optimizer.method} runs the backward pass itself. Pass only the loss.")
    optimizer.backward(loss)


def _load_model(model: nn.Module, original: Original, checkpoint: Any, *args: Any, **kwargs: Any) -> None:
    """Lightning loads the weights before it creates the optimizer, which would add those over quantised layers."""
    add_saved_overlays(model, checkpoint["state_dict"])
    original(checkpoint, *args, **kwargs)


class MemoptCallback(_Callback):  # type: ignore[misc]
    """Adapts a `Trainer` to the memopt optimizers that `configure_optimizers` returns.

    Args:
        compact_grads: Whether to use compact gradients. By default they are on wherever they are correct.
    """

    def __init__(self, compact_grads: bool | None = None) -> None:
        self._compact_grads, self._on_strategy, self._on_optimizers = compact_grads, Overrides(), Overrides()
        self._bindings: list[Binding] = []
        self._optimizers_made = False

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._remove()
        self._on_strategy.add(trainer.strategy, "load_model_state_dict", partial(_load_model, pl_module))
        if stage != "fit":
            return
        _refuse_strategy(strategy := trainer.strategy)
        self._on_strategy.add(strategy, "setup_optimizers", self._setup_optimizers)
        if _is_strategy(strategy, "DDPStrategy"):
            self._on_strategy.add(strategy, "configure_ddp", partial(self._configure_ddp, trainer))
            if not pl_module.automatic_optimization:
                self._on_strategy.add(strategy, "post_backward", partial(self._post_backward, strategy))

    def _configure_ddp(self, trainer: Any, original: Original) -> None:
        """Build the optimizers before DDP wraps the model, since it must know which gradients to leave alone."""
        trainer.strategy.setup_optimizers(trainer)
        self._optimizers_made = True
        _wrap_model(self._bindings, trainer.lightning_module, lambda: original() or trainer.strategy.model)

    def _setup_optimizers(self, original: Original, trainer: Any) -> None:
        if self._optimizers_made:
            self._optimizers_made = False
            return
        self._on_optimizers.remove()  # a tuner may ask for new ones in mid-run
        original(trainer)
        module, strategy, overrides = trainer.lightning_module, trainer.strategy, self._on_optimizers
        if not (ours := [optimizer for optimizer in trainer.optimizers if capabilities_of(optimizer)]):
            raise OptionError("MemoptCallback was given, but configure_optimizers() returns none of memopt's.")
        self._bindings = [_bind(each, module, strategy, strategy.precision_plugin, overrides) for each in ours]
        for binding in self._bindings:
            if trainer.gradient_clip_val:
                binding.refuse_scaling(f"gradient_clip_val={trainer.gradient_clip_val}")
            binding.set_accumulation(trainer.accumulate_grad_batches, "accumulate_grad_batches")
            binding.start(strategy.model, self._compact_grads)
            binding.log_stats(partial(_log, trainer))
            binding.announce_passes()
            if binding.rule is not None and trainer.is_global_zero:
                announce_summary(binding.rule)
        overrides.add(strategy, "backward", partial(self._training_backward, trainer))
        optimizer = _second_order_optimizer(self._bindings, len(trainer.optimizers))
        if optimizer is not None and any(type(module).backward is each.LightningModule.backward for each in _TRAINERS):
            overrides.add(module, "backward", lambda _, *args, **kwargs: _backward(optimizer, *args, **kwargs))

    def _training_backward(self, trainer: Any, original: Original, *args: Any, **kwargs: Any) -> Any:
        with ExitStack() as stack:
            for binding in self._bindings:  # a callback may have changed the number
                binding.set_accumulation(trainer.accumulate_grad_batches, "accumulate_grad_batches")
                stack.enter_context(binding.training_pass())
            return original(*args, **kwargs)

    def _post_backward(self, strategy: Any, original: Original, loss: Tensor) -> None:
        """Report a manual backward pass. It runs inside DDP's forward pass, whose end would have announced it."""
        original(loss)
        for binding in self._bindings if strategy.model.require_backward_grad_sync else ():
            binding.after_unannounced_pass()

    def _remove(self) -> None:
        self._on_strategy.remove()
        self._on_optimizers.remove()
        self._bindings, self._optimizers_made = [], False

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        """Clear the last gradients. Lightning next moves the model to the CPU, which would make them all dense."""
        for binding in self._bindings:
            binding.optimizer.zero_grad()

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._remove()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self.on_train_end(trainer, pl_module)
        self._remove()


def _log(trainer: Any, stats: dict[str, float]) -> None:
    for logger in trainer.loggers if trainer.is_global_zero else ():
        logger.log_metrics(stats, step=trainer.global_step)


def setup_fabric(
    fabric: Any, model: nn.Module, *optimizers: Optimizer, compact_grads: bool | None = None, **options: Any
) -> Any:
    """Call `fabric.setup`, adapted to the optimizers that are memopt's, and return its result.

    Args:
        fabric: The script's `Fabric`.
        model, *optimizers, **options: As in `fabric.setup`.
        compact_grads: As in `MemoptCallback`.
    """
    _refuse_strategy(fabric.strategy)
    overrides, precision = Overrides(), fabric.strategy.precision
    try:
        ours = [optimizer for optimizer in optimizers if capabilities_of(optimizer)]
        bindings = [_bind(each, model, fabric.strategy, precision, overrides) for each in ours]
        second_order = _second_order_optimizer(bindings, len(optimizers))
        for binding in bindings:
            binding.start(None, compact_grads)
    except Exception:
        overrides.remove()
        raise
    results: list[Any] = []

    def set_up() -> nn.Module:
        results.append(fabric.setup(model, *optimizers, **options))
        wrapper: nn.Module = results[0][0] if optimizers else results[0]
        return wrapper

    def backward(original: Original, loss: Tensor, module: Any, *args: Any, **kwargs: Any) -> None:
        scaler = getattr(precision, "scaler", None)
        _backward(second_order, loss if scaler is None else scaler.scale(loss), *args, **kwargs)

    _wrap_model(bindings, model, set_up)
    if second_order is not None:
        overrides.add(precision, "backward", backward)
    return results[0]
