"""Triton kernels. Positions are 64-bit, and each launch goes to its tensors' own device.

The two steps around an FFT are torch's here.
"""

from memopt_core.kernels.reference.fourier import dct_l1_norms, makhoul_order, twiddled_l1_norms
from memopt_core.kernels.triton.adafactor import adafactor_many
from memopt_core.kernels.triton.adam import adamw_many, dense_adamw, move_moments, sparse_adamw
from memopt_core.kernels.triton.hessian import fill_signs, hessian_update
from memopt_core.kernels.triton.lowrank import add_lowrank, add_scaled, project, read_sum
from memopt_core.kernels.triton.products import sampled_product, sampled_row_sums
from memopt_core.kernels.triton.selection import gather_add, select_blocks
from memopt_core.kernels.triton.window import add_combination, add_rounded, window_products
