"""A fine-tune as an adapter that stock peft loads. peft itself is not needed to write one."""

import math
import shutil
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from memopt_core.binding import VLLM_RANKS, AdapterWriter, DeltaError, names_by_tensor, tensors_of, tie, vllm_advice
from memopt_integrations.base.config import changed_settings, is_label, is_vocabulary_size, read_config
from memopt_integrations.base.files import ModelFiles
from memopt_integrations.base.model import holds_diffusers, meta_model
from memopt_integrations.base.names import Locator, Pairs
from memopt_integrations.base.tensor_files import PathLike, Spool, staged
from memopt_integrations.deltas.comparing import NEW, Report, cause_of_size
from memopt_integrations.deltas.forms import lines_with, start_of, trained_in
from memopt_integrations.deltas.peft_plan import Extent, Plan, Planner
from memopt_integrations.deltas.peft_trace import OTHER_WAY, Trace
from memopt_integrations.deltas.rebuilding import base_and_tuned

_PICKING = "LoRA's one-hot factors, which only pick the columns. memopt's own format is smaller"
_RESIZED = "resized tensors, which peft holds whole. memopt's own format is smaller"
_TIED = "a whole copy of tied weights, to which merging would add the change twice. --no-merge leaves it out"
_SCATTERED = (
    "layers held whole: peft holds scattered changes only for an nn.Linear whose bias is unchanged. "
    "memopt's own format is smaller"
)


class _Models:
    """The base's and the tuned model's tensors. `keys` has the saved name for each name that peft finds in memory."""

    def __init__(self, base: ModelFiles, tuned: ModelFiles, model: nn.Module, trust_remote_code: bool) -> None:
        self.base, self.tuned = base, tuned
        self._sources = Pairs(base, tuned, trust_remote_code).namesakes
        locator = Locator(model)
        places = {key: locator.place(key) for key in tuned.shapes}
        if inner := [key for key in tuned.shapes if "/" in key]:
            raise DeltaError(f"An adapter cannot hold {inner[0]}, which is in a subfolder. {OTHER_WAY}")
        if unknown := [key for key, place in places.items() if not place and self._differs(key)]:
            more = f" and {len(unknown) - 3} more" if len(unknown) > 3 else ""
            raise DeltaError(
                f"peft cannot hold {', '.join(unknown[:3])}{more}: Transformers fuses or drops them as it loads "
                f"{type(model).__name__}. {OTHER_WAY}"
            )
        own = {place: key for key, place in places.items() if place}
        self._untie_as_saved(model, own)
        tensors = model.state_dict(keep_vars=True)
        shared = {tensors[place]: key for place, key in own.items()}
        self.keys = {name: own.get(name, shared[each]) for name, each in tensors.items() if each in shared}
        self.are_renamed = any(map(locator.is_renamed, own.values()))

    def _untie_as_saved(self, model: nn.Module, keys: dict[str, str]) -> None:
        """Whatever the configuration says, Transformers ties no tensors that were saved with different values."""
        for first, *others in names_by_tensor(tensors_of(model)).values():
            saved = [name for name in (first, *others) if name in keys]
            if apart := {
                name
                for name in saved[1:]
                if not torch.equal(*(self.tuned.read(keys[each]) for each in (name, saved[0])))
            }:
                tie(model, apart, [[name for name in (first, *others) if name not in apart]])

    def pair(self, key: str) -> tuple[Tensor | None, Tensor]:
        """Return the tensor as training found it, in the tuned shape (None if it is new), and the tuned tensor."""
        new = self.tuned.read(key)
        return start_of(self.base.read(self._sources[key]), new)[0] if key in self._sources else None, new

    def is_resized(self, key: str) -> bool:
        return self.base.shapes[self._sources[key]] != self.tuned.shapes[key]

    def _differs(self, key: str) -> bool:
        old, new = self.pair(key)
        return old is None or self.is_resized(key) or not torch.equal(old, new)

    def change(self, name: str) -> Tensor:
        old, new = self.pair(self.keys[name])
        assert old is not None
        dtype = torch.promote_types(new.dtype, torch.float32)
        return new.to(dtype, copy=True).sub_(old)

    def dtype_to_load(self) -> torch.dtype | None:
        """Return the dtype that the base was trained in, if its files have another. The largest tensor decides."""
        alike = [key for key in self._sources if not self.is_resized(key)]
        if not alike:
            return None
        key = max(alike, key=lambda key: math.prod(self.tuned.shapes[key]))
        old, new = self.base.read(self._sources[key]), self.tuned.read(key)
        dtype = trained_in(old, new) or new.dtype
        return dtype if dtype != old.dtype else None


