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
from memopt_integrations.deltas.peft_layers import Extent, lora_config, lora_factors, shira_tensors
from memopt_integrations.deltas.peft_models import Models
from memopt_integrations.deltas.peft_plan import Plan, Planner
from memopt_integrations.deltas.peft_trace import OTHER_WAY, WEIGHTS_FILE, Trace
from memopt_integrations.deltas.rebuilding import tuned_model
from memopt_integrations.deltas.report import NEW, Report, cause_of_size
from memopt_integrations.deltas.settings import changed_settings, is_label, is_vocabulary_size

_PREFIX = "base_model.model."
_VLLM_DEFAULT, _VLLM_MOST = 16, 512  # its max_lora_rank
_PICKING = "LoRA's one-hot factors, which only pick the columns. memopt's own format is smaller"
_RESIZED = "resized tensors, which peft holds whole. memopt's own format is smaller"
_TIED = "a whole copy of tied weights, to which merging would add the change twice. --no-merge leaves it out"
_SCATTERED = (
    "layers held whole: peft holds scattered changes only for an nn.Linear whose bias is unchanged. "
    "memopt's own format is smaller"
)


def _bytes_of(path: Path) -> bytes | None:
    return path.read_bytes() if path.is_file() else None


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
    notes += [
        f"The tuned {name} is not the base's. It is in the adapter's folder, but loading the adapter does not apply it."
        for name in (models.tuned.relative(part / "config.json") for part in models.tuned.parts[1:])
        if _bytes_of(models.tuned.folder / name) != _bytes_of(models.base.folder / name)
    ]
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
            count = int(differs.count_nonzero())
            if new.dim() == 2 and name.endswith(".weight") and not is_resized:
                extents[name] = Extent.of(differs, new.nbytes)
            by_columns = name in extents and 2 * extents[name].rank < min(new.shape)
            causes[name] = _RESIZED if is_resized else cause_of_size(old, new, by_columns)
        if count or is_resized:
            changed[name] = new.nbytes
        if key not in seen:
            seen.add(key)
            report.model_bytes += new.nbytes
            report.weights += new.numel()
            report.changed_weights += count
    return changed, extents, causes


def _config(model: nn.Module, base: str, plan: Plan, has_biases: bool) -> dict[str, Any]:
    kind = type(model)
    if plan.is_shira:
        own = {"peft_type": "SHIRA", "r": plan.rank}
    else:
        has_conv1d = any(type(model.get_submodule(layer)) is Conv1D for layer in plan.wrapped)
        own = lora_config(plan.rank, has_conv1d, has_biases)
    return own | {
        "base_model_name_or_path": base,
        # peft's other task types add their own guesses to `modules_to_save`.
        "task_type": "CAUSAL_LM" if kind.__name__ in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values() else None,
        "auto_mapping": {"base_model_class": kind.__name__, "parent_library": kind.__module__},
        "target_modules": plan.wrapped,
        "modules_to_save": plan.whole or None,
        "inference_mode": True,
    }


def _serving_notes(plan: Plan, others: list[str]) -> list[str]:
    if plan.is_shira:
        return ["It is a SHiRA adapter, which only peft's PeftModel loads. --rank approximates it by LoRA."]
    notes = {
        f"{len(others)} tensors are no LoRA matrices, such as {min(others, default='')}. LoRA servers skip them or "
        "refuse the adapter, and so may Transformers' own load_adapter(): load it with peft's PeftModel. "
        "For a server, train a language model with layers=linear.": others,
        f"Its rank, {plan.rank}, is above vLLM's limit of {_VLLM_MOST}. Lower it with --rank.": plan.rank > _VLLM_MOST,
        f"Its rank is {plan.rank}, so vLLM needs a --max-lora-rank of at least that.": _VLLM_DEFAULT
        < plan.rank
        <= _VLLM_MOST,
    }
    return [note for note, applies in notes.items() if applies]


def _limits(in_place: list[str], shares_weights: bool, are_renamed: bool) -> list[str]:
    notes = {
        f"Loading it overwrites {len(in_place)} of the base's tensors, such as {min(in_place, default='')}. They stay "
        "replaced when the adapter is disabled.": in_place,
        "Do not merge it: its tied layers would get their change twice.": shares_weights,
        f"Transformers renames this model's layers, and the adapter has their names in {version('transformers')}. "
        "Load it with that version.": are_renamed,
    }
    return [note for note, applies in notes.items() if applies]


class _Tensors:
    """The adapter's tensors, on their way to its file, with the report's account of them."""

    def __init__(self, scratch: Path, report: Report) -> None:
        self.spool, self._report = Spool(scratch), report

    def add(self, name: str, form: str | None, cause: str, tensors: dict[str, Tensor]) -> None:
        """Add these in the place of the model's tensor `name`."""
        for part, tensor in tensors.items():
            self.spool.add(_PREFIX + name[: name.rfind(".") + 1] + part, tensor)
            self._report.causes[cause] += tensor.nbytes
        self._report.forms.update([form] if form else [])


