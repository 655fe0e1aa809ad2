"""Triton kernels. Positions are 64-bit, and each launch goes to its tensors' own device."""

from memopt_core.kernels.triton.adam import dense_adamw, move_moments, sparse_adamw
from memopt_core.kernels.triton.lowrank import add_lowrank, project, read_sum
from memopt_core.kernels.triton.products import sampled_product, sampled_row_sums
from memopt_core.kernels.triton.selection import gather_add, select_blocks

__all__ = [
    "dense_adamw",
    "gather_add",
    "move_moments",
    "sampled_product",
    "sampled_row_sums",
    "select_blocks", "add_lowrank", "project", "read_sum",
    "sparse_adamw",
]
