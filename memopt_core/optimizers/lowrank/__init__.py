"""What the low-rank methods share: matrices, their error buffers, and bases."""
