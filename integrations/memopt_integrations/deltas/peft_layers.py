"""A layer's change as peft's LoRA or SHiRA holds it."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import pad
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

    def lora_bytes(self, rank: int) -> int:
        return 4 * rank * sum(self.shape)

    @property
    def shira_rank(self) -> int:
        return -(-self.differing // sum(self.shape))

    def shira_bytes(self, rank: int) -> int:
        return _SHIRA_ENTRY_BYTES * rank * sum(self.shape)


class Factors(NamedTuple):
    """A change as LoRA's two matrices, by their names."""

    picking: dict[str, Tensor]
    values: dict[str, Tensor]
    kept: float  # the sum of the squares of their product
    total: float  # and that of the change


def _leading_directions(matrix: Tensor, count: int) -> Tensor:
    """Return the leading right singular vectors, as rows. The smaller Gram matrix gives them far sooner than an SVD."""
    is_tall = len(matrix) >= matrix.shape[1]
    vectors = torch.linalg.eigh((matrix.T @ matrix if is_tall else matrix @ matrix.T).double())[1][:, -count:]
    vectors = vectors.to(matrix.dtype)
    directions: Tensor = (vectors if is_tall else torch.linalg.qr(matrix.T @ vectors)[0]).T
    return directions


def lora_factors(layer: nn.Module, change: Tensor, rank: int) -> Factors:
    """Factor a change into a one-hot matrix that picks its columns (or rows, if fewer) and one with their values.

    If there are more than `rank`, the factors are those of its truncated SVD. If fewer, they are padded with zeros.
    """
    change = change if type(layer) is nn.Linear else change.T  # outputs by inputs
    changed = change != 0
    rows, columns = lines_with(changed, 0), lines_with(changed, 1)
    by_rows = len(rows) < len(columns)
    change, picked = (change.T, rows) if by_rows else (change, columns)
    values, picking = change[:, picked], change.new_zeros(rank, change.shape[1])
    total = float(values.square().sum())
    if len(picked) > rank:
        picking[:, picked] = directions = _leading_directions(values, rank)
        values = values @ directions.T
    else:
        picking.scatter_(1, picked[:, None], 1)
        values = pad(values, (0, rank - len(picked)))
    first, second = (
        f"lora_embedding_{side}" if type(layer) is nn.Embedding else f"lora_{side}.weight" for side in "AB"
    )
    sides = ({second: picking.T}, {first: values.T}) if by_rows else ({first: picking}, {second: values})
    return Factors(*sides, float(values.square().sum()) if len(picked) > rank else total, total)


def lora_config(rank: int, has_conv1d: bool, has_biases: bool) -> dict[str, Any]:
    """Return peft's LoRA settings. Readers agree on the scale only where all layers have one rank and one alpha."""
    return {
        "peft_type": "LORA",
        "r": rank,
        "lora_alpha": rank,
        "rank_pattern": {},
        "alpha_pattern": {},
        "fan_in_fan_out": has_conv1d,
        "bias": "lora_only" if has_biases else "none",
    }


def shira_tensors(change: Tensor, rank: int) -> dict[str, Tensor]:
    """Return a change's SHiRA values and indices, padded with zeros to peft's `rank · (rows + columns)` entries."""
    indices = change.nonzero().T
    padding = (0, rank * sum(change.shape) - indices.shape[1])
    values = change[indices[0], indices[1]]
    return {"shira_weight": pad(values, padding), "shira_indices": pad(indices.int(), padding)}
