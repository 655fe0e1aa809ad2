"""Training columns over a quantised base. Its layers are only called, and their weights are never written."""
