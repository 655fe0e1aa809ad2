"""A fine-tune as an adapter that stock peft loads. peft itself is not needed to write one."""

import json
import shutil
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
from transformers.pytorch_utils import Conv1D

from memopt_integrations._meta.model import meta_model, read_config
from memopt_integrations.deltas.checkpoint import Checkpoint
from memopt_integrations.deltas.files import DeltaError, PathLike, Spool, staged
from memopt_integrations.deltas.peft_layers import Extent, lora_config, lora_tensors, shira_tensors
from memopt_integrations.deltas.peft_models import Models
from memopt_integrations.deltas.peft_plan import Plan, Planner, called_layers
from memopt_integrations.deltas.report import NEW, Report, cause_of_size
from memopt_integrations.deltas.settings import changed_settings, is_label, is_vocabulary_size

_PREFIX = "base_model.model."
_PICKING = "LoRA's one-hot factors, which only pick the columns. memopt's own format is smaller"
_RESIZED = "resized tensors, which peft holds whole. memopt's own format is smaller"
_TIED = "a whole copy of tied weights, to which merging would add the change twice. --no-merge leaves it out"
_SCATTERED = (
    "layers held whole: peft holds scattered changes only for an nn.Linear whose bias is unchanged. "
    "memopt's own format is smaller"
)


def _loading_notes(models: Models, model: Any, trust_remote_code: bool) -> list[str]:
    """Return notes on how to load the base, since an adapter has no place for the model's configuration."""
    changed = changed_settings(read_config(str(models.base.folder), trust_remote_code), model.config)
    if refused := [key for key in changed if not (is_label(key) or is_vocabulary_size(key))]:
        raise DeltaError(
            f"The tuned config.json changes {', '.join(refused)}, which an adapter cannot hold. Give a base that is "
            "saved with the same settings, or write memopt's own format, without --format peft."
        )
    passed = {key: value for key, value in changed.items() if is_label(key)}
    passed |= {"dtype": dtype} if (dtype := models.dtype_to_load()) else {}
    notes = [f"Load the base with {', '.join(f'{key}={value!r}' for key, value in passed.items())}."] if passed else []
    sizes = {size for key, size in changed.items() if is_vocabulary_size(key)}
    return notes + [f"Call resize_token_embeddings({size}) on the base before loading the adapter." for size in sizes]


def _find_changes(models: Models, report: Report) -> tuple[dict[str, int], dict[str, Extent], dict[str, str]]:
    changed, extents, causes, seen = {}, {}, {}, set()
    for name, key in models.keys.items():
        old, new = models.pair(key)
        count, causes[name] = new.numel(), NEW
        is_resized = old is not None and models.is_resized(key)
        if old is not None:
            differs = old != new
            count, causes[name] = int(differs.count_nonzero()), _RESIZED if is_resized else cause_of_size(old, new)
            if new.dim() == 2 and name.endswith(".weight") and not is_resized:
                extents[name] = Extent.of(differs, new.nbytes)
        if count or is_resized:
            changed[name] = new.nbytes
        if key not in seen:
            seen.add(key)
            report.model_bytes += new.nbytes
            report.weights += new.numel()
            report.changed_weights += count
    return changed, extents, causes


def _config(model: nn.Module, base: str, plan: Plan, extents: dict[str, Extent], has_biases: bool) -> dict[str, Any]:
    kind = type(model)
    if plan.shira_rank:
        own = {"peft_type": "SHIRA", "r": plan.shira_rank}
    else:
        has_conv1d = any(type(model.get_submodule(layer)) is Conv1D for layer in plan.wrapped)
        own = lora_config({layer: extents[f"{layer}.weight"].rank for layer in plan.wrapped}, has_conv1d, has_biases)
    return own | {
        "base_model_name_or_path": base,
        # peft's other task types add their own guesses to `modules_to_save`.
        "task_type": "CAUSAL_LM" if kind.__name__ in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values() else None,
        "auto_mapping": {"base_model_class": kind.__name__, "parent_library": kind.__module__},
        "target_modules": plan.wrapped,
        "modules_to_save": plan.whole or None,
        "inference_mode": True,
    }


