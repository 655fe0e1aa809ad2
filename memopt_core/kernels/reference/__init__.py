"""Plain torch, on any device: the statement of each kernel that the others are tested against."""

from memopt_core.kernels.reference.adam import dense_adamw, move_moments, sparse_adamw
from memopt_core.kernels.reference.lowrank import add_lowrank, project, read_sum
from memopt_core.kernels.reference.products import sampled_product, sampled_row_sums
from memopt_core.kernels.reference.selection import gather_add, select_blocks

__all__ = [
    "dense_adamw",
    "gather_add",
    "move_moments",
    "sampled_product",
    "sampled_row_sums",
    "select_blocks", "add_lowrank", "project", "read_sum",
    "sparse_adamw",
]
