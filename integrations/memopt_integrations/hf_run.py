"""What stays attached to a `Trainer` for the length of one `train()` call."""

from typing import Any

from memopt_core import REGISTRY, MemoptOptimizer, OptionError
from memopt_core.adapting import settle_compact_grads
from memopt_core.option_text import parse_options
from memopt_core.registry import Entry
from memopt_core.state import unwrap
from memopt_integrations.binding import Binding, refuse_unsupported_mode
from memopt_integrations.extras import needs_extra

with needs_extra("hf"):
    from transformers import TrainerCallback


def chosen_entry(args: Any) -> Entry | None:
    return REGISTRY.get(getattr(args.optim, "value", args.optim))


def _allow_second_derivatives(args: Any, name: str) -> None:
    if args.torch_compile or args.n_gpu > 1:
        raise OptionError(f"{name} needs second derivatives. Turn torch_compile off, and use one process per GPU.")
    switch = "activation_checkpointing" if hasattr(args, "activation_checkpointing") else "gradient_checkpointing"
    if getattr(args, switch):
        options = {"use_reentrant": False} | (getattr(args, f"{switch}_kwargs") or {})
        if options["use_reentrant"]:
            raise OptionError(f"{name} needs {switch}_kwargs={{'use_reentrant': False}}.")
        setattr(args, f"{switch}_kwargs", options)


class TrainerRun(TrainerCallback):  # type: ignore[misc]
    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._entry = chosen_entry(trainer.args)
        self._binding: Binding | None = None
        self._hooks_are_ours = False

    @staticmethod
    def is_needed(trainer: Any) -> bool:
        """For `optim=NAME`, and for an optimizer in `optimizers=` that Trainer could not drive unaided."""
        given = unwrap(trainer.optimizer)
        return chosen_entry(trainer.args) is not None or (isinstance(given, MemoptOptimizer) and given.needs_adapter)

    def __enter__(self) -> None:
        if self._entry is not None:
            refuse_unsupported_mode(self._trainer.accelerator, self._entry.name)
        entry = self._entry or REGISTRY[unwrap(self._trainer.optimizer).method]
        if entry.second_order:
            _allow_second_derivatives(self._trainer.args, entry.name)
        self._trainer.callback_handler.callbacks.insert(0, self)

    def __exit__(self, *_: Any) -> None:
        self._unbind()
        self._trainer.remove_callback(self)

    def _unbind(self) -> None:
        if self._binding is not None:
            self._binding.remove()
            self._binding.optimizer.discard_held_gradients()
            if self._hooks_are_ours:
                self._binding.optimizer.remove_hooks()
            self._binding = None

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._unbind()  # `auto_find_batch_size` begins again after running out of memory
        trainer, entry, optimizer = self._trainer, self._entry, unwrap(self._trainer.optimizer)
        if entry is not None and not isinstance(optimizer, entry.optimizer):
            raise OptionError(
                f"optim={entry.name!r} was asked for, but this Trainer would use {type(optimizer).__name__}. "
                "Remove `optimizers=` or the subclass's own create_optimizer, or change optim."
            )
        given = parse_options(entry.schema, args.optim_args) if entry else {}
        if entry is not None and "total_steps" not in given:
            optimizer.set_total_steps(state.max_steps)
        if args.max_grad_norm is not None and args.max_grad_norm > 0:
            optimizer.refuse_scaling(f"max_grad_norm={args.max_grad_norm}")
        self._binding = Binding(trainer.accelerator, optimizer)
        optimizer.discard_held_gradients()
        already_on = optimizer.defaults.get("compact_grads", False)
        self._hooks_are_ours = entry is not None and entry.takes("compact_grads") and not already_on
        if not already_on:
            optimizer.attach(trainer.model)
        requested = True if already_on else given.get("compact_grads", None if entry else False)
        obstacle = "DataParallel copies the weights; launch one process per GPU" if args.n_gpu > 1 else None
        settle_compact_grads(optimizer, trainer.model, requested, obstacle)

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        """Trainer has just called `model.zero_grad()`, also if the scaler skipped the step."""
        if self._binding is not None:
            self._binding.optimizer.discard_held_gradients()
