"""NanoAdam: Adam on the smallest weights only. Zhou and others, "Pay Attention to Small Weights"."""

from memopt_core.optimizers.nanoadam.options import NanoAdamOptions
from memopt_core.optimizers.nanoadam.rule import NanoAdam

__all__ = ["NanoAdam", "NanoAdamOptions"]
