"""The base class, and what it does for every method: groups, checks, the step, dense AdamW, save and load."""
