"""Memory-efficient optimizers for PyTorch."""

from memopt_core.binding.checkpoints import use_saved_layout
from memopt_core.binding.ddp import wrap_ddp
from memopt_core.engine.optimizer import MemoptOptimizer
from memopt_core.optimizers.adahessian import AdaHessian
from memopt_core.optimizers.apollo import Apollo
from memopt_core.optimizers.column_adafactor import ColumnAdafactor
from memopt_core.optimizers.column_adam import ColumnAdam
from memopt_core.optimizers.columns.quantised.adapter import save_adapter
from memopt_core.optimizers.columns.quantised.loading import load_adapter
from memopt_core.optimizers.dct_adamw import DCTAdamW
from memopt_core.optimizers.ldadamw import LDAdamW
from memopt_core.optimizers.local.batchnorm import reestimate_batchnorm
from memopt_core.optimizers.local.named import LocalAdamW, LocalSGD
from memopt_core.optimizers.local.retrying_scaler import RetryingScaler
from memopt_core.optimizers.local.wrapper import LocalOptimizer
from memopt_core.optimizers.nanoadam import NanoAdam
from memopt_core.optimizers.sparse_mfac.rule import SparseMFAC
from memopt_core.optimizers.stream_adafactor import StreamAdafactor
from memopt_core.options import OptionError
from memopt_core.registry import REGISTRY, create_optimizer
from memopt_core.state import state_bytes
from memopt_core.state.checkpoint import CheckpointError
from memopt_core.transforms import dct2, dct3_matrix, hadamard_transform

__version__ = "0.4.0"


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
    "StreamAdafactor",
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
