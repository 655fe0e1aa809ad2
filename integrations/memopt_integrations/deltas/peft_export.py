"""A fine-tune as an adapter that stock peft loads. peft itself is not needed to write one."""

import json
import shutil
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
from transformers.pytorch_utils import Conv1D

from memopt_integrations._meta.model import meta_model, read_config
from memopt_integrations.deltas.checkpoint import Checkpoint, matcher
from memopt_integrations.deltas.files import DeltaError, PathLike, Spool, staged
from memopt_integrations.deltas.pairs import are_comparable, sources, trained_in
from memopt_integrations.deltas.peft_layers import Extent, lora_config, lora_tensors, shira_tensors
from memopt_integrations.deltas.peft_plan import Plan, Planner, called_layers
from memopt_integrations.deltas.report import NEW, Report, cause_of_size

_PREFIX = "base_model.model."
_NO_EFFECT = {"architectures", "dtype", "torch_dtype", "transformers_version", "use_cache", "label2id", "problem_type"}
_TIED = "a whole copy of tied weights, to which merging would add the change twice. --no-merge leaves it out"
_SCATTERED = "layers held whole, since their changes are scattered. memopt's own format is smaller"


class _Models:
    """Both models' tensors, by the names that the tuned one has in memory."""

    def __init__(self, base: Checkpoint, tuned: Checkpoint, model: nn.Module) -> None:
        self.base, self.tuned, self._sources = base, tuned, sources(base, tuned)
        tensors = model.state_dict(keep_vars=True)
        find = matcher(list(tensors))
        places = {key: find(key) for key in tuned.shapes}
        if unknown := [key for key, place in places.items() if not place and self._differs(key)]:
            raise DeltaError(
                f"peft cannot hold {', '.join(unknown[:5])}: Transformers renames, fuses or drops them as it loads "
                f"{type(model).__name__}. Write memopt's own format, without --format peft."
            )
        own = {place: key for key, place in places.items() if place}
        shared = {tensors[place]: key for place, key in own.items()}
        self.keys = {name: own.get(name, shared[each]) for name, each in tensors.items() if each in shared}

    def pair(self, key: str) -> tuple[Tensor | None, Tensor]:
        """The first is None for a new or resized tensor."""
        new = self.tuned.read(key)
        old = self.base.read(self._sources[key]) if key in self._sources else None
        if old is None or old.shape != new.shape or not are_comparable(old, new):
            return None, new
        old = old.to(new.dtype)
        return (old.to(half).to(new.dtype) if (half := trained_in(old, new)) else old), new

    def is_guessed(self, key: str) -> bool:
        """Whether the base has it only under another layer's name, and so would load it at random."""
        return matcher(list(self.base.shapes))(key) is None

    def _differs(self, key: str) -> bool:
        old, new = self.pair(key)
        return old is None or not torch.equal(old, new)

    def change(self, name: str) -> Tensor:
        old, new = self.pair(self.keys[name])
        assert old is not None
        dtype = torch.promote_types(new.dtype, torch.float32)
        return new.to(dtype, copy=True).sub_(old)


def _loading_notes(base: Checkpoint, model: Any, trust_remote_code: bool) -> list[str]:
    """An adapter has no place for the model's configuration."""
    old, new = read_config(str(base.folder), trust_remote_code).to_dict(), model.config.to_dict()
    keys = [key for key in new if key[0] != "_" and key not in _NO_EFFECT and "drop" not in key]
    changed = {key: new[key] for key in keys if old.get(key) != new[key]}
    notes = []
    if size := changed.pop("vocab_size", None):
        notes.append(f"Call resize_token_embeddings({size}) on the base before loading the adapter.")
    passed = {key: changed.pop(key) for key in list(changed) if key == "id2label" or key.endswith("_token_id")}
    if changed:
        raise DeltaError(
            f"The tuned config.json changes {', '.join(changed)}, which an adapter cannot hold. Give a base that is "
            "saved with the same settings, or write memopt's own format, without --format peft."
        )
    if passed:
        notes.append(f"Load the base with {', '.join(f'{key}={value!r}' for key, value in passed.items())}.")
    return notes


def _survey(models: _Models, report: Report) -> tuple[dict[str, int], dict[str, Extent], dict[str, str]]:
    changed, extents, causes, seen = {}, {}, {}, set()
    for name, key in models.keys.items():
        old, new = models.pair(key)
        count, causes[name] = new.numel(), NEW
        if old is not None and not models.is_guessed(key):
            differs = old != new
            count, causes[name] = int(differs.count_nonzero()), cause_of_size(old, new)
            if new.dim() == 2 and name.endswith(".weight"):
                extents[name] = Extent.of(differs, new.nbytes)
        if count:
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


def _limits(plan: Plan, has_biases: bool, is_checked: bool, shares_weights: bool) -> list[str]:
    notes = {
        "It is a SHiRA adapter, which peft loads and LoRA servers do not.": plan.shira_rank,
        f"{len(plan.whole)} layers are held whole, in modules_to_save. A server that reads only LoRA matrices "
        "needs them frozen in training.": plan.whole and not plan.shira_rank,
        "It replaces the base's biases, which stay replaced when the adapter is disabled.": has_biases,
        "Do not merge it: its tied layers would get their change twice.": shares_weights,
        "The model could not be traced, so a layer that bypasses peft's wrapper would go unnoticed. "
        "Compare its outputs with the tuned model's.": not is_checked,
    }
    return [note for note, applies in notes.items() if applies]


def export_peft(
    base: PathLike, tuned: PathLike, output: PathLike, *, merges: bool = True, trust_remote_code: bool = False
) -> Report:
    """Write an adapter to the new folder `output`. With `merges=False`, it is smaller if embeddings are tied."""
    report = Report(Path(output))
    with staged(output, is_folder=True) as draft:
        before, after, spool = Checkpoint(base), Checkpoint(tuned), Spool(draft.parent)
        model = meta_model(str(after.folder), torch.float32, trust_remote_code)
        report.notes += _loading_notes(before, model, trust_remote_code)
        models, called = _Models(before, after, model), called_layers(model)
        changed, extents, causes = _survey(models, report)
        planner = Planner(model, changed, extents, called)
        plan = planner.best(merges)

        def add(name: str, form: str, cause: str, tensors: dict[str, Tensor]) -> None:
            for part, tensor in tensors.items():
                spool.add(f"{_PREFIX}{name.rpartition('.')[0]}.{part}", tensor)
                report.causes[cause] += tensor.nbytes
            report.forms[form] += 1

        weights = [f"{layer}.weight" for layer in plan.wrapped]
        for layer, name in zip(plan.wrapped, weights, strict=True):
            if plan.shira_rank:
                add(name, "SHiRA", causes[name], shira_tensors(models.change(name), plan.shira_rank))
            else:
                add(name, "LoRA", causes[name], lora_tensors(model.get_submodule(layer), models.change(name)))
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
    report.notes += _limits(plan, bool(biases), called is not None, len(wrapped_keys) < len(weights))
    if left_out:
        report.notes.append(f"Not in the adapter: {', '.join(left_out)}.")
    return report
