"""Importing this makes `TrainingArguments(optim=NAME)` work for every optimizer in the registry."""

import functools
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from memopt_core import OptionError
from memopt_core.binding import capabilities_of, unwrap
from memopt_integrations._extras import needs_extra
from memopt_integrations._hf import creation
from memopt_integrations._hf.accelerator import refuse_unsupported_mode
from memopt_integrations._hf.run import TrainerRun, chosen_entry
from memopt_integrations._hf.stats import logging_stats
from memopt_integrations.hf_factory import make_optimizer
from memopt_integrations.hf_names import require

with needs_extra("hf"):
    import accelerate  # noqa: F401  (Trainer would only complain once it is built)
    from transformers.trainer import Trainer
    from transformers.trainer_utils import get_last_checkpoint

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
        trainer.optimizer = creation.create(trainer, entry)
        return trainer.optimizer

    return create_optimizer


def _wrap_get_optimizer(original: Callable[..., Any]) -> Any:
    @functools.wraps(original)
    def get_optimizer_cls_and_kwargs(args: Any, model: Any = None) -> Any:
        if (entry := chosen_entry(args)) is None:
            return original(args, model)
        maker = creation.Maker(entry, args, model)
        return maker, maker.options()

    return staticmethod(get_optimizer_cls_and_kwargs)


def _wrap_init(original: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(original)
    def initialise(trainer: Any, *args: Any, **kwargs: Any) -> None:
        original(trainer, *args, **kwargs)
        creation.TRAINERS[id(trainer.args)] = trainer

    return initialise


def _note_checkpoint(trainer: Any, stack: ExitStack, resume: Any) -> None:
    if resume is True and Path(trainer.args.output_dir).is_dir():
        resume = get_last_checkpoint(trainer.args.output_dir)
    if resume and resume is not True:
        creation.RESUMING_FROM[trainer] = Path(resume)
        stack.callback(creation.RESUMING_FROM.pop, trainer)


def _wrap_train(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def train(trainer: Any, *args: Any, **kwargs: Any) -> Any:
        with ExitStack() as stack:
            if TrainerRun.is_needed(trainer):
                creation.TRAINERS[id(trainer.args)] = trainer
                _note_checkpoint(trainer, stack, args[0] if args else kwargs.get("resume_from_checkpoint"))
                stack.enter_context(TrainerRun(trainer))
            if chosen_entry(trainer.args) or capabilities_of(unwrap(trainer.optimizer)):
                stack.enter_context(logging_stats(trainer))
            return original(trainer, *args, **kwargs)

    return train


def _register() -> None:
    if getattr(Trainer, "_memopt_registered", False):
        return
    require(Trainer, "create_optimizer", "train", "get_decay_parameter_names", "get_optimizer_cls_and_kwargs")
    Trainer.__init__ = _wrap_init(Trainer.__init__)
    Trainer.get_optimizer_cls_and_kwargs = _wrap_get_optimizer(Trainer.get_optimizer_cls_and_kwargs)
    Trainer.create_optimizer = _wrap_create_optimizer(Trainer.create_optimizer)
    Trainer.train = _wrap_train(Trainer.train)
    Trainer._memopt_registered = True


_register()
