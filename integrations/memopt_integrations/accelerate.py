"""Our optimizers in an ordinary Accelerate script."""

import argparse
from collections.abc import Collection
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import nn

from memopt_core import REGISTRY, MemoptOptimizer, OptionError
from memopt_core.binding import (
    PREFIX,
    Binding,
    Original,
    announce_summary,
    lookup,
    overlays_in,
    take_compact_request,
    unwrap,
)
from memopt_integrations._hf.accelerator import bind, refuse_unsupported_mode
from memopt_integrations._hf.arguments import given_options, saves_changes
from memopt_integrations.wandb import WandbRows


class MemoptCallback:
    """Adapts an accelerator's `backward`, clipping, mixed precision and checkpoints to one optimizer.

        memopt = MemoptCallback(accelerator)
        optimizer = memopt.create_optimizer("nanoadam", model, lr=1e-3)
        model, optimizer, loader = accelerator.prepare(model, optimizer, loader)

    Args:
        accelerator: The script's `Accelerator`.
    """

    def __init__(self, accelerator: Any) -> None:
        self.accelerator = accelerator
        self._binding: Binding | None = None
        self._wandb_rows = WandbRows()

    @staticmethod
    def add_arguments(parser: argparse.ArgumentParser, default: str = "stream_adafactor") -> None:
        """Add `--optim` and `--optim-args`, for `create_optimizer(args.optim, model, args.optim_args)`.

        Args:
            parser: The script's parser.
            default: The default of `--optim`.
        """
        parser.add_argument("--optim", default=default, choices=list(REGISTRY), help="memopt's optimizer")
        parser.add_argument("--optim-args", "--optim_args", help="its options, such as 'density=0.2,betas=(0.9,0.99)'")

    def create_optimizer(
        self,
        name: str,
        model: nn.Module,
        optim_args: str | None = None,
        *,
        total_steps: int | None = None,
        warmup_steps: int | None = None,
        no_decay: Collection[str] = (),
        keep_bf16: bool | None = None,
        **options: Any,
    ) -> MemoptOptimizer[Any]:
        """Build an optimizer and attach it. Call it before `prepare()`.

        Args:
            name: A name in `REGISTRY`.
            model: The model to train.
            optim_args: Options as text, which win over `options`.
            total_steps, warmup_steps: Passed to the methods that need them.
            no_decay: Names of the parameters that get no weight decay.
            keep_bf16: With False, Accelerate's FSDP2 mode upcasts bf16 weights to fp32.
            **options: The method's options, such as `lr`.
        """
        entry = lookup(name)
        refuse_unsupported_mode(self.accelerator, name, entry.capabilities)
        schedule = entry.schedule_options(total_steps=total_steps, warmup_steps=warmup_steps)
        if saves_changes(entry, optim_args):
            raise OptionError(
                "save=changes is for Trainer's checkpoints, and save_state() writes whole ones. Remove it."
            )
        given, asks_to_keep = given_options(entry, optim_args)
        options = schedule | options | given
        compact_grads = take_compact_request(entry, options)
        optimizer = entry.create(model, no_decay=no_decay, **options)
        if self.accelerator.is_main_process:
            announce_summary(optimizer)
        self._bind(optimizer, model, compact_grads, keep_bf16 if asks_to_keep is None else asks_to_keep)
        return optimizer

    def attach(self, optimizer: torch.optim.Optimizer, model: nn.Module, keep_bf16: bool | None = None) -> None:
        """Attach an optimizer that you built yourself.

        Args:
            optimizer: One of memopt's, or a `LocalOptimizer` around any.
            model, keep_bf16: As in `create_optimizer`.
        """
        self._bind(unwrap(optimizer), self.accelerator.unwrap_model(model), compact_grads=False, keep_bf16=keep_bf16)

    def _bind(self, optimizer: Any, model: nn.Module, compact_grads: bool | None, keep_bf16: bool | None) -> None:
        self.remove()
        prepared = (each for each in self.accelerator._models if any(module is model for module in each.modules()))
        wrapped = next(prepared, None)
        binding = self._binding = bind(self.accelerator, optimizer, model, wrapped, compact_grads, keep_bf16=keep_bf16)
        binding.log_stats(self._log)
        binding.announce_passes()
        binding.overrides.add(self.accelerator, "backward", self._backward)
        binding.overrides.add(self.accelerator, "load_state", self._load_state)
        if overlays_in(model):
            binding.overrides.add(self.accelerator, "save_model", self._save_adapter)
        if binding.capabilities.local:
            binding.overrides.add(self.accelerator, "save_state", self._save_state)
            binding.overrides.add(self.accelerator, "save_model", self._save_model)
            binding.overrides.on_removal(model.register_forward_pre_hook(_EvaluationGuard(binding)).remove)

    def _backward(self, original: Original, *args: Any, **kwargs: Any) -> None:
        assert self._binding is not None
        self._binding.set_accumulation(self.accelerator.gradient_accumulation_steps, "gradient_accumulation_steps")
        with self._binding.training_pass():
            original(*args, **kwargs)

    def _log(self, stats: dict[str, float]) -> None:
        for tracker in self.accelerator.trackers if self.accelerator.is_main_process else ():
            if tracker.name == "wandb":
                self._wandb_rows.add(tracker.run, stats)
            else:
                tracker.log(stats, step=int(stats[f"{PREFIX}step"]))

    def remove(self) -> None:
        """Restore the accelerator and the model as they were."""
        if self._binding is not None:
            self._binding.remove()
            self._binding = None

    def averaged(self) -> AbstractContextManager[None]:
        """Give the model local training's average inside the block, if there is one. Every process must enter."""
        return nullcontext() if self._binding is None else self._binding.averaged()

    def _save_model(self, original: Original, *args: Any, **kwargs: Any) -> Any:
        with self.averaged():
            return original(*args, **kwargs)

    def _save_adapter(
        self, original: Original, model: nn.Module, save_directory: Any, *args: Any, **kwargs: Any
    ) -> None:
        """`from_pretrained` would drop the changes over quantised layers from a whole model."""
        if overlays_in(plain := self.accelerator.unwrap_model(model, keep_torch_compile=False)) and hasattr(
            plain, "save_pretrained"
        ):
            plain.save_pretrained(save_directory, is_main_process=self.accelerator.is_main_process)
        else:
            original(model, save_directory, *args, **kwargs)

    def _save_state(self, original: Original, *args: Any, **kwargs: Any) -> Any:
        assert self._binding is not None
        with self.averaged():
            folder = original(*args, **kwargs)
            self._binding.save_worker(folder)
        return folder

    def _load_state(self, original: Original, *args: Any, **kwargs: Any) -> Any:
        assert self._binding is not None
        folders: list[str] = []  # Accelerate may choose the folder itself, and tells only its hooks
        with (
            self.accelerator.register_load_state_pre_hook(lambda models, folder: folders.append(folder)),
            self._binding.loading(folders),
        ):
            return original(*args, **kwargs)


class _EvaluationGuard:
    def __init__(self, binding: Binding | None = None) -> None:
        self._binding = binding

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), ()  # a copy of the model is not being trained

    def __call__(self, model: nn.Module, args: Any) -> None:
        evaluating = not model.training and not torch.is_grad_enabled()
        if evaluating and self._binding is not None and not self._binding.is_averaged:
            raise RuntimeError(
                "In the middle of a round, this would evaluate one worker's weights and not the model. "
                "Evaluate inside `with callback.averaged():`, on every process."
            )
