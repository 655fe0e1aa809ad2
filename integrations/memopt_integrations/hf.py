"""Importing this makes `TrainingArguments(optim=NAME)` work for every optimizer in the registry."""

import functools
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from memopt_core import OptionError
from memopt_core.binding import capabilities_of, parse_options, take_compact_request, unwrap
from memopt_integrations._extras import needs_extra
from memopt_integrations._hf.accelerator import refuse_unsupported_mode
from memopt_integrations._hf.run import TrainerRun, chosen_entry
from memopt_integrations._hf.stats import logging_stats
from memopt_integrations.hf_factory import build, make_optimizer, options_from
from memopt_integrations.hf_names import require

with needs_extra("hf"):
    import accelerate  # noqa: F401  (Trainer would only complain once it is built)
    from transformers.trainer import Trainer

__all__ = ["make_optimizer"]


def _wrap_create_optimizer(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def create_optimizer(trainer: Any, *args: Any, **kwargs: Any) -> Any:
        entry = chosen_entry(trainer.args)
        if entry is None or trainer.optimizer is not None:
            return original(trainer, *args, **kwargs)
        if trainer.optimizer_cls_and_kwargs is not None:
            raise OptionError(f"Both optim={entry.name!r} and optimizer_cls_and_kwargs are given. Remove one.")
        refuse_unsupported_mode(trainer.accelerator, entry.name, entry.capabilities)
        options = options_from(entry, trainer.args, parse_options(entry.schema, trainer.args.optim_args))
        take_compact_request(entry, options)  # the run turns them on, and off again when it ends
        if entry.takes("total_steps") and trainer.is_in_train:
            options.setdefault("total_steps", 1)  # the run supplies the real number before its first step
        decaying = trainer.get_decay_parameter_names(trainer.model)
        trainer.optimizer = build(entry, trainer.model, trainer.args, decaying, options)
        return trainer.optimizer

    return create_optimizer


def _wrap_train(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def train(trainer: Any, *args: Any, **kwargs: Any) -> Any:
        with ExitStack() as stack:
            if TrainerRun.is_needed(trainer):
                stack.enter_context(TrainerRun(trainer))
            if chosen_entry(trainer.args) or capabilities_of(unwrap(trainer.optimizer)):
                stack.enter_context(logging_stats(trainer))
            return original(trainer, *args, **kwargs)

    return train


def _register() -> None:
    if getattr(Trainer, "_memopt_registered", False):
        return
    require(Trainer, "create_optimizer", "train", "get_decay_parameter_names")
    Trainer.create_optimizer = _wrap_create_optimizer(Trainer.create_optimizer)
    Trainer.train = _wrap_train(Trainer.train)
    Trainer._memopt_registered = True


_register()
