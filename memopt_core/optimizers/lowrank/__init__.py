"""What LDAdamW and DCT-AdamW share: matrices, their error buffers, and bases."""
