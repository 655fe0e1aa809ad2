"""Accelerate's FSDP2 mode, whose `prepare()` replaces every parameter of the model and of the optimizer."""

import sys
from typing import Any

import torch
from torch import nn

from memopt_core import OptionError
from memopt_core.binding import Binding, Original, Overrides


class AcceleratorView:
    """An accelerator with some attributes replaced, for one call into Accelerate."""

    def __init__(self, accelerator: Any, **attributes: Any) -> None:
        vars(self).update(attributes, _accelerator=accelerator)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._accelerator, name)


def refuse_unless_bf16(model: nn.Module) -> None:
    for name, param in model.named_parameters():
        if param.requires_grad and param.dtype != torch.bfloat16:
            raise OptionError(
                f"keep_bf16=true needs the trainable weights in bf16, but {name} is {param.dtype}. Load the model "
                "with dtype=torch.bfloat16, or remove that option. Under FSDP2, Trainer.evaluate() upcasts the "
                "weights: use eval_on_start=True in place of evaluating before train()."
            )


def _without_upcast(shard: Original, accelerator: Any, model: nn.Module) -> Any:
    """Shard the model without upcasting its weights. The plugin's policy still sets the passes' precision."""
    return shard(AcceleratorView(accelerator, mixed_precision="no"), model)


def follow_sharding(accelerator: Any, binding: Binding, keep_bf16: bool) -> None:
    def prepare(original: Original, *args: Any, **kwargs: Any) -> Any:
        models = [each for each in args if isinstance(each, nn.Module)]
        if not any(module is binding.model for model in models for module in model.modules()):
            return original(*args, **kwargs)
        with Overrides() as overrides:
            if keep_bf16:
                overrides.add(sys.modules["accelerate.accelerator"], "fsdp2_prepare_model", _without_upcast)
            return binding.shard(lambda: original(*args, **kwargs))

    binding.overrides.add(accelerator, "prepare", prepare)
