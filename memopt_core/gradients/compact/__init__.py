"""Compact gradients: only the selected entries of each gradient are kept, or even computed."""
