"""Writing a tuned model's files from its base and what was saved: a delta, a run's changes, or an adapter."""

from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers.pytorch_utils import Conv1D

from memopt_core.binding import Adapter
from memopt_integrations.base.checksum import digest
from memopt_integrations.base.config import read_config
from memopt_integrations.base.files import ModelFiles
from memopt_integrations.base.model import load_base, suppress_logs, tensors_of
from memopt_integrations.base.names import matcher
from memopt_integrations.base.tensor_files import DeltaError, Outline, PathLike, staged, write_tensors
from memopt_integrations.deltas.delta_file import Delta, changes_in
from memopt_integrations.deltas.tracking import ChangeTracker


def _subfolder(file: str) -> str:
    return file[: file.rfind("/") + 1]


def _rebuilt(base: ModelFiles, delta: Delta, origins: dict[str, str], subfolder: str, key: str) -> Tensor:
    if (name := subfolder + key) not in delta.records:
        raise delta.damaged(f"{key} is not in its own subfolder")
    if (record := delta.records[name]).source is None:
        tensor = delta.change(name).parts["values"]
    else:
        tensor = delta.patched(name, base.read(origins[name]), base.name, record.dtype)
    if digest(tensor) != record.digest:
        raise delta.damaged(f"it does not give the tuned {name}")
    return tensor


def _write_from_delta(base: ModelFiles, delta: Delta, folder: Path) -> None:
    find, origins = matcher(list(base.shapes)), {}
    outlines: dict[str, dict[str, Outline]] = {file: {} for file in delta.metadata}
    for name, record in delta.records.items():
        outlines[record.file][name.removeprefix(_subfolder(record.file))] = record.dtype, (*record.shape,)
        if record.source is not None:
            if (source := find(record.source)) is None:
                raise delta.wrong_base(base.name, f"it has no {record.source}")
            origins[name] = source
    for file in (*delta.files, *outlines):
        (folder / file).parent.mkdir(parents=True, exist_ok=True)
    for file in delta.files:
        with (folder / file).open("wb") as opened:
            opened.writelines(delta.unpack(f"file/{file}"))
    for file, metadata in delta.metadata.items():
        make = partial(_rebuilt, base, delta, origins, _subfolder(file))
        write_tensors(folder / file, outlines[file], make, metadata)


def _with_changes(base: ModelFiles, delta: Delta, config: Any, dtype: torch.dtype, trust_remote_code: bool) -> Any:
    model, _ = load_base(base, config, dtype, trust_remote_code)
    for name, tensor in tensors_of(model).items():
        if name in delta.records:
            tensor.data = tensor.data.to(delta.records[name].dtype)
    ChangeTracker(model).load(delta.path)
    return model


def _write_from_run(base: ModelFiles, delta: Delta, output: Path, trust_remote_code: bool) -> None:
    """Write the model of a run's checkpoint. It is loaded whole, since only Transformers knows how to save it."""
    if not ((run := delta.path.parent) / "config.json").is_file():
        raise DeltaError(
            f"{run} has no config.json, so its model is none of Transformers'. Build the model as for "
            "training, and call memopt_integrations.deltas.load_changes(model, checkpoint)."
        )
    config = read_config(str(run), trust_remote_code)
    trained_in = max(delta.records.values(), key=lambda record: torch.Size(record.shape).numel()).dtype
    try:
        model = _with_changes(base, delta, config, config.dtype or trained_in, trust_remote_code)
    except DeltaError:
        if config.dtype in (None, trained_in):
            raise
        model = _with_changes(base, delta, config, trained_in, trust_remote_code)  # it was cast after it was loaded
    with suppress_logs():
        model.save_pretrained(output)
    base.copy_side_files(run, output)


def tuned_files(base: ModelFiles, tuned: PathLike, scratch: Path, trust_remote_code: bool) -> ModelFiles:
    """Open a tuned model, after rebuilding it in `scratch` if it is a run's changes."""
    if (changes := changes_in(tuned)) is None:
        return ModelFiles(tuned)
    _write_from_run(base, changes, scratch / "tuned", trust_remote_code)
    return ModelFiles(scratch / "tuned")


def apply(base: PathLike, delta: PathLike, output: PathLike, *, trust_remote_code: bool = False) -> Path:
    """Rebuild the tuned model's files from its base and a delta, and return their folder.

    Args:
        base: A folder or a name on the hub.
        delta: The file that `diff` wrote, or a checkpoint that `save=changes` wrote.
        output: The folder to write, which must be new or empty.
        trust_remote_code: For such a checkpoint, run the model's own code, if it has any.
    """
    with staged(output, is_folder=True) as draft:
        if (of_run := changes_in(delta)) is not None:
            _write_from_run(ModelFiles(base), of_run, draft, trust_remote_code)
        elif (changes := Delta(delta)).is_from_a_run:
            raise DeltaError(f"{delta} comes from a run's checkpoint. Give that checkpoint's whole folder.")
        else:
            _write_from_delta(ModelFiles(base), changes, draft)
    return Path(output)


def _tuned_config(adapter: Adapter, base: Any) -> Any:
    """Return the trained model's configuration, which may have other labels or tokens, with the base's dtype."""
    if adapter.config is None or adapter.config.get("model_type") != base.model_type:
        raise adapter.refusal(f"it was not trained on a {base.model_type} model")
    settings = {key: value for key, value in adapter.config.items() if key != "quantization_config"}
    settings.pop("use_cache", None)  # training turns it off
    return type(base).from_dict(settings | {"dtype": base.dtype})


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
        changes, before = Adapter(Path(adapter).expanduser()), ModelFiles(base)
        if getattr(config := read_config(str(before.folder), trust_remote_code), "quantization_config", None):
            raise DeltaError(
                f"{before.name} is quantised, and rounding would lose most of the change. Give the unquantised "
                "checkpoint that it was made from."
            )
        model, new = load_base(before, _tuned_config(changes, config), config.dtype or "auto", trust_remote_code)
        if absent := new - changes.whole.keys():
            raise changes.refusal(f"{before.name} has no {min(absent)} of the trained model's shape")
        for key, tensor in changes.check_fits(model).items():
            tensor.copy_(changes.whole[key])
        for name, (columns, _) in changes.changes.items():
            layer = model.get_submodule(name)
            weight = layer.weight.T if isinstance(layer, Conv1D) else layer.weight
            weight[:, columns] = changes.merged(name, weight)
        model.save_pretrained(draft)
        before.copy_side_files(Path(changes.folder), draft)
    return Path(output)
