"""The parts that every column method is given."""

from collections.abc import Callable
from functools import partial

from memopt_core.engine.advice import FragmentAdvice
from memopt_core.engine.method import Parts
from memopt_core.optimizers.columns.layout import ColumnAxes
from memopt_core.optimizers.columns.selection import FixedColumns
from memopt_core.optimizers.columns.stores import store_for
from memopt_core.optimizers.columns.target import WeightTarget
from memopt_core.state.part import Owner, Part


def column_parts(selection: FixedColumns, *others: Callable[[Owner], Part]) -> Parts:
    """Return the parts of a method that trains this selection, with any of its own."""
    return Parts(partial(store_for, selector=selection), (*others, ColumnAxes, WeightTarget, FragmentAdvice))
