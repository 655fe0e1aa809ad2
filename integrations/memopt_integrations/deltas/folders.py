"""From two models' files to a delta, and back."""

import math
from functools import partial
from pathlib import Path

from torch import Tensor

from memopt_integrations.deltas.checkpoint import Checkpoint
from memopt_integrations.deltas.delta_file import Delta, DeltaWriter, Record, dtype_name
from memopt_integrations.deltas.files import DeltaError, Outline, PathLike, staged, write_tensors
from memopt_integrations.deltas.forms import Change, digest, encode, patch_
from memopt_integrations.deltas.names import matcher
from memopt_integrations.deltas.pairs import HALVES, Pairs, are_comparable, trained_in
from memopt_integrations.deltas.rebuilding import rebuild, tuned_model
from memopt_integrations.deltas.report import NEW, REARRANGED, Report, cause_of_size
from memopt_integrations.deltas.tracking import changes_in


def _compare(record: Record, base: Checkpoint, source: str, new: Tensor, same_name: bool) -> tuple[Change, str] | None:
    """Encode the change from the base's tensor, and note that source in `record`. Return None if it is unrelated."""
    if not are_comparable(start := base.read(source), new):
        return None
    record.kept = [min(sizes) for sizes in zip(start.shape, new.shape, strict=True)]
    start = record.start(start, may_share=True)
    if half := trained_in(start, new):
        record.rounded_to, start = dtype_name(half), start.copy_(start.to(half))
    change = encode(start, new)
    cause = cause_of_size(start, new, change.form == "columns")
    if change.form == "whole" and not (same_name and base.shapes[source] == new.shape):
        is_resized = same_name and 2 * math.prod(record.kept) > new.numel()
        return (change, cause) if is_resized else None  # it needs no base, so none is checked
    record.source = source
    if not record.is_plausible(change.parts["values"].numel() if change.parts else 0):
        record.source = None
        return None
    halves = HALVES if new.is_floating_point() and new.element_size() > 2 else ()
    record.start_digests = {dtype_name(dtype): digest(start, dtype=dtype) for dtype in (new.dtype, *halves)}
    return change, cause


def diff(base: PathLike, tuned: PathLike, output: PathLike, *, trust_remote_code: bool = False) -> Report:
    """Write what a fine-tune changed as a delta file, and return a `Report`.

    Args:
        base, tuned: The model before and after training, each a folder or a name on the hub. The second may be a
            checkpoint that `save=changes` wrote.
        output: The file to write, which must not exist.
        trust_remote_code: Run the model's own code, if it has any and the model must be built.
    """
    report = Report(Path(output))
    with staged(output, is_folder=False) as draft:
        before, writer = Checkpoint(base), DeltaWriter(draft)
        after = tuned_model(before, tuned, draft.parent, trust_remote_code)
        pairs = Pairs(before, after, trust_remote_code)

        def add(name: str) -> None:
            new, source = after.read(name), pairs.sources.get(name)
            record = Record(after.file_of(name), dtype_name(new.dtype), list(new.shape), digest(new))
            compared = _compare(record, before, source, new, name in pairs.namesakes) if source else None
            change, cause = compared or (
                Change("whole", {"values": new}, differing=new.numel()),
                REARRANGED if name in pairs.rearranged else NEW,
            )
            report.causes[cause] += writer.add(name, record, change)
            report.forms[change.form] += 1
            report.model_bytes += new.nbytes
            report.weights += new.numel()
            report.changed_weights += change.differing

        for name in after.shapes:
            add(name)
        carried, left_out = after.other_files()
        writer.finish(
            before.name, before.config_text(), after.metadata, {after.relative(path): path for path in carried}
        )
        report.nbytes = draft.stat().st_size
    if left_out:
        report.notes.append(f"Not in the delta: {', '.join(left_out)}.")
    return report


def _subfolder(file: str) -> str:
    return file[: file.rfind("/") + 1]


def _rebuilt(base: Checkpoint, delta: Delta, origins: dict[str, str], subfolder: str, key: str) -> Tensor:
    if (name := subfolder + key) not in delta.records:
        raise delta.damaged(f"{key} is not in its own subfolder")
    record, change = delta.records[name], delta.change(name)
    if record.source is None:
        tensor = change.parts["values"]
    else:
        if not record.can_start_from(old := base.read(origins[name])):
            raise delta.wrong_base(base.name, f"its {origins[name]} has the shape {tuple(old.shape)}")
        if digest(start := record.start(old, may_share=True)) != record.start_digests[record.dtype_name]:
            raise delta.wrong_base(base.name, f"its {origins[name]}, in {dtype_name(old.dtype)}, has other values")
        tensor = patch_(start, change)
    if digest(tensor) != record.digest:
        raise delta.damaged(f"it does not give the tuned {name}")
    return tensor


def _write_tuned(before: Checkpoint, changes: Delta, folder: Path) -> None:
    find, origins = matcher(list(before.shapes)), {}
    outlines: dict[str, dict[str, Outline]] = {file: {} for file in changes.metadata}
    for name, record in changes.records.items():
        outlines[record.file][name.removeprefix(_subfolder(record.file))] = record.dtype, (*record.shape,)
        if record.source is not None:
            if (source := find(record.source)) is None:
                raise changes.wrong_base(before.name, f"it has no {record.source}")
            origins[name] = source
    for file in (*changes.files, *outlines):
        (folder / file).parent.mkdir(parents=True, exist_ok=True)
    for file in changes.files:
        with (folder / file).open("wb") as opened:
            opened.writelines(changes.unpack(f"file/{file}"))
    for file, metadata in changes.metadata.items():
        make = partial(_rebuilt, before, changes, origins, _subfolder(file))
        write_tensors(folder / file, outlines[file], make, metadata)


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
            rebuild(Checkpoint(base), of_run, draft, trust_remote_code)
        elif (changes := Delta(delta)).is_from_a_run:
            raise DeltaError(f"{delta} comes from a run's checkpoint. Give that checkpoint's whole folder.")
        else:
            _write_tuned(Checkpoint(base), changes, draft)
    return Path(output)
