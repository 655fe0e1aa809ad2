"""One file per method: its options, its state and its update rule."""
