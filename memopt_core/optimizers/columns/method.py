"""What every column method shares."""

from collections.abc import Callable
from functools import partial
from typing import TypeVar

from torch import Tensor

from memopt_core.engine.advice import FragmentAdvice
from memopt_core.engine.method import Parts
from memopt_core.engine.optimizer import MemoptOptimizer
from memopt_core.gradients.columns import Columns
from memopt_core.gradients.compact.store import SelectedStore
from memopt_core.optimizers.columns.layout import ColumnAxes, has_columns
from memopt_core.optimizers.columns.selection import ColumnOptions, FixedColumns
from memopt_core.optimizers.columns.target import WeightTarget
from memopt_core.state.member import Role
from memopt_core.state.part import Owner, Part

OptionsT = TypeVar("OptionsT", bound=ColumnOptions)


def column_parts(selection: FixedColumns, *others: Callable[[Owner], Part]) -> Parts:
    """Return the parts of a method that trains this selection, with any of its own."""
    return Parts(partial(SelectedStore, selector=selection), (*others, ColumnAxes, WeightTarget, FragmentAdvice))


class ColumnOptimizer(MemoptOptimizer[OptionsT]):
    """Trains matrices by columns, and the rest with dense AdamW. A subclass takes its `parts` from `column_parts`."""

    store: SelectedStore[Columns]
    group_switch = "sparse"

    def compresses(self, param: Tensor, name: str, role: Role, options: OptionsT) -> bool:
        return has_columns(param, name, role, options.exclude_layers)
