"""Memory-efficient optimizers for PyTorch."""

from memopt_core.base import MemoptOptimizer
from memopt_core.checkpoint import CheckpointError
from memopt_core.ddp import wrap_ddp
from memopt_core.local.batchnorm import reestimate_batchnorm
from memopt_core.local.retrying_scaler import RetryingScaler
from memopt_core.local.wrapper import LocalOptimizer
from memopt_core.optimizers.adahessian import AdaHessian
from memopt_core.optimizers.dct_adamw import DCTAdamW
from memopt_core.optimizers.ldadamw import LDAdamW
from memopt_core.optimizers.local import LocalAdamW, LocalSGD
from memopt_core.optimizers.nanoadam import NanoAdam
from memopt_core.optimizers.sparse_mfac import SparseMFAC
from memopt_core.options import OptionError
from memopt_core.registry import REGISTRY, create_optimizer
from memopt_core.state import state_bytes
from memopt_core.transforms import dct2, dct3_matrix, hadamard_transform

__all__ = [
    "REGISTRY",
    "AdaHessian",
    "CheckpointError",
    "DCTAdamW",
    "LDAdamW",
    "LocalAdamW",
    "LocalOptimizer",
    "LocalSGD",
    "MemoptOptimizer",
    "NanoAdam",
    "OptionError",
    "RetryingScaler",
    "SparseMFAC",
    "create_optimizer",
    "dct2",
    "dct3_matrix",
    "hadamard_transform",
    "reestimate_batchnorm",
    "state_bytes",
    "wrap_ddp",
]
