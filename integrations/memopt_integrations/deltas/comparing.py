"""Comparing a tuned model's files with its base's: the delta, and a report on why it is as large as it is."""

import math
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

from torch import Tensor
from torch.nn import functional

from memopt_core.binding import digest, format_bytes
from memopt_integrations.base.files import ModelFiles
from memopt_integrations.base.names import Pairs
from memopt_integrations.base.tensor_files import PathLike, staged
from memopt_integrations.deltas.delta_file import DeltaWriter, Record, dtype_name
from memopt_integrations.deltas.forms import HALVES, Change, bits, encode, start_of
from memopt_integrations.deltas.rebuilding import base_and_tuned

_LARGE = 0.08  # of the model
_SAMPLE = 1 << 16

NEW = "tensors that the base lacks, or has in another shape"
_REARRANGED = (
    "tensors that Transformers fuses and renames as it loads them, and that only one of the two was saved with. Save "
    "the tuned model with save_pretrained() and its default save_original_format"
)
_UNRELATED = "tensors that do not resemble the base's. Check that it is the one that was trained"
_DECAY = (
    "weights of which over three in four shrank, as under weight decay. Set weight_decay=0, or NanoAdam's "
    "decay_selected_only=true"
)
_DENSE = "tensors in which nearly every weight changed, as in dense training"
_COLUMNS = "whole columns. Their number follows density or rank, and with column_adam it grows at every interval"
_SCATTERED = (
    "tensors in which over 2% of the weights changed here and there. With NanoAdam that takes many selections or a "
    "high k_init, so lengthen mask_interval; small dense updates in half precision look the same"
)
_FEW = "the few weights that changed in the other tensors"


def cause_of_size(old: Tensor, new: Tensor, by_columns: bool) -> str:
    """Tell from a sample what caused a change. Training moves weights both ways, and decay only towards zero."""
    stride = (old.numel() // _SAMPLE) | 1
    old, new = old.reshape(-1)[::stride], new.reshape(-1)[::stride]
    changed = bits(old) != bits(new)
    share, before, after = changed.float().mean(), old.float()[changed], new.float()[changed]
    is_telling, ratios = share > 0.02 and len(before) >= 100, after / before
    if is_telling and share > 0.9 and before.any() and functional.cosine_similarity(before, after, 0).abs() < 0.3:
        return _UNRELATED
    if is_telling and ((ratios > 0.5) & (ratios < 1)).float().mean() > 0.75:
        return _DECAY
    return _DENSE if share > 0.9 else _COLUMNS if by_columns else _SCATTERED if share > 0.02 else _FEW


@dataclass
class Report:
    """The sizes and notes of what `diff` or `export_peft` wrote. `str()` gives the command's output."""

    output: Path
    nbytes: int = 0
    model_bytes: int = 0
    weights: int = 0
    changed_weights: int = 0
    forms: Counter[str] = field(default_factory=Counter)  # how many tensors took each
    causes: Counter[str] = field(default_factory=Counter)  # the bytes that each accounts for
    notes: list[str] = field(default_factory=list)

    def count(self, tensor: Tensor, changed: int) -> None:
        self.model_bytes += tensor.nbytes
        self.weights += tensor.numel()
        self.changed_weights += changed

    def __str__(self) -> str:
        share = self.nbytes / max(1, self.model_bytes)
        lines = [
            f"Wrote {self.output}: {format_bytes(self.nbytes)}, {share:.2%} of the model's "
            f"{format_bytes(self.model_bytes)}.",
            f"{self.changed_weights / max(1, self.weights):.2%} of the weights changed. Tensors: "
            + ", ".join(f"{count} {form}" for form, count in self.forms.most_common())
            + ".",
        ]
        causes = [(cause, size) for cause, size in self.causes.most_common() if size > 0.1 * self.nbytes]
        if share > _LARGE and causes:
            lines += ["Why it is large:", *(f"  {format_bytes(size)} for {cause}." for cause, size in causes)]
        return "\n".join([*lines, *self.notes])


def _compare(record: Record, base: ModelFiles, source: str, new: Tensor, same_name: bool) -> tuple[Change, str] | None:
    """Encode the change from the base's tensor, and note that source in `record`. Return None if it is unrelated."""
    start, half = start_of(base.read(source), new)
    if start is None:
        return None
    record.kept = list(map(min, base.shapes[source], new.shape))
    record.rounded_to = dtype_name(half) if half else None
    change = encode(bits(start) != bits(new), new)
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
        before, after = base_and_tuned(base, tuned, draft.parent, trust_remote_code)
        writer = DeltaWriter(draft)
        pairs = Pairs(before, after, trust_remote_code)

        def add(name: str) -> None:
            new, source = after.read(name), pairs.sources.get(name)
            record = Record(after.file_of(name), dtype_name(new.dtype), list(new.shape), digest(new))
            compared = _compare(record, before, source, new, name in pairs.namesakes) if source else None
            whole = Change("whole", {"values": new}, differing=new.numel())
            change, cause = compared or (whole, _REARRANGED if name in pairs.rearranged else NEW)
            report.causes[cause] += writer.add(name, record, change)
            report.forms[change.form] += 1
            report.count(new, change.differing)

        for name in after.shapes:
            add(name)
        carried, left_out = after.other_files()
        config = path.read_text("utf-8", "replace") if (path := before.folder / "config.json").is_file() else None
        writer.finish(before.name, config, after.metadata, {after.relative(each): each for each in carried})
        report.nbytes = draft.stat().st_size
    if left_out:
        report.notes.append(f"Not in the delta: {', '.join(left_out)}.")
    return report
