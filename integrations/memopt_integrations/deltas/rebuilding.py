"""Writing a tuned model's files from its base and a delta."""

from functools import partial
from pathlib import Path

from torch import Tensor

from memopt_core.binding import DeltaError, digest
from memopt_integrations.base.files import ModelFiles
from memopt_integrations.base.names import matcher
from memopt_integrations.base.tensor_files import Outline, PathLike, staged, write_tensors
from memopt_integrations.deltas.delta_file import Delta, changes_in
from memopt_integrations.deltas.merging import write_changed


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


def base_and_tuned(
    base: PathLike, tuned: PathLike, scratch: Path, trust_remote_code: bool
) -> tuple[ModelFiles, ModelFiles]:
    """Open both models. The tuned one is first rebuilt in `scratch`, if it is a run's changes."""
    if (changes := changes_in(tuned)) is None:
        return ModelFiles(base), ModelFiles(tuned)
    return write_changed(base, changes, scratch / "tuned", trust_remote_code), ModelFiles(scratch / "tuned")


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
            write_changed(base, of_run, draft, trust_remote_code)
        elif (changes := Delta(delta)).is_from_a_run:
            raise DeltaError(f"{delta} comes from a run's checkpoint. Give that checkpoint's whole folder.")
        else:
            _write_from_delta(ModelFiles(base), changes, draft)
    return Path(output)
