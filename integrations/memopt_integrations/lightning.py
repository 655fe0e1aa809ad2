"""Our optimizers under Lightning's `Trainer` and under Fabric, on one device or with DDP."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from memopt_core import OptionError
from memopt_core.binding import Binding, Original, Overrides, capabilities_of
from memopt_integrations._extras import needs_extra

with needs_extra("lightning"):
    from lightning import fabric as fabric_package
    from lightning import pytorch

__all__ = ["MemoptCallback", "setup_fabric"]


def _refuse_strategy(strategy: Any, kinds: Any) -> None:
    is_known = isinstance(strategy, kinds.SingleDeviceStrategy | kinds.DDPStrategy)
    if not is_known or isinstance(strategy, kinds.DeepSpeedStrategy):
        raise OptionError(
            f"memopt does not run under Lightning's {type(strategy).__name__}. Use one device or strategy='ddp', "
            "or FSDP2 in a plain script or with Accelerate."
        )


def _bind(optimizer: Any, model: nn.Module, strategy: Any, compact_grads: bool | None, overrides: Overrides) -> Binding:
    binding = Binding(optimizer, model)
    overrides.on_removal(binding.remove)
    if binding.capabilities.local and getattr(strategy, "world_size", 1) > 1:
        raise OptionError(
            f"{optimizer.method} keeps different weights on each process, but Lightning would validate and save one "
            "process's as the model. Use another optimizer, or local rounds with Accelerate or in a plain script."
        )
    if getattr(
        strategy.precision_plugin if hasattr(strategy, "precision_plugin") else strategy.precision, "scaler", None
    ):
        binding.refuse_scaling("16-mixed precision's loss scaling")
    binding.start(None, compact_grads)
    return binding


def _wrapped(bindings: Sequence[Binding], model: nn.Module, wrap: Callable[[], Any]) -> Any:
    for binding in bindings:
        wrap = partial(binding.wrap, model, wrap)
    return wrap()


def _differentiating(bindings: Sequence[Binding], optimizers: int) -> Any:
    """The optimizer that must run the backward pass itself, if any."""
    found = next((binding.optimizer for binding in bindings if binding.capabilities.second_order), None)
    if found is not None and optimizers > 1:
        raise OptionError(f"{found.method} takes over every backward pass, so it must be the only optimizer.")
    return found


def _refuse_arguments(optimizer: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
    if args or kwargs:
        raise OptionError(f"{optimizer.method} runs the backward pass itself. Pass only the loss.")


class MemoptCallback(pytorch.Callback):  # type: ignore[misc]
    """Makes a `Trainer` right for the memopt optimizers that `configure_optimizers` returns.

    Compact gradients are on wherever they are right, unless `compact_grads` says otherwise.
    """

    def __init__(self, compact_grads: bool | None = None) -> None:
        self._compact_grads, self._overrides = compact_grads, Overrides()

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._overrides.remove()
        if stage != "fit":
            return
        strategy, bindings = trainer.strategy, None
        _refuse_strategy(strategy, pytorch.strategies)

        def set_up_once(original: Original, trainer: Any) -> None:
            nonlocal bindings
            if bindings is None:
                original(trainer)
                bindings = self._bind_all(trainer, pl_module)

        def configure_ddp(original: Original) -> None:
            """Lightning wraps the model first, but DDP must know which gradients to leave alone."""
            strategy.setup_optimizers(trainer)
            _wrapped(bindings or (), pl_module, lambda: original() or strategy.model)

        def post_backward(original: Original, loss: Tensor) -> None:
            """Manual optimization runs this inside DDP's forward pass, whose end is what announces a backward one."""
            original(loss)
            for binding in bindings or ():
                if binding.rule is not None and strategy.model.require_backward_grad_sync:
                    binding.average_gradients()

        self._overrides.add(strategy, "setup_optimizers", set_up_once)
        if isinstance(strategy, pytorch.strategies.DDPStrategy):
            self._overrides.add(strategy, "configure_ddp", configure_ddp)
            if not pl_module.automatic_optimization:
                self._overrides.add(strategy, "post_backward", post_backward)

    def _bind_all(self, trainer: Any, module: Any) -> list[Binding]:
        ours = [optimizer for optimizer in trainer.optimizers if capabilities_of(optimizer)]
        if not ours:
            raise OptionError("MemoptCallback was given, but configure_optimizers() returns none of memopt's.")
        bindings = [_bind(each, module, trainer.strategy, self._compact_grads, self._overrides) for each in ours]
        for binding in bindings:
            if trainer.gradient_clip_val:
                binding.refuse_scaling(f"gradient_clip_val={trainer.gradient_clip_val}")
            binding.refuse_accumulation(trainer.accumulate_grad_batches, "accumulate_grad_batches")
            binding.log_stats(partial(_log, trainer))
        if (optimizer := _differentiating(bindings, len(trainer.optimizers))) is not None:

            def backward(original: Original, loss: Tensor, *args: Any, **kwargs: Any) -> None:
                _refuse_arguments(optimizer, args, kwargs)
                optimizer.backward(loss)

            if type(module).backward is pytorch.LightningModule.backward:  # the module's own must call ours
                self._overrides.add(module, "backward", backward)
        return bindings

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._overrides.remove()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._overrides.remove()


def _log(trainer: Any, stats: dict[str, float]) -> None:
    for logger in trainer.loggers if trainer.is_global_zero else ():
        logger.log_metrics(stats, step=trainer.global_step)


def setup_fabric(
    fabric: Any, model: nn.Module, *optimizers: Optimizer, compact_grads: bool | None = None, **options: Any
) -> Any:
    """`fabric.setup(model, *optimizers, **options)`, made right for those of them that are memopt's."""
    _refuse_strategy(fabric.strategy, fabric_package.strategies)
    overrides, precision = Overrides(), fabric.strategy.precision
    try:
        ours = [optimizer for optimizer in optimizers if capabilities_of(optimizer)]
        bindings = [_bind(each, model, fabric.strategy, compact_grads, overrides) for each in ours]
        second_order = _differentiating(bindings, len(optimizers))
    except Exception:
        overrides.remove()
        raise
    results: list[Any] = []

    def set_up() -> nn.Module:
        results.append(fabric.setup(model, *optimizers, **options))
        wrapper: nn.Module = results[0][0] if optimizers else results[0]
        return wrapper

    def backward(original: Original, loss: Tensor, module: Any, *args: Any, **kwargs: Any) -> None:
        _refuse_arguments(second_order, args, kwargs)
        scaler = getattr(precision, "scaler", None)
        second_order.backward(loss if scaler is None else scaler.scale(loss))

    _wrapped(bindings, model, set_up)
    if second_order is not None:
        overrides.add(precision, "backward", backward)
    return results[0]
