"""Sparse M-FAC: full-matrix preconditioning from a window of sparsified gradients.

Modoranu and others, "Error Feedback Can Accurately Compress Preconditioners".
"""
