"""Saving and loading the weights in Trainer's checkpoints, where Trainer cannot.

With `save=changes`, a checkpoint holds only what the run has changed. Over a quantised base it holds an adapter. On
loading, Trainer skips the weights that Transformers saves under other names, such as fused experts.
"""

import copy
import sys
from functools import partial
from pathlib import Path
from typing import Any

import torch

from memopt_core import CheckpointError, OptionError, load_adapter
from memopt_core.binding import (
    CHANGES_FILE,
    Binding,
    Original,
    Overrides,
    SavedTensors,
    base_folders,
    before_new_entries_change,
    capabilities_of,
    is_base_folder,
    logger,
    overlays_in,
    set_other_results_aside,
    unwrap,
)
from memopt_integrations._extras import needs_extra
from memopt_integrations._hf.arguments import chosen_entry
from memopt_integrations.hf_names import require

with needs_extra("hf"):
    from memopt_integrations.base.names import conversions_of
    from memopt_integrations.deltas import ChangeTracker, Delta, DeltaError, holds_changes


def _not_restored(model: Any, load_result: Any) -> set[str]:
    params, missing = dict(model.named_parameters(remove_duplicate=False)), set(load_result.missing_keys)
    restored = {param for name, param in params.items() if name not in missing}  # a tied weight is saved once
    return {name for name, param in params.items() if param.requires_grad and param not in restored}


@torch.no_grad()
def _restore(model: Any, folder: str, names: set[str]) -> None:
    saved = SavedTensors(Path(folder), model, conversions_of(model))
    if absent := [name for name in names if saved.shapes.get(name) != model.get_parameter(name).shape]:
        raise CheckpointError(
            f"{folder} has no weights for {min(absent)}, which is being trained, and has others that the model "
            "lacks. Build the model as in the run that saved it."
        )
    for name in names:
        model.get_parameter(name).copy_(saved.read(name))


def _refuse_base_among_results(model: Any, output: Path) -> None:
    for base in base_folders(model):
        if base == output or (
            base.is_relative_to(output) and base.relative_to(output).parts[0].startswith("checkpoint-")
        ):
            raise OptionError(
                f"This run's checkpoints will need their base, {base}, which saving in output_dir may overwrite or "
                "delete. Choose another output_dir, or copy the base elsewhere and load it from there."
            )


def _save_beside_base(model: Any, save_directory: Any, *args: Any, **kwargs: Any) -> Any:
    if is_base_folder(model, Path(save_directory)):
        raise ValueError(f"{save_directory} holds the base that this run's checkpoints need. Save the model elsewhere.")
    return type(model).save_pretrained(model, save_directory, *args, **kwargs)


def save_model(original: Original, trainer: Any, output_dir: Any = None, *args: Any, **kwargs: Any) -> None:
    """Run `Trainer.save_model`, and set aside an earlier adapter or changes, which would be taken for this result."""
    original(trainer, output_dir, *args, **kwargs)
    model = getattr(trainer.model, "_orig_mod", trainer.model)
    is_whole = not any(hasattr(each, "peft_config") for each in model.modules()) and not overlays_in(model)
    if (
        is_whole
        and trainer.args.should_save
        and (chosen_entry(trainer.args) or capabilities_of(unwrap(trainer.optimizer)))
    ):
        set_other_results_aside(Path(output_dir or trainer.args.output_dir), "model")


def _save_settings(trainer: Any, model: Any, folder: str) -> None:
    """Write what Trainer would write beside the weights."""
    if hasattr(type(model), "base_model_prefix"):
        config = copy.deepcopy(model.config)
        config.architectures = [type(model).__name__.removeprefix("FSDP")]
        config.save_pretrained(folder)
        if model.can_generate():
            model.generation_config.to_json_file(Path(folder, "generation_config.json"))
    if (tokenizer := trainer.processing_class or getattr(trainer.data_collator, "tokenizer", None)) is not None:
        tokenizer.save_pretrained(folder)
    torch.save(trainer.args, Path(folder, "training_args.bin"))


