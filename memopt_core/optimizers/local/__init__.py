"""Local training: workers step alone, and average their weights between rounds."""

from memopt_core.optimizers.local.named import LocalAdamW, LocalAdamWOptions, LocalSGD, LocalSGDOptions

__all__ = ["LocalAdamW", "LocalAdamWOptions", "LocalSGD", "LocalSGDOptions"]
