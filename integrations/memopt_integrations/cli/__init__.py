"""The `memopt` command."""

from memopt_integrations.cli.parser import main

__all__ = ["main"]