def _bytes_of(path: Path) -> bytes | None:
    return path.read_bytes() if path.is_file() else None


def _loading_notes(models: _Models, model: Any, trust_remote_code: bool) -> list[str]:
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


def _find_changes(models: _Models, report: Report) -> tuple[dict[str, int], dict[str, Extent], dict[str, str]]:
    """Count the changes in the report. Return the changed tensors' bytes, the matrices' extents, and the causes."""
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
            report.count(new, count)
    return changed, extents, causes


def _leading_directions(matrix: Tensor, count: int) -> Tensor:
    """Return the leading right singular vectors, as rows. The smaller Gram matrix gives them far sooner than an SVD."""
    is_tall = len(matrix) >= matrix.shape[1]
    vectors = torch.linalg.eigh((matrix.T @ matrix if is_tall else matrix @ matrix.T).double())[1][:, -count:]
    vectors = vectors.to(matrix.dtype)
    directions: Tensor = (vectors if is_tall else torch.linalg.qr(matrix.T @ vectors)[0]).T
    return directions


class _Export(AdapterWriter):
    """Writes an adapter through files in `scratch`, since it may be as large as the model, and reports on it."""

    def __init__(self, model: nn.Module, base: str, rank: int, scratch: Path, report: Report) -> None:
        super().__init__(model, base, rank)
        self._spool, self._report = Spool(scratch), report
        self._squares: dict[str, tuple[float, float]] = {}  # of each LoRA layer's change: those kept, and all
        is_causal = type(model).__name__ in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values()
        self.config["task_type"] = "CAUSAL_LM" if is_causal else None

    def _keep(self, key: str, tensor: Tensor) -> None:
        self._spool.add(key, tensor)

    def _save(self, path: Path, metadata: dict[str, str]) -> None:
        self._spool.write(path, metadata)

    def add_whole(self, name: str, tensor: Tensor, cause: str) -> None:
        self.add(name, tensor)
        self._report.forms["whole"] += 1
        self._report.causes[cause] += tensor.nbytes

    def add_entries(self, layer: str, change: Tensor, cause: str) -> None:
        """Add a change as SHiRA's values and indices, padded with zeros to its `rank · (rows + columns)` entries."""
        indices = change.nonzero().T
        for part, tensor in (("weight", change[indices[0], indices[1]]), ("indices", indices.int())):
            self.add(
                f"{layer}.shira_{part}", padded := pad(tensor, (0, self._rank * sum(change.shape) - len(indices.T)))
            )
            self._report.causes[cause] += padded.nbytes
        self._report.forms["SHiRA"] += 1
        self.config["peft_type"] = "SHIRA"

    def add_columns(self, layer: str, change: Tensor, cause: str) -> None:
        """Add a change as LoRA: a one-hot factor picks its columns (or rows, if fewer), and the other has their values.

        If there are more of them than the rank, the factors are those of its truncated SVD.
        """
        change = change if type(self._model.get_submodule(layer)) is nn.Linear else change.T  # outputs by inputs
        changed = change != 0
        rows, columns = lines_with(changed, 0), lines_with(changed, 1)
        by_rows = len(rows) < len(columns)
        change, picked = (change.T, rows) if by_rows else (change, columns)
        values, picking = change[:, picked], change.new_zeros(min(self._rank, len(picked)), change.shape[1])
        total = float(values.square().sum())
        if is_truncated := len(picked) > self._rank:
            picking[:, picked] = directions = _leading_directions(values, self._rank)
            values = values @ directions.T
        else:
            picking.scatter_(1, picked[:, None], 1)
        self.add_lora(layer, *(values.T, picking.T) if by_rows else (picking, values))
        self._squares[layer] = float(values.square().sum()) if is_truncated else total, total
        self._report.forms["LoRA"] += 1
        for reason, length in zip((cause, cause if is_truncated else _PICKING), change.shape, strict=True):
            self._report.causes[reason] += length * self._rank * change.itemsize

    def truncation_notes(self) -> list[str]:
        if not (shares := {layer: kept / total for layer, (kept, total) in self._squares.items() if kept < total}):
            return []
        kept, total = map(sum, zip(*self._squares.values(), strict=True))
        worst = min(shares, key=shares.__getitem__)
        return [
            f"Truncating {len(shares)} layers to rank {self._rank} keeps {kept / total:.1%} of the change, by its sum "
            f"of squares, and {shares[worst]:.1%} in {worst}. Its outputs differ from the tuned model's: evaluate it."
        ]


