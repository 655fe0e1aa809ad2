"""The three parts of a column method: a selection, a rule on a thin matrix, and a target."""

from memopt_core.optimizers.columns.layout import has_columns
from memopt_core.optimizers.columns.rule import WeightTarget, column_parts, like_columns, run_rule
from memopt_core.optimizers.columns.selection import ColumnOptions, FixedColumns, RotatingColumns

__all__ = [
    "ColumnOptions",
    "FixedColumns",
    "RotatingColumns",
    "WeightTarget",
    "column_parts",
    "has_columns",
    "like_columns",
    "run_rule",
]
