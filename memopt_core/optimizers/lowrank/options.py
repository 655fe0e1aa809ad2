"""The options that the low-rank methods share."""

from dataclasses import dataclass
from typing import Literal

from memopt_core.options import AdamOptions, OptionError, option


@dataclass(frozen=True)
class SubspaceOptions(AdamOptions):
    rank: int = option(16, "Size of each matrix's subspace", at_least=1, fixed=True)
    compress_heads: bool = option(False, "Compress embeddings and heads too")
    grad_storage: Literal["dense", "int8", "release"] = option(
        "dense", "How gradients wait for the step", per_group=False, saved=False
    )

    def basis_is_left(self, rows: int, columns: int) -> bool:
        raise NotImplementedError


@dataclass(frozen=True)
class LowRankOptions(SubspaceOptions):
    error_feedback: bool = option(True, "Carry what the projection drops into the next step")
    error_storage: Literal["int8", "full", "grad"] = option("int8", "How the error is held", fixed=True)

    @property
    def error_in_grad(self) -> bool:
        return self.error_feedback and self.error_storage == "grad"

    def sharding_obstacle(self) -> str | None:
        return "FSDP2 owns the gradient's memory; use error_storage='int8'" if self.error_in_grad else None

    def check_combination(self) -> None:
        if self.error_in_grad and self.grad_storage != "dense":
            raise OptionError(
                f"grad_storage={self.grad_storage!r} frees the memory that error_storage='grad' lives in. "
                "Use error_storage='int8'."
            )