class Checkpoints:
    """Takes over the saving and loading of weights for one `train()` call, until `overrides` are removed."""

    def __init__(self, trainer: Any, overrides: Overrides, saves_changes: bool) -> None:
        self._trainer, self._overrides, self._saves_changes = trainer, overrides, saves_changes
        self._frozen: set[str] = set()
        require(type(trainer), "_load_from_checkpoint", "_load_best_model", "_issue_warnings_after_load")
        overrides.add(
            trainer,
            "_load_from_checkpoint",
            lambda load, folder, *args, **kwargs: self._load(load, folder, folder, *args, **kwargs),
        )
        overrides.add(trainer, "_load_best_model", lambda load: self._load(load, trainer.state.best_model_checkpoint))

    @property
    def _model(self) -> Any:
        return getattr(self._trainer.model, "_orig_mod", self._trainer.model)

    def _tracker(self) -> ChangeTracker:
        tracker = ChangeTracker.of(self._model)
        tracker.keeps_originals = self._trainer.args.load_best_model_at_end
        return tracker

    # Loading

    def _load(self, original: Original, folder: str, *args: Any, **kwargs: Any) -> None:
        def complete(warn: Original, load_result: Any) -> None:
            if load_result.unexpected_keys and (names := _not_restored(model, load_result)):
                _restore(model, folder, names)
            else:
                warn(load_result)

        if overlays_in(model := self._trainer.model) and hasattr(model, "save_pretrained"):
            load_adapter(model, folder)
        elif holds_changes(folder):
            try:
                self._tracker().load(Delta(Path(folder, CHANGES_FILE)))
            except DeltaError as error:
                raise CheckpointError(f"Cannot load {folder}. {error} Load the model as that run did.") from error
        else:
            with Overrides().add(self._trainer, "_issue_warnings_after_load", complete):
                original(*args, **kwargs)

    # Saving only the changes

    def before_optimizer(self, resumed: Path | None) -> None:
        """Note what the user has frozen. A run that resumes from changes first takes that from its checkpoint."""
        params = dict(self._model.named_parameters())
        if resumed is not None and holds_changes(resumed) and (record := Delta(resumed / CHANGES_FILE).run):
            for name, param in params.items():
                if param.is_floating_point() and param.requires_grad == (name in record.tensors):
                    logger.warning(
                        f"Resuming with {name} {'frozen' if param.requires_grad else 'unfrozen'}, as it was."
                    )
                    param.requires_grad_(not param.requires_grad)
        self._frozen = {name for name, param in params.items() if not param.requires_grad}

    def prepare(self, binding: Binding, resumed: Path | None) -> None:
        """Called with each new optimizer, before the model is sharded."""
        trainer, model = self._trainer, self._model
        if overlays_in(model):
            _refuse_base_among_results(model, Path(trainer.args.output_dir).resolve())
        if overlays_in(model) or hasattr(model, "peft_config"):  # an adapter is all that Trainer saves anyway
            self._saves_changes = False
        if self._saves_changes and resumed is not None and not holds_changes(resumed):
            logger.warning(
                f"{resumed} is a whole model, and does not say what has changed. Despite save=changes, this run's "
                "checkpoints will be whole too. For small ones, load it as the base of a new run."
            )
            self._saves_changes = False
        if not self._saves_changes:
            return
        if trainer.args.push_to_hub and trainer.args.hub_strategy == "every_save":
            raise OptionError(
                "With save=changes a checkpoint is no model, so hub_strategy='every_save' would push none. Set "
                "hub_strategy to 'checkpoint' or 'end'."
            )
        self._tracker().find_base()
        _refuse_base_among_results(model, Path(trainer.args.output_dir).resolve())
        try:
            binding.overrides.on_removal(before_new_entries_change(binding.optimizer, self._tracker().note).remove)
        except OptionError as error:
            raise OptionError(f"save=changes would save nothing: {error}") from None
        require(type(trainer), "_save_checkpoint")
        binding.overrides.add(trainer, "_save_checkpoint", self._save_checkpoint)

    def begin(self) -> None:
        """Called when the weights are in place, before the first step."""
        try:
            self._tracker().start() if self._saves_changes else None
        except DeltaError as error:
            raise OptionError(f"save=changes cannot be right here: {error}. Remove that option.") from None

    def _save_checkpoint(self, original: Original, *args: Any, **kwargs: Any) -> Any:
        with Overrides().add(self._trainer, "save_model", self._save_changes) as overrides:
            if self._trainer.is_fsdp_enabled:
                overrides.set(sys.modules["transformers.trainer"], "save_fsdp_model", lambda *_, **__: None)
            return original(*args, **kwargs)

    def _save_changes(self, original: Original, folder: str | None = None, _internal_call: bool = False) -> None:
        if folder is None:  # the model itself, as for the hub
            original(folder, _internal_call=_internal_call)
        elif not self._trainer.args.should_save:
            self._tracker().save(None, self._frozen)
        else:
            Path(folder, CHANGES_FILE).unlink(missing_ok=True)  # an earlier run's, at this step
            self._tracker().save(Path(folder, CHANGES_FILE), self._frozen)
            set_other_results_aside(Path(folder), "changes")
            for part in (each for each in self._model.modules() if hasattr(type(each), "base_model_prefix")):
                vars(part).setdefault("save_pretrained", partial(_save_beside_base, part))
            _save_settings(self._trainer, self._model, folder)
