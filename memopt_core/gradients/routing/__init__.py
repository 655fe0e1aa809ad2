"""Routing each layer's backward pass so that it computes only the selected entries of its weight's gradient."""
