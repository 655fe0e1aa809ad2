"""Where a gradient lives between the backward pass and the step."""
