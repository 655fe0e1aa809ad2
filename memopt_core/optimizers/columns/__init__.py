"""The three parts of a column method: a selection, a rule on a thin matrix, and a target."""
