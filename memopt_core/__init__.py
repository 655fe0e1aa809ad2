"""Memory-efficient optimizers for PyTorch."""

import functools

from memopt_core import _moved
from memopt_core.binding.ddp import wrap_ddp
from memopt_core.binding.layouts import use_saved_layout
from memopt_core.engine.optimizer import MemoptOptimizer
from memopt_core.optimizers.adahessian import AdaHessian
from memopt_core.optimizers.apollo import Apollo
from memopt_core.optimizers.column_adafactor import ColumnAdafactor
from memopt_core.optimizers.column_adam import ColumnAdam
from memopt_core.optimizers.columns.quantised.adapter import load_adapter, save_adapter
from memopt_core.optimizers.dct_adamw import DCTAdamW
from memopt_core.optimizers.ldadamw import LDAdamW
from memopt_core.optimizers.local import LocalAdamW, LocalSGD
from memopt_core.optimizers.local.batchnorm import reestimate_batchnorm
from memopt_core.optimizers.local.retrying_scaler import RetryingScaler
from memopt_core.optimizers.local.wrapper import LocalOptimizer
from memopt_core.optimizers.nanoadam import NanoAdam
from memopt_core.optimizers.sparse_mfac import SparseMFAC
from memopt_core.options import OptionError
from memopt_core.registry import REGISTRY, create_optimizer
from memopt_core.state import state_bytes
from memopt_core.state.checkpoint import CheckpointError
from memopt_core.transforms import dct2, dct3_matrix, hadamard_transform

__version__ = "0.3.0"

_moved.install()
__getattr__ = functools.partial(_moved.attribute, __name__)

__all__ = [
    "REGISTRY",
    "AdaHessian",
    "Apollo",
    "CheckpointError",
    "ColumnAdafactor",
    "ColumnAdam",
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
    "load_adapter",
    "reestimate_batchnorm",
    "save_adapter",
    "state_bytes",
    "use_saved_layout",
    "wrap_ddp",
]
