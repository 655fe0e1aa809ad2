"""From two models' files to a delta, and back."""

import math
from functools import partial
from pathlib import Path

from torch import Tensor

from memopt_integrations.deltas.checkpoint import Checkpoint
from memopt_integrations.deltas.delta_file import Delta, DeltaWriter, Record, dtype_name
from memopt_integrations.deltas.files import PathLike, staged, write_tensors
from memopt_integrations.deltas.forms import Change, digest, encode, patch_
from memopt_integrations.deltas.names import matcher
from memopt_integrations.deltas.pairs import HALVES, are_comparable, sources, trained_in
from memopt_integrations.deltas.report import NEW, Report, cause_of_size


def _compare(record: Record, base: Checkpoint, source: str, new: Tensor, same_name: bool) -> tuple[Change, str] | None:
    """Encode the change from the base's tensor, and note that source in `record`. Return None if it is unrelated."""
    if not are_comparable(start := base.read(source), new):
        return None
    record.kept = [min(sizes) for sizes in zip(start.shape, new.shape, strict=True)]
    start = record.start(start, may_share=True)
    if half := trained_in(start, new):
        record.rounded_to, start = dtype_name(half), start.copy_(start.to(half))
    change, cause = encode(start, new), cause_of_size(start, new)
    if change.form == "whole" and not (same_name and base.shapes[source] == new.shape):
        is_resized = same_name and 2 * math.prod(record.kept) > new.numel()
        return (change, cause) if is_resized else None  # it needs no base, so none is checked
    halves = HALVES if new.is_floating_point() and new.element_size() > 2 else ()
    record.source = source
    record.start_digests = {dtype_name(dtype): digest(start, dtype=dtype) for dtype in (new.dtype, *halves)}
    return change, cause


def diff(base: PathLike, tuned: PathLike, output: PathLike) -> Report:
    """Write what a fine-tune changed as a delta file, and return a `Report`.

    Args:
        base, tuned: The model before and after training, each a folder or a name on the hub.
        output: The file to write, which must not exist.
    """
    report = Report(Path(output))
    with staged(output, is_folder=False) as draft:
        before, after, writer = Checkpoint(base), Checkpoint(tuned), DeltaWriter(draft)
        origins, find_in_base = sources(before, after), matcher(list(before.shapes))

        def add(name: str) -> None:
            new, source = after.read(name), origins.get(name)
            record = Record(after.file_of(name), dtype_name(new.dtype), list(new.shape), digest(new))
            compared = _compare(record, before, source, new, find_in_base(name) is not None) if source else None
            change, cause = compared or (Change("whole", {"values": new}, differing=new.numel()), NEW)
            report.causes[cause] += writer.add(name, record, change)
            report.forms[change.form] += 1
            report.model_bytes += new.nbytes
            report.weights += new.numel()
            report.changed_weights += change.differing

        for name in after.shapes:
            add(name)
        carried, left_out = after.other_files()
        writer.finish(before.name, before.config_text(), after.metadata, carried)
        report.nbytes = draft.stat().st_size
    if left_out:
        report.notes.append(f"Not in the delta: {', '.join(left_out)}.")
    return report


def _rebuilt(base: Checkpoint, delta: Delta, origins: dict[str, str], name: str) -> Tensor:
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


def apply(base: PathLike, delta: PathLike, output: PathLike) -> Path:
    """Rebuild the tuned model's files from its base and a delta, and return their folder.

    Args:
        base: A folder or a name on the hub.
        delta: The file that `diff` wrote.
        output: The folder to write, which must be new or empty.
    """
    with staged(output, is_folder=True) as draft:
        changes, before = Delta(delta), Checkpoint(base)
        find, origins = matcher(list(before.shapes)), {}
        for name, record in changes.records.items():
            if record.source is not None:
                if (source := find(record.source)) is None:
                    raise changes.wrong_base(before.name, f"it has no {record.source}")
                origins[name] = source
        for file in changes.files:
            (draft / file).write_bytes(changes.unpacked(f"file/{file}"))
        for file, metadata in changes.metadata.items():
            outlines = {
                name: (each.dtype, (*each.shape,)) for name, each in changes.records.items() if each.file == file
            }
            write_tensors(draft / file, outlines, partial(_rebuilt, before, changes, origins), metadata)
    return Path(output)