def _serving_notes(plan: Plan, others: list[str]) -> list[str]:
    if plan.is_shira:
        return ["It is a SHiRA adapter, which only peft's PeftModel loads. --rank approximates it by LoRA."]
    notes = {
        f"{len(others)} tensors are no LoRA matrices, such as {min(others, default='')}. LoRA servers skip them or "
        "refuse the adapter, and so may Transformers' own load_adapter(): load it with peft's PeftModel. "
        "For a server, use the whole model, or train a language model with layers=linear.": others,
        f"Its rank is {plan.rank}, and {vllm_advice(plan.rank)}": plan.rank,
        "Lower it with --rank.": plan.rank > VLLM_RANKS[-1],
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


def _loses_ties_when_merged(model: Any) -> bool:
    """Return whether the model has ties but an untied head. peft's merge then turns all tying off."""
    head = model.get_output_embeddings()
    if not getattr(model.config, "tie_word_embeddings", False) or not hasattr(head, "weight"):
        return False
    if model.config.from_dict(model.config.to_dict() | {"tie_word_embeddings": False}).tie_word_embeddings:
        return False  # T5 ties its embeddings regardless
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
        before, after = base_and_tuned(base, tuned, draft.parent, trust_remote_code)
        if holds_diffusers(after.folder):
            raise DeltaError(f"{after.name} is a diffusers model, and only Transformers' can be exported. {OTHER_WAY}")
        model = meta_model(str(after.folder), torch.float32, trust_remote_code)
        models = _Models(before, after, model, trust_remote_code)
        report.notes += _loading_notes(models, model, trust_remote_code)
        if merges and _loses_ties_when_merged(model):
            raise DeltaError(f"peft's merge would untie {type(model).__name__}'s layers. Add --no-merge. {OTHER_WAY}")
        trace = Trace(model)
        changed, extents, causes = _find_changes(models, report)
        planner = Planner(model, changed, extents, trace.wrappable, merges)
        plan = planner.best(rank)
        writer = _Export(model, before.name, plan.rank, draft.parent, report)
        add_change = writer.add_entries if plan.is_shira else writer.add_columns
        for layer in plan.wrapped:
            add_change(layer, models.change(f"{layer}.weight"), causes[f"{layer}.weight"])
        biases = [name for layer in plan.wrapped if (name := f"{layer}.bias") in changed]
        for name in biases:
            writer.add_whole(f"{name.removesuffix('bias')}base_layer.bias", after.read(models.keys[name]), causes[name])
        writer.config |= {"bias": "lora_only"} if biases and not plan.is_shira else {}
        wrapped_keys = {models.keys[f"{layer}.weight"] for layer in plan.wrapped}
        copied = [name for name in planner.held_whole(plan) if name in models.keys]
        in_place = planner.written_in_place(plan)
        for name in (*copied, *in_place):
            key, extent = models.keys[name], extents.get(name)
            is_sparse = extent is not None and extent.differing < 0.02 * extent.shape[0] * extent.shape[1]
            cause = _TIED if key in wrapped_keys and not plan.is_shira else _SCATTERED if is_sparse else causes[name]
            writer.add_whole(name, after.read(key), cause)
        writer.write(draft, plan.wrapped, plan.whole)
        trace.try_adapter(draft)
        carried, left_out = after.other_files()
        for path in carried:  # with a config.json, Transformers would look for a whole model here
            name = after.relative(path)
            if name not in ("config.json", "adapter_config.json") and not name.endswith(".index.json"):
                (draft / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(path, draft / name)
        report.nbytes = sum(path.stat().st_size for path in draft.rglob("*") if path.is_file())
    report.notes += writer.truncation_notes() + _serving_notes(plan, [*copied, *in_place, *biases])
    report.notes += _limits([*in_place, *biases], len(wrapped_keys) < len(plan.wrapped), models.are_renamed)
    if left_out:
        report.notes.append(f"Not in the adapter: {', '.join(left_out)}.")
    return report
