"""The options that the low-rank methods share."""

from dataclasses import dataclass
from typing import Literal

from memopt_core.options import AdamOptions, option


@dataclass(frozen=True)
class SubspaceOptions(AdamOptions):
    rank: int = option(16, "Size of each matrix's subspace", at_least=1, fixed=True)
    compress_heads: bool = option(False, "Compress embeddings and heads too")

    def basis_is_left(self, rows: int, columns: int) -> bool:
        raise NotImplementedError


@dataclass(frozen=True)
class LowRankOptions(SubspaceOptions):
    error_feedback: bool = option(True, "Carry what the projection drops into the next step")
    error_storage: Literal["int8", "full", "grad"] = option("int8", "How the error is held", fixed=True)

    @property
    def error_in_grad(self) -> bool:
        return self.error_feedback and self.error_storage == "grad"
