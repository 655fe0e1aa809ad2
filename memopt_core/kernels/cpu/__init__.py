"""Numba kernels. Each is compiled on first use for the dtypes at hand, and cached on disk."""

from memopt_core.kernels.cpu.adafactor import adafactor_many
from memopt_core.kernels.cpu.adam import adamw_many, fill_signs, hessian_update, move_moments
from memopt_core.kernels.cpu.cosines import dct_l1_norms
from memopt_core.kernels.cpu.lowrank import project, read_sum, store_sums
from memopt_core.kernels.cpu.selection import gather_add, sampled_product, sampled_row_sums, select_blocks
from memopt_core.kernels.cpu.window import add_combination, add_rounded, window_products
