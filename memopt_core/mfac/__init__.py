"""The parts of Sparse M-FAC beside its rule."""
