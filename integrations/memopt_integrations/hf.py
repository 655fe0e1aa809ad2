"""Importing this makes `TrainingArguments(optim=NAME)` work for every optimizer in the registry."""

from contextlib import ExitStack
from functools import wraps
from pathlib import Path
from typing import Any

from memopt_core import OptionError
from memopt_core.binding import LOADED_WITH, Original, Overrides, capabilities_of, note_freezing, unwrap
from memopt_integrations._extras import needs_extra
from memopt_integrations._hf import checkpoints, creation, generation, quantised
from memopt_integrations._hf.accelerator import refuse_unsupported_mode
from memopt_integrations._hf.arguments import chosen_entry
from memopt_integrations._hf.run import TrainerRun, logging_stats
from memopt_integrations.hf_factory import make_optimizer
from memopt_integrations.hf_names import require

with needs_extra("hf"):
    import accelerate  # noqa: F401  (Trainer would only complain once it is built)
    from transformers import PreTrainedModel
    from transformers.trainer import Trainer
    from transformers.trainer_utils import get_last_checkpoint

    from memopt_integrations._hf import trl_models

__all__ = ["make_optimizer"]


def _create_optimizer(original: Original, trainer: Any, *args: Any, **kwargs: Any) -> Any:
    entry = chosen_entry(trainer.args)
    if entry is None or trainer.optimizer is not None:
        return original(trainer, *args, **kwargs)
    if trainer.optimizer_cls_and_kwargs is not None:
        raise OptionError(f"Both optim={entry.name!r} and optimizer_cls_and_kwargs are given. Remove one.")
    refuse_unsupported_mode(trainer.accelerator, entry.name, entry.capabilities)
    trainer.optimizer = creation.create(trainer, entry)
    return trainer.optimizer


def _get_optimizer_cls_and_kwargs(original: Original, args: Any, model: Any = None) -> Any:
    if (entry := chosen_entry(args)) is None:
        return original(args, model)
    factory = creation.OptimizerFactory(entry, args, model)
    return factory, factory.options()


def _initialise(original: Original, trainer: Any, *args: Any, **kwargs: Any) -> None:
    quantised.initialise(original, trainer, *args, **kwargs)
    creation.TRAINERS[id(trainer.args)] = trainer


def _note_checkpoint(trainer: Any, stack: ExitStack, resume: Any) -> None:
    if resume is True and Path(trainer.args.output_dir).is_dir():
        resume = get_last_checkpoint(trainer.args.output_dir)
    if resume and resume is not True:
        creation.RESUMING_FROM[trainer] = Path(resume)
        stack.callback(creation.RESUMING_FROM.pop, trainer)
        trl_models.use_saved_precision(trainer, Path(resume))


def _train(original: Original, trainer: Any, *args: Any, **kwargs: Any) -> Any:
    with ExitStack() as stack:
        if TrainerRun.is_needed(trainer):
            creation.TRAINERS[id(trainer.args)] = trainer
            _note_checkpoint(trainer, stack, args[0] if args else kwargs.get("resume_from_checkpoint"))
            stack.enter_context(TrainerRun(trainer))
        if chosen_entry(trainer.args) or capabilities_of(unwrap(trainer.optimizer)):
            stack.enter_context(logging_stats(trainer))
        trl_models.protect_references(trainer, stack)
        return original(trainer, *args, **kwargs)


def _adapt(kind: Any) -> None:
    trl_models.load_models_for(kind)
    generation.send_dense_weights_for(kind)
    for subclass in kind.__subclasses__():
        _adapt(subclass)


def _on_new_subclass(kind: Any, /, **options: Any) -> None:
    super(Trainer, kind).__init_subclass__(**options)
    _adapt(kind)


def _note_where_models_come_from() -> None:
    """A model keeps neither its `cache_dir` and `subfolder`, nor which quantised layers are frozen."""
    load = vars(PreTrainedModel)["from_pretrained"].__func__

    @wraps(load)
    def from_pretrained(kind: Any, *args: Any, **kwargs: Any) -> Any:
        model = loaded[0] if isinstance(loaded := load(kind, *args, **kwargs), tuple) else loaded
        setattr(model, LOADED_WITH, {key: str(kwargs.get(key) or "") for key in ("cache_dir", "subfolder")})
        note_freezing(model)
        return loaded

    Overrides().set(PreTrainedModel, "from_pretrained", classmethod(from_pretrained))


def _register() -> None:
    if getattr(Trainer, "_memopt_registered", False):
        return
    require(Trainer, "create_optimizer", "train", "get_decay_parameter_names", "get_optimizer_cls_and_kwargs")
    patches = Overrides().add(Trainer, "__init__", _initialise).add(Trainer, "train", _train)
    patches.add(Trainer, "get_optimizer_cls_and_kwargs", _get_optimizer_cls_and_kwargs)
    patches.add(Trainer, "create_optimizer", _create_optimizer).add(Trainer, "save_model", checkpoints.save_model)
    _note_where_models_come_from()
    patches.set(Trainer, "__init_subclass__", classmethod(_on_new_subclass))
    _adapt(Trainer)
    Trainer._memopt_registered = True


_register()
