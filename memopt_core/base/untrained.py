"""Which weights have never been trained: those that the base lacks, and zeros for a new input or layer."""

from collections.abc import Collection, Container, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from memopt_core.base.origin import has_values, pretrained_parts
from memopt_core.base.record import shapes_in_base
from memopt_core.distributed.shards import whole_values
from memopt_core.engine.roles import input_axes

_MOST_RUNS = 2  # of zero lines. Pruning scatters them
_MANY_MATRICES = 8
_SAMPLED_LINES = 4
_NEAR_ZERO = 1e-3  # no trained matrix has only smaller entries


class Untrained(NamedTuple):
    """The lines of a tensor that have never been trained, by their numbers along its inputs and its outputs."""

    columns: list[int]
    rows: list[int]
    is_whole: bool = False


def _zero_lines(values: Tensor, axis: int) -> list[int]:
    """Return where whole slices along this axis are zero, if they lie together. A sample spares reading the rest."""
    lines = values.movedim(axis, 0)
    if not len(found := (~lines[:, :_SAMPLED_LINES].flatten(1).any(1)).nonzero().flatten()):
        return []
    zeros: list[int] = found[~(lines if len(found) == len(lines) else lines[found]).flatten(1).any(1)].tolist()
    runs = sum(place == 0 or line != zeros[place - 1] + 1 for place, line in enumerate(zeros))
    return zeros if runs <= _MOST_RUNS else []


def _untrained(values: Tensor, former: Sequence[int], axis: int, padding: Container[object]) -> Untrained:
    """Zero rows that are in `padding` are meant to be so."""
    if values.dim() < 2:
        return Untrained([], [], tuple(former) != values.shape)
    if not values.numel() or not has_values(values):
        return Untrained([], [])
    if all(bool(torch.linalg.vector_norm(part, torch.inf) < _NEAR_ZERO) for part in (values[0], values)):
        return Untrained([], [], True)
    across = values.dim() - axis - 1 if values.dim() == 2 else int(not axis)
    columns = sorted({*_zero_lines(values, axis), *range(former[axis], values.shape[axis])})
    zero_rows = (row for row in _zero_lines(values, across) if row not in padding)
    rows = sorted({*zero_rows, *range(former[across], values.shape[across])})
    return Untrained(columns, rows)


@torch.no_grad()
def untrained_weights(model: nn.Module, params: Collection[Tensor]) -> dict[Tensor, Untrained]:
    """Return what is untrained in these parameters, if anything. Under FSDP2, every rank must call this."""
    if not params:
        return {}
    shapes, axes = shapes_in_base(model), input_axes(model)
    pretrained = {param for part in pretrained_parts(model).values() for param in part.parameters()}
    padding = {  # a pretrained table may be padded to a round size. Its files tell which rows were added
        table.weight: range(len(table.weight)) if table.weight in pretrained else [table.padding_idx]
        for table in model.modules()
        if isinstance(table, nn.Embedding | nn.EmbeddingBag)
    }
    found = {}
    for param in model.parameters():
        former = shapes.get(param, param.shape)
        values = whole_values(param) if param.dim() > 1 and former is not None else param
        found[param] = (
            Untrained([], [], True)
            if former is None
            else _untrained(values, former, axes[param], padding.get(param, ()))
        )
    zeros = [each.is_whole and param not in shapes for param, each in found.items() if param.dim() > 1]
    if len(zeros) >= _MANY_MATRICES and all(zeros):  # memory that awaits its weights
        return {}
    return {param: each for param, each in found.items() if param in params and any(each)}
