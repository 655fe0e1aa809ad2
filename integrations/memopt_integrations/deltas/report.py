"""What was written, and why it is as large as it is."""

from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

from torch import Tensor
from torch.nn import functional

from memopt_core.binding import format_bytes
from memopt_integrations.deltas.forms import bits

_LARGE = 0.08  # of the model
_SAMPLE = 1 << 16

NEW = "tensors that the base lacks, or has in another shape"
REARRANGED = (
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
    """Say what a sample shows of a change. Training moves weights both ways, and decay only towards zero."""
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