def _limits(plan: Plan, has_biases: bool, is_checked: bool, shares_weights: bool, are_renamed: bool) -> list[str]:
    notes = {
        "It is a SHiRA adapter, which peft loads and LoRA servers do not.": plan.shira_rank,
        f"{len(plan.whole)} layers are held whole, in modules_to_save. A server that reads only LoRA matrices "
        "refuses them: for one, train only the linear layers' weights.": plan.whole and not plan.shira_rank,
        "It replaces the base's biases, which stay replaced when the adapter is disabled.": has_biases,
        "Do not merge it: its tied layers would get their change twice.": shares_weights,
        f"Transformers renames this model's layers, and the adapter has their names in {version('transformers')}. "
        "Load it with that version.": are_renamed,
        "The model could not be traced, so a layer that bypasses peft's wrapper would go unnoticed. "
        "Compare its outputs with the tuned model's.": not is_checked,
    }
    return [note for note, applies in notes.items() if applies]


def export_peft(
    base: PathLike, tuned: PathLike, output: PathLike, *, merges: bool = True, trust_remote_code: bool = False
) -> Report:
    """Write a fine-tune as an adapter that peft loads, and return a `Report`.

    Args:
        base, tuned: The model before and after training, each a folder or a name on the hub.
        output: The folder to write, which must be new or empty.
        merges: Whether the adapter may be merged. If not, it is smaller where embeddings are tied.
        trust_remote_code: Run the model's own code, if it has any.
    """
    report = Report(Path(output))
    with staged(output, is_folder=True) as draft:
        before, after, spool = Checkpoint(base), Checkpoint(tuned), Spool(draft.parent)
        model = meta_model(str(after.folder), torch.float32, trust_remote_code)
        models, called = Models(before, after, model), called_layers(model)
        report.notes += _loading_notes(models, model, trust_remote_code)
        changed, extents, causes = _find_changes(models, report)
        planner = Planner(model, changed, extents, called)
        plan = planner.best(merges)

        def add(name: str, form: str | None, cause: str, tensors: dict[str, Tensor]) -> None:
            for part, tensor in tensors.items():
                spool.add(f"{_PREFIX}{name.rpartition('.')[0]}.{part}", tensor)
                report.causes[cause] += tensor.nbytes
            report.forms.update([form] if form else [])

        weights = [f"{layer}.weight" for layer in plan.wrapped]
        for layer, name in zip(plan.wrapped, weights, strict=True):
            if plan.shira_rank:
                add(name, "SHiRA", causes[name], shira_tensors(models.change(name), plan.shira_rank))
            else:
                picking, values = lora_tensors(model.get_submodule(layer), models.change(name))
                add(name, "LoRA", causes[name], values)
                add(name, None, _PICKING, picking)
        biases = [name for layer in plan.wrapped if (name := f"{layer}.bias") in changed]
        for name in biases:
            add(name, "whole", causes[name], {"base_layer.bias": after.read(models.keys[name])})
        wrapped_keys = {models.keys[name] for name in weights}
        for name in planner.held_whole(plan):
            key, extent = models.keys[name], extents.get(name)
            is_sparse = extent is not None and extent.differing < 0.02 * extent.shape[0] * extent.shape[1]
            cause = _TIED if key in wrapped_keys and not plan.shira_rank else _SCATTERED if is_sparse else causes[name]
            add(name, "whole", cause, {name.rpartition(".")[2]: after.read(key)})
        spool.write(draft / "adapter_model.safetensors", {"format": "pt"})
        config = _config(model, before.name, plan, extents, bool(biases))
        (draft / "adapter_config.json").write_text(json.dumps(config, indent=2))
        carried, left_out = after.other_files()
        for path in carried:  # with a config.json, Transformers would look for a whole model here
            if path.name not in ("config.json", "adapter_config.json") and not path.name.endswith(".index.json"):
                shutil.copyfile(path, draft / path.name)
        report.nbytes = sum(path.stat().st_size for path in draft.iterdir())
    report.notes += _limits(
        plan, bool(biases), called is not None, len(wrapped_keys) < len(weights), models.are_renamed
    )
    if left_out:
        report.notes.append(f"Not in the adapter: {', '.join(left_out)}.")
    return report
