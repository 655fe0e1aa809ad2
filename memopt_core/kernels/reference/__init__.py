"""Plain torch, on any device: the statement of each kernel that the others are tested against."""

from memopt_core.kernels.reference.adam import adamw_many, fill_signs, hessian_update, move_moments
from memopt_core.kernels.reference.fourier import dct_l1_norms, makhoul_order, twiddled_l1_norms
from memopt_core.kernels.reference.lowrank import add_lowrank, add_scaled, project, read_sum
from memopt_core.kernels.reference.selection import gather_add, sampled_product, sampled_row_sums, select_blocks
from memopt_core.kernels.reference.window import add_combination, add_rounded, window_products
