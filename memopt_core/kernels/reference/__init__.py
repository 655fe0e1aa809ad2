"""Plain torch, on any device: the statement of each kernel that the others are tested against."""

from memopt_core.kernels.reference.adam import adamw_many, fill_signs, hessian_update, move_moments
from memopt_core.kernels.reference.lowrank import dct_l1_norms, project, read_sum, store_sums
from memopt_core.kernels.reference.selection import gather_add, sampled_product, sampled_row_sums, select_blocks
from memopt_core.kernels.reference.window import add_combination, add_rounded, window_products
