"""Resuming a `Trainer` from a checkpoint of another kind: unsharded, or FSDP2's full or sharded one.

Trainer itself reads only the kind that it would write, so a run could not move between one process and several.
"""

from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch

from memopt_core import OptionError
from memopt_core.binding import Original, Overrides, is_sharded, unwrap
from memopt_integrations._hf.accelerator import AcceleratorView
from memopt_integrations.deltas import holds_changes
from memopt_integrations.hf_names import require

_FULL, _SHARDED = "FULL_STATE_DICT", "SHARDED_STATE_DICT"
_WEIGHTS = {_SHARDED: "pytorch_model_fsdp_0", _FULL: "pytorch_model_fsdp.bin"}
_OPTIMIZER = {None: "optimizer.pt", _FULL: "optimizer.bin", _SHARDED: "optimizer_0"}


class CheckpointConverter:
    """Loads the weights and the optimizer from a checkpoint of this `kind`, which is None for an unsharded one."""

    def __init__(self, trainer: Any, folder: Path, kind: str | None) -> None:
        self._trainer, self._folder, self._kind = trainer, folder, kind
        self._has_weights = holds_changes(folder)  # which have one form, and load like any run's

    @classmethod
    def in_folder(cls, trainer: Any, folder: Path | None) -> "CheckpointConverter | None":
        """Return a converter for the checkpoint, or None if Trainer can read it unaided."""
        if folder is None or not folder.is_dir():
            return None
        own = trainer.accelerator.state.fsdp_plugin.state_dict_type.name if trainer.is_fsdp_enabled else None
        files = _OPTIMIZER if holds_changes(folder) else _WEIGHTS
        kinds = [kind for kind, name in files.items() if kind and (folder / name).exists()]
        kind = own if own in kinds else next(iter(kinds), None)
        return None if kind == own else cls(trainer, folder, kind)

    def take_over(self, overrides: Overrides) -> None:
        if self._has_weights:
            return
        require(type(self._trainer), "_load_from_checkpoint")
        self._load_unsharded = self._trainer._load_from_checkpoint
        overrides.add(self._trainer, "_load_from_checkpoint", self._load_weights)

    def _as_fsdp2(self) -> tuple[Any, Any]:
        """Return the plugin and the accelerator that Accelerate's loaders would be given for this kind."""
        from torch.distributed.fsdp import StateDictType

        kind = StateDictType[str(self._kind)]
        plugin = SimpleNamespace(fsdp_version=2, state_dict_type=kind, state_dict_config=SimpleNamespace())
        return plugin, AcceleratorView(self._trainer.accelerator, is_fsdp2=True)

    def before_sharding(self) -> None:
        """Load unsharded weights now. Trainer's own loader knows all their forms, but needs a whole model."""
        trainer = self._trainer
        if self._kind is not None or self._has_weights:
            return
        if any(map(is_sharded, trainer.model.parameters())):
            raise OptionError(
                f"{self._folder} was saved without FSDP2, and must be read before the model is sharded. "
                "Resume with a new Trainer, and evaluate only afterwards."
            )
        with Overrides().set(trainer, "is_fsdp_enabled", False):
            self._load_unsharded(str(self._folder))
        self._has_weights = True

    def _load_weights(self, original: Original, folder: str, model: Any = None) -> None:
        from accelerate.utils import load_fsdp_model

        if self._kind is not None:
            load_fsdp_model(
                *self._as_fsdp2(), self._trainer.model if model is None else model, folder, adapter_only=True
            )

    def load_optimizer_and_scheduler(self) -> None:
        from accelerate.utils import load_fsdp_optimizer

        trainer, path, schedule = self._trainer, self._folder / _OPTIMIZER[self._kind], self._folder / "scheduler.pt"
        if not (path.exists() and schedule.exists()):  # as in Trainer, for `save_only_model`
            return
        if self._kind == _SHARDED:
            load_fsdp_optimizer(*self._as_fsdp2(), trainer.optimizer, trainer.model, str(self._folder))
        else:  # mapped, so that each rank reads only its own part
            saved = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
            unwrap(trainer.optimizer).load_state_dict(saved)
        trainer.lr_scheduler.load_state_dict(torch.load(schedule, weights_only=True))
