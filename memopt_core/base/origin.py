"""Where a pretrained model came from, and which of its tensors are new.

A model keeps its name, but neither its revision nor its subfolder. So its files are those of that name whose
samples are nearest to its own. Where none is found, Transformers' marks on the tensors that it loaded must do.
"""

import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from memopt_core.base.files import DeltaError, weight_files
from memopt_core.base.names import SavedTensors, names_by_tensor, tensors_of
from memopt_core.distributed.shards import local, whole_values
from memopt_core.engine.roles import HEAD_ROLES, roles_in

LOADED_WITH = "memopt_loaded_with"  # on a model: the `cache_dir` and `subfolder`, if an integration saw them
LOADED = "_is_hf_initialized"  # Transformers' mark on a tensor that it has loaded
SAMPLED_ROWS = 32

_SAMPLED_COLUMNS = 4096


class Origin(NamedTuple):
    name: str  # a folder, or a name on the hub
    revision: str | None = None
    subfolder: str | None = None  # None if the files were not found
    folder: str | None = None  # where they lay


class Provenance(NamedTuple):
    """What the base has in one tensor's place."""

    shape: tuple[int, ...] | None  # None if it has nothing there, or nothing that is known
    read: Callable[[], Tensor] | None = None  # None if its files are unknown; then the tensor itself stands for it
    is_new: bool = False  # whether the tensor has never been trained


def _name_of(module: nn.Module) -> str:
    own = vars(module)  # a wrapper would pass the question on
    return str(own.get("name_or_path") or own.get("_internal_dict", {}).get("_name_or_path") or "")


def pretrained_parts(model: nn.Module) -> dict[str, nn.Module]:
    """Return the outermost modules that Transformers or diffusers loaded, by the prefix of their tensors' names."""
    found: dict[str, nn.Module] = {}
    for path, module in model.named_modules():
        prefix = f"{path}.".lstrip(".").replace("_orig_mod.", "")
        if _name_of(module) and not prefix.startswith(tuple(found)):
            found[prefix] = module
    return found


def open_base(model: nn.Module, folder: Path) -> SavedTensors:
    return SavedTensors(folder, model, getattr(model, "_weight_conversions", None) or ())


def _candidates(model: nn.Module) -> Iterator[Origin]:
    name, given = _name_of(model), getattr(model, LOADED_WITH, {})
    roots: dict[Path, str | None] = {Path(name): None}
    if not Path(name).is_dir():
        cache = given.get("cache_dir") or getattr(sys.modules.get("huggingface_hub.constants"), "HF_HUB_CACHE", "")
        snapshots = Path(cache, f"models--{name.replace('/', '--')}").expanduser().glob("snapshots/*")
        roots = {path: path.name for path in sorted(snapshots, key=lambda path: -path.stat().st_mtime)}
    for root, revision in roots.items():
        folders = (
            [root / (given["subfolder"] or "")] if given else [root, *sorted([*root.glob("*/"), *root.glob("*/*/")])]
        )
        for folder in folders:
            yield Origin(name, revision, "/".join(folder.relative_to(root).parts), str(folder.resolve()))


def _sample(tensor: Tensor) -> Tensor:
    corner = (*[slice(SAMPLED_ROWS)] * (tensor.dim() - 1), slice(_SAMPLED_COLUMNS))
    return tensor.detach()[corner].to("cpu", torch.float32, copy=True)


def has_values(tensor: Tensor) -> bool:
    is_plain = type(local(tensor)) in (Tensor, nn.Parameter) and not tensor.is_meta
    return is_plain and tensor.is_floating_point() and tensor.itemsize > 1 and tensor.dim() > 0


def _distance(sample: Tensor, saved: Tensor) -> float:
    """Return 0 for equal tensors and about 1 for unrelated ones, over the entries that both have."""
    common = tuple(map(slice, map(min, sample.shape, saved.shape)))
    own, other = sample[common], saved[common].float()
    return float(((own - other).square().sum() / (own.square().sum() + other.square().sum())).nan_to_num(0))


class _Match:
    """One folder of weights, and how far each of a model's samples is from its own."""

    def __init__(self, model: nn.Module, origin: Origin, samples: Mapping[str, Tensor]) -> None:
        self.origin, self.saved = origin, open_base(model, Path(str(origin.folder)))
        peeked = ((name, self.saved.peek(name)) for name in samples)
        self._own = samples
        self._theirs = {
            name: each
            for name, each in peeked
            if each is not None and each.dim() == samples[name].dim() and has_values(each)
        }
        self._distances = {name: _distance(samples[name], each) for name, each in self._theirs.items()}
        matrices = [distance for name, distance in self._distances.items() if samples[name].dim() > 1]
        # A model that was only built from this configuration has the name too.
        self.is_plausible = bool(matrices) and sum(distance < 0.5 for distance in matrices) >= len(matrices) / 2
        self.is_exact = self.is_plausible and not any(self._distances.values())
        self.distance = sum(self._distances.values()) + len(samples.keys() - self._distances.keys())

    def is_unrelated(self, name: str) -> bool:
        """Whether a matrix resembles none in the files. Where layers were removed or added, it has changed its name."""
        if self._distances.get(name, 0) < 0.5 or self._own[name].dim() < 2:
            return False
        alike = (each for each in self._theirs.values() if each.shape == self._theirs[name].shape)
        return not any(_distance(self._own[name], each) < 0.5 for each in alike)


