"""Building the optimizer as `Trainer` would build AdamW, with whatever parameters and groups a subclass supplies."""

import weakref
from pathlib import Path
from typing import Any

import torch
from torch import nn

from memopt_core import MemoptOptimizer, OptionError
from memopt_core.binding import (
    Entry,
    announce_summary,
    described_groups,
    logger,
    model_groups,
    overlays_in,
    take_compact_request,
)
from memopt_integrations._hf.arguments import given_options, options_from
from memopt_integrations._hf.quantised import prepare_model

_OWN_GROUPS = "grouped_by_subclass"
_GROUP_KEYS = ("params", "model", "optimizer_dict")  # where Trainer looks for a subclass's groups

# `get_optimizer_cls_and_kwargs` is static, and is often given only the arguments.
TRAINERS: "weakref.WeakValueDictionary[int, Any]" = weakref.WeakValueDictionary()
RESUMING_FROM: "weakref.WeakKeyDictionary[Any, Path]" = weakref.WeakKeyDictionary()


def _saved_with_the_models_groups(trainer: Any) -> bool:
    """Whether the run resumes from release 0.1, which never asked a subclass for its groups. It must keep those."""
    if (folder := RESUMING_FROM.get(trainer)) is None or not (path := folder / "optimizer.pt").exists():
        return False
    groups = torch.load(path, map_location="meta", weights_only=True)["param_groups"]
    return "method" in groups[0] and _OWN_GROUPS not in groups[0]


def _models_groups(trainer: Any) -> list[dict[str, Any]]:
    names = {name for name, _ in trainer.model.named_parameters()}
    return model_groups(trainer.model, no_decay=names - set(trainer.get_decay_parameter_names(trainer.model)))


class OptimizerFactory:
    """Takes the place of the optimizer's class in Trainer, and tells the optimizer each parameter's name and role."""

    def __init__(self, entry: Entry, args: Any, model: nn.Module | None) -> None:
        self.__name__, self._entry, self._args = entry.optimizer.__name__, entry, args
        self._trainer = TRAINERS.get(id(args))
        self._models = [each for each in (self._trainer and self._trainer.model, model) if each is not None]

    def options(self) -> dict[str, Any]:
        entry = self._entry
        options = options_from(entry, self._args, given_options(entry, self._args.optim_args)[0])
        take_compact_request(entry, options)  # the run turns them on, and off again when it ends
        if entry.takes("total_steps") and self._trainer is not None and self._trainer.is_in_train:
            options.setdefault("total_steps", 1)  # the run supplies the real number before its first step
        return options

    def from_groups(self, groups: list[dict[str, Any]], options: dict[str, Any]) -> MemoptOptimizer[Any]:
        optimizer = self._entry.optimizer(groups, **self._entry.options_for(self._models[0], options))
        optimizer.attach(self._models[0])
        if self._args.should_log:
            announce_summary(optimizer)
        return optimizer

    def __call__(self, params: Any, **options: Any) -> MemoptOptimizer[Any]:
        if not self._models:
            raise OptionError(f"{self._entry.name} needs the model. Pass it to get_optimizer_cls_and_kwargs().")
        if self._trainer is not None and _saved_with_the_models_groups(self._trainer):
            logger.warning(
                "This checkpoint was saved without the Trainer subclass's own parameters and learning rates, and the "
                "run goes on without them. To train them, start a new run from its weights."
            )
            return self.from_groups(_models_groups(self._trainer), options)
        groups = described_groups(params, *self._models)
        return self.from_groups([group | {_OWN_GROUPS: True} for group in groups], options)


def create(trainer: Any, entry: Entry) -> Any:
    TRAINERS[id(trainer.args)] = trainer
    if trainer not in RESUMING_FROM or not overlays_in(trainer.model):  # or else the checkpoint has said what trains
        prepare_model(trainer.model, trainer.args)
    kind, options = trainer.get_optimizer_cls_and_kwargs(trainer.args, trainer.model)
    if given := [options.pop(key) for key in _GROUP_KEYS if key in options]:
        return kind(given[-1], **options)
    if isinstance(kind, OptimizerFactory):
        return kind.from_groups(_models_groups(trainer), options)
    raise OptionError(
        f"optim={entry.name!r} was asked for, but this Trainer would use {getattr(kind, '__name__', kind)}. "
        "Remove the subclass's own get_optimizer_cls_and_kwargs, or change optim."
    )
