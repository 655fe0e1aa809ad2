"""Memory-efficient optimizers for PyTorch."""

from memopt_core.base import MemoptOptimizer
from memopt_core.checkpoint import CheckpointError
from memopt_core.optimizers.nanoadam import NanoAdam
from memopt_core.options import OptionError
from memopt_core.registry import REGISTRY, create_optimizer
from memopt_core.state import state_bytes

__all__ = [
    "REGISTRY",
    "CheckpointError",
    "MemoptOptimizer",
    "NanoAdam",
    "OptionError",
    "create_optimizer",
    "state_bytes",
]
