"""What was written, and why it is as large as it is."""

from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

from torch import Tensor

from memopt_core.binding import format_bytes
from memopt_integrations.deltas.forms import bits

_LARGE = 0.08  # of the model
_SAMPLE = 1 << 16

NEW = "tensors that the base lacks, or has in another shape"
_DECAY = (
    "weight decay, which shrank weights that were not trained. Set weight_decay=0, or NanoAdam's "
    "decay_selected_only=true"
)
_DENSE = "tensors in which nearly every weight changed: they were trained densely, or come from another base"
_SELECTIONS = (
    "many selections, or a high density: each selection adds its weights. Lower the density or the rank, "
    "or lengthen mask_interval or interval if the method moves its selection"
)
_FEW = "the few weights that changed in the other tensors"


def cause_of_size(old: Tensor, new: Tensor) -> str:
    """Guess from a sample why a change is large. Training moves weights both ways, and decay only towards zero."""
    stride = (old.numel() // _SAMPLE) | 1
    old, new = old.reshape(-1)[::stride], new.reshape(-1)[::stride]
    changed = bits(old) != bits(new)
    share, ratios = changed.float().mean(), new.float()[changed] / old.float()[changed]
    if share > 0.02 and len(ratios) >= 100 and ((ratios > 0.5) & (ratios < 1)).float().mean() > 0.75:
        return _DECAY
    return _DENSE if share > 0.9 else _SELECTIONS if share > 0.02 else _FEW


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
