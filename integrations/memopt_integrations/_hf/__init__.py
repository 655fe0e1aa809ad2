"""The machinery of the Trainer and Accelerate integrations."""