def _find_files(model: nn.Module, samples: Mapping[str, Tensor]) -> _Match | None:
    best = None
    for origin in _candidates(model) if samples else ():
        with suppress(DeltaError, OSError):  # files that the model cannot have been loaded from, or not safely
            if weight_files(Path(str(origin.folder))) and (match := _Match(model, origin, samples)).is_plausible:
                best = match if best is None or match.distance < best.distance else best
                if match.is_exact:
                    break
    return best


def _vocabulary_sizes(model: Any) -> tuple[int | None, int | None]:
    """Return the number of tokens now and, if that is known, before any `resize_token_embeddings()`.

    That method leaves the new size on the model that it is called on, and the old one on any inner model.
    """
    if (now := vars(model).get("vocab_size")) is None:
        return None, None
    inner = (vars(each).get("vocab_size") for each in [*model.modules()][1:] if hasattr(each, "base_model_prefix"))
    return now, next(filter(None, inner), None)


def _by_marks(model: nn.Module, tensors: Mapping[Tensor, list[str]]) -> dict[str, Provenance]:
    """Trace the tensors without their files. If Transformers has marked none, only heads can be told from the rest."""
    has_marks, (tokens, former) = any(hasattr(tensor, LOADED) for tensor in tensors), _vocabulary_sizes(model)
    heads, found = {name for name, role in roles_in(model).items() if role in HEAD_ROLES}, {}
    for tensor, (name, *_) in tensors.items():
        if _name_of(model) and tokens != former and tokens in tensor.shape[:2]:
            found[name] = Provenance(None if former is None or len(tensor) != tokens else (former, *tensor.shape[1:]))
        elif not hasattr(tensor, LOADED) and has_marks and isinstance(tensor, nn.Parameter):
            found[name] = Provenance(None, is_new=bool(_name_of(model)) and has_values(tensor))
        else:
            found[name] = Provenance(None if name in heads and not has_marks else tuple(tensor.shape))
    return found


def _trace(model: nn.Module, quantised: Mapping[str, Tensor]) -> tuple[Origin, dict[str, Provenance]]:
    tensors = tensors_of(model)
    tied = names_by_tensor(tensors)
    samples = {name: _sample(whole_values(each)) for name, each in tensors.items() if has_values(each)}
    if (match := _find_files(model, samples | {name: _sample(rows) for name, rows in quantised.items()})) is None:
        return Origin(_name_of(model)), _by_marks(model, tied)
    found = {
        name: Provenance(shape, partial(match.saved.read, name), match.is_unrelated(name))
        for name, shape in match.saved.shapes.items()
    }
    for tensor, names in tied.items():
        if found.keys().isdisjoint(
            names
        ):  # a mark says that it was loaded all the same, in a way that we cannot follow
            is_new = not hasattr(tensor, LOADED) and has_values(tensor) and isinstance(tensor, nn.Parameter)
            found[names[0]] = Provenance(tuple(tensor.shape) if hasattr(tensor, LOADED) else None, is_new=is_new)
    return match.origin, found


def trace(model: nn.Module, quantised: Mapping[str, Tensor]) -> tuple[dict[str, Origin], dict[str, Provenance]]:
    """Return the origin of each pretrained part, and what the base has for each of the model's tensors.

    `quantised` has the first rows of each quantised weight. Under FSDP2, every rank must call this.
    """
    tensors, parts = tensors_of(model), pretrained_parts(model)
    origins, found = {}, {} if parts else _by_marks(model, names_by_tensor(tensors))
    for prefix, part in parts.items():
        own = {name.removeprefix(prefix): rows for name, rows in quantised.items() if name.startswith(prefix)}
        origins[prefix], traced = _trace(part, own)
        found |= {prefix + name: each for name, each in traced.items()}
    pretrained = (
        *parts,
        *(f"{name}." for name, each in model.named_modules() if hasattr(each, "pretrained_cfg")),
    )  # timm's
    seen = {tensor for name, tensor in tensors.items() if name in found}
    for name, tensor in tensors.items() if parts else ():  # the user's own layers around them
        if not name.startswith(pretrained) and isinstance(tensor, nn.Parameter):
            found[name] = Provenance(None, is_new=has_values(tensor) and tensor not in seen)
            seen.add(tensor)
    # A new layer's bias may look like the base's, since both may be zero.
    layers = {name.rpartition(".")[0] for name, each in found.items() if each.is_new and tensors[name].dim() > 1}
    biases = {name: Provenance(None, is_new=True) for layer in layers if (name := f"{layer}.bias") in tensors}
    return origins, dict.fromkeys(tensors, Provenance(None)) | found | biases
