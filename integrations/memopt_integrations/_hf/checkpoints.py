"""Saving and loading the weights in Trainer's checkpoints, where Trainer cannot.

With `save=changes`, a checkpoint holds only what the run has changed. Over a quantised base it holds an adapter. On
loading, Trainer skips the weights that Transformers saves under other names, such as fused experts.
"""

import copy
import shutil
import sys
from pathlib import Path
from typing import Any

import torch

from memopt_core import CheckpointError, OptionError, load_adapter
from memopt_core.binding import Binding, Original, Overrides, before_new_entries_change, logger, overlays_in
from memopt_integrations._extras import needs_extra
from memopt_integrations.hf_names import require

with needs_extra("hf"):
    from memopt_integrations.base.files import CHANGES_FILE
    from memopt_integrations.base.model import load_pretrained
    from memopt_integrations.deltas import ChangeTracker, DeltaError


def _whole_weights(folder: str | Path) -> list[Path]:
    return [path for pattern in ("model*.safetensors*", "pytorch_model*") for path in Path(folder).glob(pattern)]


def holds_changes(folder: str | Path) -> bool:
    """Whether a checkpoint holds only changes. If a later run has written a whole model over it, that wins."""
    return Path(folder, CHANGES_FILE).is_file() and not _whole_weights(folder)


def _not_restored(model: Any, load_result: Any) -> set[str]:
    params, missing = dict(model.named_parameters(remove_duplicate=False)), set(load_result.missing_keys)
    restored = {param for name, param in params.items() if name not in missing}  # a tied weight is saved once
    return {name for name, param in params.items() if param.requires_grad and param not in restored}


@torch.no_grad()
def _restore(model: Any, folder: str, names: set[str]) -> None:
    saved, absent = None, names
    if hasattr(model, "config") and hasattr(model, "from_pretrained"):
        logger.info(f"Restoring the checkpoint's remaining tensors ({len(names)}) through from_pretrained().")
        saved, missing = load_pretrained(type(model), folder, model.config, model.dtype)
        absent = names & missing
    if saved is None or absent:
        raise CheckpointError(
            f"{folder} has no weights for {min(absent)}, which is being trained, and has others that the model "
            "lacks. Build the model as in the run that saved it."
        )
    for name in names:
        model.get_parameter(name).copy_(saved.get_parameter(name))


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
                self._tracker().load(Path(folder, CHANGES_FILE))
            except DeltaError as error:
                raise CheckpointError(f"Cannot load {folder}. {error} Load the model as that run did.") from error
        else:
            with Overrides().add(self._trainer, "_issue_warnings_after_load", complete):
                original(*args, **kwargs)

    # Saving only the changes

    def prepare(self, binding: Binding, resumed: Path | None) -> None:
        """Called with each new optimizer, before the model is sharded."""
        trainer, model = self._trainer, self._model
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
            self._tracker().save(None)
        else:
            for stale in [*_whole_weights(folder), *Path(folder).glob(CHANGES_FILE)]:  # an earlier run's, at this step
                shutil.rmtree(stale) if stale.is_dir() else stale.unlink()
            self._tracker().save(Path(folder, CHANGES_FILE))
            _save_settings(self._trainer, self._model, folder)
