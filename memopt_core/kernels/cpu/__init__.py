"""Numba kernels. Each is compiled on first use for the dtypes at hand, and cached on disk."""

from memopt_core.kernels.cpu.adam import dense_adamw, move_moments, sparse_adamw
from memopt_core.kernels.cpu.lowrank import add_lowrank, project, read_sum
from memopt_core.kernels.cpu.products import sampled_product, sampled_row_sums
from memopt_core.kernels.cpu.selection import gather_add, select_blocks

__all__ = [
    "dense_adamw",
    "gather_add",
    "move_moments",
    "sampled_product",
    "sampled_row_sums",
    "select_blocks", "add_lowrank", "project", "read_sum",
    "sparse_adamw",
]
