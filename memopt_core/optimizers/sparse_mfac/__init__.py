"""Sparse M-FAC: full-matrix preconditioning from a window of sparsified gradients.

Modoranu and others, "Error Feedback Can Accurately Compress Preconditioners".
"""

from memopt_core.optimizers.sparse_mfac.options import SparseMFACOptions
from memopt_core.optimizers.sparse_mfac.rule import SparseMFAC

__all__ = ["SparseMFAC", "SparseMFACOptions"]
