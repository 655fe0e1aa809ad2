"""Registering each optimizer with fairseq, and hooking its `Trainer`. With other optimizers the hooks do nothing."""

from collections.abc import Callable, Collection
from typing import Any

from fairseq import options
from fairseq.distributed import LegacyDistributedDataParallel
from fairseq.modules.transformer_layer import TransformerEncoderLayerBase
from fairseq.optim import OPTIMIZER_REGISTRY, AMPOptimizer, FairseqBMUF, register_optimizer
from fairseq.trainer import Trainer
from torch import Tensor, nn

from memopt_core import REGISTRY
from memopt_core.binding import Entry, hidden_from_ddp
from memopt_fairseq import config, modes
from memopt_fairseq.compat import around
from memopt_fairseq.optimizer import MemoptFairseqOptimizer, building_trainer

_FAST_PATH_COPIES = [
    f"{layer}_{part}" for layer in ("in_proj", "out_proj", "fc1", "fc2") for part in ("weight", "bias")
]


def wrap_without(trainer: Any, params: Collection[Tensor]) -> None:
    """Make fairseq wrap the model in DDP now, without `params`. It would do so before there is an optimizer."""
    with hidden_from_ddp(trainer.get_model(), params):
        wrapped = trainer.model
    hidden = set(params)
    for wrapper in wrapped.modules():
        if isinstance(wrapper, LegacyDistributedDataParallel):
            kept = [[param for param in on_device if param not in hidden] for on_device in wrapper.per_device_params]
            wrapper.per_device_params = kept
            wrapper.buffer_size = min(wrapper.buffer_size, sum(param.numel() for each in kept for param in each))


def _entry(cfg: Any) -> Entry | None:
    return REGISTRY.get(getattr(getattr(cfg, "optimizer", None), "_name", ""))


def _freeze_fast_path_copies(model: nn.Module) -> None:
    """Freeze the copies of their weights that 0.12.2's encoder layers hold, which never train but would get state."""
    for layer in model.modules():
        if isinstance(layer, TransformerEncoderLayerBase):
            for name, param in layer.named_parameters(recurse=False):
                if name in _FAST_PATH_COPIES:
                    param.requires_grad_(False)


def _route_amp(amp: Any) -> None:
    """Route `AMPOptimizer` through ours. It scales only `.grad`, and would unscale once for each of two objects."""
    ours = amp.fp32_optimizer

    def step() -> None:
        amp.scaler.step(ours.optimizer)
        amp.scaler.update()

    amp.backward = lambda loss: ours.backward(amp.scaler.scale(loss))
    amp.multiply_grads, amp.step = ours.multiply_grads, step


def _initialise(original: Callable[..., None], trainer: Any, cfg: Any, *args: Any, **kwargs: Any) -> None:
    if (entry := _entry(cfg)) is not None:
        modes.refuse_unsupported(entry, cfg)
    original(trainer, cfg, *args, **kwargs)
    if (entry := _entry(trainer.cfg)) is not None:
        _freeze_fast_path_copies(trainer.get_model())
        if trainer.use_distributed_wrapper:
            wrap_without(trainer, OPTIMIZER_REGISTRY[entry.name].taken_parameters(trainer))


def _build_optimizer(original: Callable[..., None], trainer: Any) -> None:
    if (entry := _entry(trainer.cfg)) is None:
        original(trainer)
        return
    modes.refuse_unsupported(entry, trainer.cfg)
    trainer.cfg.common.fp16_no_flatten_grads = True
    token = building_trainer.set(trainer)
    try:
        original(trainer)
    finally:
        building_trainer.reset(token)
    outer = trainer.optimizer
    if isinstance(outer, AMPOptimizer):
        _route_amp(outer)
    elif isinstance(outer, FairseqBMUF):
        outer.backward = outer._optimizer.backward  # it would call `loss.backward()` itself


def _parse(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    parsed = original(*args, **kwargs)
    flags = parsed[0] if isinstance(parsed, tuple) else parsed
    if (entry := REGISTRY.get(getattr(flags, "optimizer", ""))) is not None:
        config.refuse_later_clashes(entry, flags)
    return parsed


def register() -> None:
    for entry in REGISTRY.values():
        # fairseq writes the class's name into checkpoints, and compares it on resume.
        optimizer = type(f"Fairseq{entry.optimizer.__name__}", (MemoptFairseqOptimizer,), {"entry": entry})
        register_optimizer(entry.name, dataclass=config.config_class(entry))(optimizer)
    around(options, "parse_args_and_arch")(_parse)
    around(Trainer, "__init__")(_initialise)
    around(Trainer, "_build_optimizer")(_build_optimizer)
