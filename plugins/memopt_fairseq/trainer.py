"""Hooks on fairseq's `Trainer`. With any other optimizer, each one only calls the original."""

from collections.abc import Callable
from typing import Any

from fairseq.modules.transformer_layer import TransformerEncoderLayerBase
from fairseq.optim import OPTIMIZER_REGISTRY, AMPOptimizer, FairseqBMUF
from fairseq.trainer import Trainer
from torch import nn

from memopt_core import REGISTRY
from memopt_core.binding import Entry
from memopt_fairseq import modes
from memopt_fairseq.compat import around
from memopt_fairseq.optimizer import building_trainer
from memopt_fairseq.replicas import wrap_without

_FAST_PATH_COPIES = [
    f"{layer}_{part}" for layer in ("in_proj", "out_proj", "fc1", "fc2") for part in ("weight", "bias")
]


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
            wrap_without(trainer, OPTIMIZER_REGISTRY[entry.name].compact_parameters(trainer))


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


def install() -> None:
    around(Trainer, "__init__")(_initialise)
    around(Trainer, "_build_optimizer")(_build_optimizer)
