"""The weights in a checkpoint that Trainer would not load, so that it would go on with the base model's.

They are an adapter over a quantised base, and those that Transformers saves under other names, such as fused experts.
"""

from typing import Any

import torch

from memopt_core import CheckpointError, load_adapter
from memopt_core.binding import Original, Overrides, deltas_in, logger
from memopt_integrations.hf_names import require


def _not_restored(model: Any, load_result: Any) -> set[str]:
    params, missing = dict(model.named_parameters(remove_duplicate=False)), set(load_result.missing_keys)
    restored = {param for name, param in params.items() if name not in missing}  # a tied weight is saved once
    return {name for name, param in params.items() if param.requires_grad and param not in restored}


@torch.no_grad()
def _restore(model: Any, folder: str, names: set[str]) -> None:
    saved, absent = None, names
    if hasattr(model, "config") and hasattr(model, "from_pretrained"):
        logger.info(f"Loading {len(names)} tensors that Trainer has passed over, through from_pretrained().")
        options = {"config": model.config, "dtype": model.dtype, "output_loading_info": True}
        saved, report = type(model).from_pretrained(folder, **options)
        absent = names & set(report["missing_keys"])
    if saved is None or absent:
        raise CheckpointError(
            f"{folder} has no weights for {min(absent)}, which is being trained, and has others that the model "
            "lacks. Build the model as in the run that saved it."
        )
    for name in names:
        model.get_parameter(name).copy_(saved.get_parameter(name))


def restore_after_loading(trainer: Any, overrides: Overrides) -> None:
    def load(original: Original, folder: str, *args: Any, **kwargs: Any) -> None:
        def complete(warn: Original, load_result: Any) -> None:
            if load_result.unexpected_keys and (names := _not_restored(trainer.model, load_result)):
                _restore(trainer.model, folder, names)
            else:
                warn(load_result)

        if deltas_in(model := trainer.model) and hasattr(model, "save_pretrained"):
            load_adapter(model, folder)
            return
        with Overrides().add(trainer, "_issue_warnings_after_load", complete):
            original(*args, **kwargs)

    def resume(original: Original, folder: str, *args: Any, **kwargs: Any) -> None:
        load(original, folder, folder, *args, **kwargs)

    require(type(trainer), "_load_from_checkpoint", "_load_best_model", "_issue_warnings_after_load")
    overrides.add(trainer, "_load_from_checkpoint", resume)
    overrides.add(trainer, "_load_best_model", lambda original: load(original, trainer.state.best_model_checkpoint))
