"""Which weights an optimizer is about to change, for a checkpoint that holds only those. Shards count as one tensor."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from memopt_core._overrides import Original, Overrides
from memopt_core.distributed.shards import joined
from memopt_core.gradients.block_entries import BlockEntries
from memopt_core.gradients.columns import Columns, ColumnsAndRows
from memopt_core.gradients.hooks import RemovableHandle
from memopt_core.gradients.selected import is_narrowed
from memopt_core.gradients.selection import Selection
from memopt_core.optimizers.columns.layout import axis_of
from memopt_core.options import OptionError
from memopt_core.state.member import Member, Members


def _marks(member: Member[Any], selection: Selection | None) -> Tensor:
    param = member.param
    if isinstance(selection, Columns) and param.dim():
        axis = axis_of(member)
        marks = torch.zeros([size if dim == axis else 1 for dim, size in enumerate(param.shape)], dtype=torch.bool)
        marks.index_fill_(axis, selection.layout.columns.long().cpu(), True)
        if not isinstance(selection, ColumnsAndRows):
            return marks
        rows = torch.zeros(len(param), 1, dtype=torch.bool).index_fill_(
            0, selection.rows.layout.columns.long().cpu(), True
        )
        return rows | marks if marks.any() else rows
    if isinstance(selection, BlockEntries):
        marks = torch.zeros_like(member.weights, dtype=torch.uint8, memory_format=torch.contiguous_format)
        marks.view(-1)[selection.blocks.positions()] = 1
        return joined(marks, param).cpu().bool()
    return torch.tensor(True)


def before_new_entries_change(optimizer: Any, note: Callable[[Tensor, Tensor], None]) -> RemovableHandle:
    """Call `note(param, marks)` before a step, for each parameter whose trained entries are new or have moved.

    The marks are booleans on the CPU, which broadcast to the parameter. The optimizer must take `compact_grads`.
    """
    if any(
        group["weight_decay"] and "k_init" in group and not group.get("decay_selected_only")
        for group in optimizer.param_groups
    ):
        raise OptionError(
            f"{optimizer.method}'s weight decay changes every weight. Add decay_selected_only=true, or set "
            "weight_decay=0."
        )
    latest: dict[Tensor, Selection | None] = {}

    def before_update(original: Original, members: Members) -> None:
        original(members)
        for member in members:
            selection = optimizer.store.choose(member.param) if is_narrowed(member) else None
            if member.param not in latest or (selection is not None and not selection.is_same(latest[member.param])):
                note(member.param, _marks(member, selection))
            latest[member.param] = selection

    return Overrides().add(optimizer.store, "before_update", before_update)
