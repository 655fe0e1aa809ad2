"""What is logged about a run, and the observers that measure it."""
