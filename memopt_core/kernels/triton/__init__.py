"""Triton kernels. Positions are 64-bit, and each launch goes to its tensors' own device."""

from memopt_core.kernels.triton.adafactor import adafactor_many
from memopt_core.kernels.triton.adam import adamw_many, fill_signs, hessian_update, move_moments
from memopt_core.kernels.triton.cosines import dct_l1_norms
from memopt_core.kernels.triton.lowrank import project, read_sum, store_sums
from memopt_core.kernels.triton.selection import gather_add, sampled_product, sampled_row_sums, select_blocks
from memopt_core.kernels.triton.window import add_combination, add_rounded, window_products
