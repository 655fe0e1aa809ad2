"""The second-order backward pass."""
