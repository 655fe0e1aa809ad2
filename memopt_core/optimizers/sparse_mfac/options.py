"""Sparse M-FAC's options."""

from dataclasses import dataclass
from typing import Literal

from memopt_core.kernels.layout import MAX_BLOCK_SIZE
from memopt_core.options import KernelOptions, option


@dataclass(frozen=True)
class SparseMFACOptions(KernelOptions):
    damp: float = option(1e-6, "Added to the diagonal of the Fisher estimate", above=0, per_group=False)
    m: int = option(1024, "Gradients in the window", at_least=1, per_group=False, fixed=True)
    k_init: float = option(
        0.01, "Density of each gradient in the window", above=0, at_most=1, per_group=False, fixed=True
    )
    block_size: int = option(
        4096, "Entries in each block of the selection", at_least=1, at_most=MAX_BLOCK_SIZE, per_group=False, fixed=True
    )
    use_bf16: bool = option(False, "Hold the window's values and the error in bf16", per_group=False, fixed=True)
    strategy: Literal["block", "global"] = option(
        "block", "Select within each block, or over all parameters", per_group=False, fixed=True
    )

    def sharding_obstacle(self) -> str | None:
        return "strategy='global' ranks all weights together; use 'block'" if self.strategy == "global" else None
