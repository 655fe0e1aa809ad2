"""Models and tensors that have shapes and no memory."""
