"""A layer's change as peft's LoRA or SHiRA holds it."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from memopt_integrations.deltas.forms import lines_with

# A subclass may scale or shift what it computes, which peft's wrapper would miss.
ADAPTABLE = (nn.Linear, nn.Embedding, Conv1D)
_SHIRA_ENTRY_BYTES = 12  # a value, a row and a column


class Extent(NamedTuple):
    """How much of a matrix changed."""

    shape: tuple[int, ...]
    nbytes: int
    differing: int
    rank: int

    @classmethod
    def of(cls, changed: Tensor, nbytes: int) -> "Extent":
        rank = min(len(lines_with(changed, dim)) for dim in (0, 1))
        return cls(tuple(changed.shape), nbytes, int(changed.count_nonzero()), max(1, rank))

    @property
    def lora_bytes(self) -> int:
        return 4 * self.rank * sum(self.shape)

    @property
    def shira_rank(self) -> int:
        return -(-self.differing // sum(self.shape))

    def shira_bytes(self, rank: int) -> int:
        return _SHIRA_ENTRY_BYTES * rank * sum(self.shape)


def lora_tensors(layer: nn.Module, change: Tensor) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """Factor a change into a one-hot matrix that picks its columns (or rows, if fewer) and one with their values."""
    change = change if type(layer) is nn.Linear else change.T  # outputs by inputs
    changed = change != 0
    rows, columns = lines_with(changed, 0), lines_with(changed, 1)
    by_rows = len(rows) < len(columns)
    change, picked = (change.T, rows) if by_rows else (change, columns)
    picked = picked if len(picked) else picked.new_zeros(1)
    one_hot, values = change.new_zeros(len(picked), change.shape[1]).scatter_(1, picked[:, None], 1), change[:, picked]
    first, second = (
        f"lora_embedding_{side}" if type(layer) is nn.Embedding else f"lora_{side}.weight" for side in "AB"
    )
    return ({second: one_hot.T}, {first: values.T}) if by_rows else ({first: one_hot}, {second: values})


def lora_config(ranks: dict[str, int], has_conv1d: bool, has_biases: bool) -> dict[str, Any]:
    """Return peft's LoRA settings. Alpha equals the rank, per layer and overall, so the scale is 1 either way."""
    most = max(ranks.values())
    pattern = {f"^{name}": rank for name, rank in ranks.items() if rank != most}
    return {
        "peft_type": "LORA",
        "r": most,
        "lora_alpha": most,
        "rank_pattern": pattern,
        "alpha_pattern": pattern,
        "fan_in_fan_out": has_conv1d,
        "bias": "lora_only" if has_biases else "none",
    }


def shira_tensors(change: Tensor, rank: int) -> dict[str, Tensor]:
    """Return a change's SHiRA values and indices, padded with zeros to peft's `rank · (rows + columns)` entries."""
    indices = change.nonzero().T
    padding = (0, rank * sum(change.shape) - indices.shape[1])
    values = change[indices[0], indices[1]]
    pad = torch.nn.functional.pad
    return {"shira_weight": pad(values, padding), "shira_indices": pad(indices.int(), padding)}
