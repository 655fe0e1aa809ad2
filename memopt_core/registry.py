"""Every optimizer by name. Adapters, the docs and the contract tests read this and nothing else."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from torch import nn

from memopt_core.base import MemoptOptimizer
from memopt_core.grouping import model_groups
from memopt_core.hessian.optimizer import ProbingOptimizer
from memopt_core.local.rounds import LocalTraining
from memopt_core.optimizers.adahessian import AdaHessian
from memopt_core.optimizers.dct_adamw import DCTAdamW
from memopt_core.optimizers.ldadamw import LDAdamW
from memopt_core.optimizers.local import LocalAdamW, LocalSGD
from memopt_core.optimizers.nanoadam import NanoAdam
from memopt_core.optimizers.sparse_mfac import SparseMFAC
from memopt_core.options import OptionError, Options, suggestion


@dataclass(frozen=True)
class Entry:
    optimizer: type[MemoptOptimizer[Any]]
    purpose: str
    compressed_word: str = "compressed"  # what the logs call the weights that the method applies to

    @property
    def name(self) -> str:
        return self.optimizer.method

    @property
    def schema(self) -> type[Options]:
        schema: type[Options] = self.optimizer.schema
        return schema

    @property
    def second_order(self) -> bool:
        """Whether it needs `optimizer.backward(loss)`, and a model that can be differentiated twice."""
        return issubclass(self.optimizer, ProbingOptimizer)

    @property
    def local(self) -> bool:
        """Whether workers step alone, so that a framework must not average their gradients."""
        return issubclass(self.optimizer, LocalTraining)

    def schedule_options(
        self, total_steps: int | None = None, warmup_steps: int | None = None, **_: Any
    ) -> dict[str, int]:
        """Those of a framework's step counts that are known and that this method takes."""
        counts = {"total_steps": total_steps or None, "warmup_steps": warmup_steps}
        return {name: count for name, count in counts.items() if count is not None and self.takes(name)}

    def takes(self, option: str) -> bool:
        return option in self.schema.specs()


_ENTRIES = (
    Entry(NanoAdam, "Fine-tuning in the least memory: trains only the smallest weights", "sparse"),
    Entry(LDAdamW, "Training or fine-tuning all weights, with Adam's moments in a moving subspace", "low-rank"),
    Entry(DCTAdamW, "As ldadamw, with the subspace picked from a fixed transform", "low-rank"),
    Entry(SparseMFAC, "Full-matrix preconditioning for small models, in more memory than AdamW", "preconditioned"),
    Entry(AdaHessian, "Steps scaled by the Hessian's diagonal", "curvature-scaled"),
    Entry(LocalSGD, "SGD for slow networks: workers average their weights only now and then", "local"),
    Entry(LocalAdamW, "AdamW for slow networks: workers average their weights only now and then", "local"),
)

REGISTRY = {entry.name: entry for entry in _ENTRIES}


def lookup(name: str) -> Entry:
    if name not in REGISTRY:
        raise OptionError(f"memopt has no optimizer {name!r}. {suggestion(name.lower(), REGISTRY)}")
    return REGISTRY[name]


def create_optimizer(
    name: str, model: nn.Module, lr: float | None = None, *, no_decay: Collection[str] = (), **options: Any
) -> MemoptOptimizer[Any]:
    """Build an optimizer by name, with its embeddings, heads and norms told apart by the model.

    `no_decay` names the parameters that are exempt from weight decay.
    """
    optimizer = lookup(name).optimizer(model_groups(model, no_decay), lr, **options)
    optimizer.attach(model)
    return optimizer
