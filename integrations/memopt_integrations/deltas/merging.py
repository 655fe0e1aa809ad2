"""Merging what was trained over a quantised base into the unquantised checkpoint."""

import copy
from pathlib import Path
from typing import Any

import torch
from transformers.pytorch_utils import Conv1D

from memopt_core.binding import Adapter
from memopt_integrations._meta.model import build_on_meta, read_config
from memopt_integrations._meta.tensors import suppress_logs
from memopt_integrations.deltas.checkpoint import Checkpoint
from memopt_integrations.deltas.files import DeltaError, PathLike, staged
from memopt_integrations.deltas.rebuilding import copy_side_files


def _tuned_config(adapter: Adapter, base: Any) -> Any:
    """Return the trained model's configuration, which may have other labels or tokens, with the base's dtype."""
    if adapter.config is None or adapter.config.get("model_type") != base.model_type:
        raise adapter.refusal(f"it was not trained on a {base.model_type} model")
    settings = {key: value for key, value in adapter.config.items() if key != "quantization_config"}
    settings.pop("use_cache", None)  # training turns it off
    return type(base).from_dict(settings | {"dtype": base.dtype})


def _load_base(adapter: Adapter, base: Checkpoint, trust_remote_code: bool) -> Any:
    config = read_config(str(base.folder), trust_remote_code)
    if getattr(config, "quantization_config", None):
        raise DeltaError(
            f"{base.name} is quantised, and rounding would lose most of the change. Give the unquantised checkpoint "
            "that it was made from."
        )
    config = _tuned_config(adapter, config)
    outline: Any = build_on_meta(copy.deepcopy(config), torch.float32, trust_remote_code)
    options = {"config": config, "dtype": config.dtype or "auto", "ignore_mismatched_sizes": True}
    with suppress_logs():
        model, report = type(outline).from_pretrained(base.folder, output_loading_info=True, **options)
    mismatched = (key if isinstance(key, str) else key[0] for key in report["mismatched_keys"])
    if absent := {*report["missing_keys"], *mismatched} - adapter.whole.keys():
        raise adapter.refusal(f"{base.name} has no {min(absent)} of the trained model's shape")
    return model


@torch.no_grad()
def merge(base: PathLike, adapter: PathLike, output: PathLike, *, trust_remote_code: bool = False) -> Path:
    """Write the unquantised model with an adapter's changes added, and return its folder.

    Args:
        base: The unquantised checkpoint: a folder or a name on the hub.
        adapter: The folder that training over a quantised base wrote.
        output: The folder to write, which must be new or empty.
        trust_remote_code: Run the model's own code, if it has any.
    """
    with staged(output, is_folder=True) as draft:
        changes, before = Adapter(Path(adapter).expanduser()), Checkpoint(base)
        model = _load_base(changes, before, trust_remote_code)
        for key, tensor in changes.check_fits(model).items():
            tensor.copy_(changes.whole[key])
        for name, (columns, _) in changes.changes.items():
            layer = model.get_submodule(name)
            weight = layer.weight.T if isinstance(layer, Conv1D) else layer.weight
            weight[:, columns] = changes.merged(name, weight)
        model.save_pretrained(draft)
        copy_side_files(before, Path(changes.folder), draft)
    return Path(output)