def _add_wrapped(tensors: _Tensors, model: nn.Module, models: Models, plan: Plan, causes: dict[str, str]) -> list[str]:
    """Add the wrapped layers' changes, and return a note if any was truncated."""
    kept, total, shares = 0.0, 0.0, {}
    for layer in plan.wrapped:
        change = models.change(name := f"{layer}.weight")
        if plan.is_shira:
            tensors.add(name, "SHiRA", causes[name], shira_tensors(change, plan.rank))
            continue
        factors = lora_factors(model.get_submodule(layer), change, plan.rank)
        tensors.add(name, "LoRA", causes[name], factors.values)
        tensors.add(name, None, _PICKING if factors.kept == factors.total else causes[name], factors.picking)
        kept, total = kept + factors.kept, total + factors.total
        if factors.kept < factors.total:
            shares[layer] = factors.kept / factors.total
    if not shares:
        return []
    worst = min(shares, key=shares.__getitem__)
    return [
        f"Truncating {len(shares)} layers to rank {plan.rank} keeps {kept / total:.1%} of the change, by its sum of "
        f"squares, and {shares[worst]:.1%} in {worst}. Its outputs differ from the tuned model's: evaluate it."
    ]


def _loses_ties_when_merged(model: Any) -> bool:
    """peft turns `tie_word_embeddings` off if the head is not tied, and with it any other tie that it stands for."""
    head = model.get_output_embeddings()
    if not getattr(model.config, "tie_word_embeddings", False) or not hasattr(head, "weight"):
        return False
    has_ties = len(list(model.parameters())) < len(list(model.named_parameters(remove_duplicate=False)))
    try:
        return has_ties and head.weight is not getattr(model.get_input_embeddings(), "weight", None)
    except NotImplementedError:  # then peft cannot tell either
        return False


def export_peft(
    base: PathLike,
    tuned: PathLike,
    output: PathLike,
    *,
    merges: bool = True,
    rank: int | None = None,
    trust_remote_code: bool = False,
) -> Report:
    """Write a fine-tune as an adapter that peft loads, and return a `Report`.

    Args:
        base, tuned: The model before and after training, each a folder or a name on the hub. The second may be a
            checkpoint that `save=changes` wrote.
        output: The folder to write, which must be new or empty.
        merges: Whether the adapter may be merged. If not, it is smaller where embeddings are tied.
        rank: The most that the rank may be. A wider change is truncated by its SVD. By default the adapter is exact.
        trust_remote_code: Run the model's own code, if it has any.
    """
    if rank is not None and (type(rank) is not int or rank < 1):
        raise DeltaError(f"rank must be a whole number, at least 1; got {rank!r}.")
    report = Report(Path(output))
    with staged(output, is_folder=True) as draft:
        before, tensors = Checkpoint(base), _Tensors(draft.parent, report)
        after = tuned_model(before, tuned, draft.parent, trust_remote_code)
        if (after.folder / "model_index.json").is_file() or "_diffusers_version" in (after.config_text() or ""):
            raise DeltaError(f"{after.name} is a diffusers model, and only Transformers' can be exported. {OTHER_WAY}")
        model = meta_model(str(after.folder), torch.float32, trust_remote_code)
        models = Models(before, after, model, trust_remote_code)
        report.notes += _loading_notes(models, model, trust_remote_code)
        if merges and _loses_ties_when_merged(model):
            raise DeltaError(f"peft's merge would untie {type(model).__name__}'s layers. Add --no-merge. {OTHER_WAY}")
        trace = Trace(model)
        changed, extents, causes = _find_changes(models, report)
        planner = Planner(model, changed, extents, trace.wrappable, merges)
        plan = planner.best(rank)
        report.notes += _add_wrapped(tensors, model, models, plan, causes)
        biases = [name for layer in plan.wrapped if (name := f"{layer}.bias") in changed]
        for name in biases:
            tensors.add(name, "whole", causes[name], {"base_layer.bias": after.read(models.keys[name])})
        wrapped_keys = {models.keys[f"{layer}.weight"] for layer in plan.wrapped}
        copied, in_place = (
            [name for name in planner.held_whole(plan) if name in models.keys],
            planner.written_in_place(plan),
        )
        for name in (*copied, *in_place):
            key, extent = models.keys[name], extents.get(name)
            is_sparse = extent is not None and extent.differing < 0.02 * extent.shape[0] * extent.shape[1]
            cause = _TIED if key in wrapped_keys and not plan.is_shira else _SCATTERED if is_sparse else causes[name]
            tensors.add(name, "whole", cause, {name.rpartition(".")[2]: after.read(key)})
        tensors.spool.write(draft / WEIGHTS_FILE, {"format": "pt"})
        (draft / "adapter_config.json").write_text(
            json.dumps(_config(model, before.name, plan, bool(biases)), indent=2)
        )
        trace.try_adapter(draft)
        carried, left_out = after.other_files()
        for path in carried:  # with a config.json, Transformers would look for a whole model here
            if (name := after.relative(path)) not in ("config.json", "adapter_config.json") and not name.endswith(
                ".index.json"
            ):
                (draft / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(path, draft / name)
        report.nbytes = sum(path.stat().st_size for path in draft.rglob("*") if path.is_file())
    report.notes += _serving_notes(plan, [*copied, *in_place, *biases])
    report.notes += _limits([*in_place, *biases], len(wrapped_keys) < len(plan.wrapped), models.are_renamed)
    if left_out:
        report.notes.append(f"Not in the adapter: {', '.join(left_out)}.")
    return report
