"""Every optimizer by name. Integrations, the docs and the contract tests read this and nothing else."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

from torch import nn

from memopt_core.engine.advice import refuse_untrainable
from memopt_core.engine.optimizer import MemoptOptimizer
from memopt_core.engine.roles import model_groups, token_tables, with_tied_names
from memopt_core.gradients.selected import SelectedStore
from memopt_core.optimizers.adahessian import AdaHessian
from memopt_core.optimizers.apollo import Apollo
from memopt_core.optimizers.column_adafactor import ColumnAdafactor
from memopt_core.optimizers.column_adam import ColumnAdam
from memopt_core.optimizers.columns.quantised.setup import prepare_quantised
from memopt_core.optimizers.dct_adamw import DCTAdamW
from memopt_core.optimizers.ldadamw import LDAdamW
from memopt_core.optimizers.local.named import LocalAdamW, LocalSGD
from memopt_core.optimizers.local.wrapper import LocalOptimizer
from memopt_core.optimizers.nanoadam import NanoAdam
from memopt_core.optimizers.sparse_mfac.rule import SparseMFAC
from memopt_core.optimizers.stream_adafactor import StreamAdafactor
from memopt_core.options import KernelOptions, OptionError, Options, suggestion

ADDED_TOKENS = "memopt_added_tokens"  # on a model, if an integration has seen its tokenizer


@dataclass(frozen=True)
class Capabilities:
    """What a framework must know about a method. The contract tests hold each method to its own."""

    shards: bool = True  # it runs under FSDP2
    compact: bool = False  # it takes `compact_grads`
    second_order: bool = False  # it needs `optimizer.backward(loss)`, and a model that can be differentiated twice
    local: bool = False  # workers step alone, so a framework must not average their gradients
    streams: bool = False  # each backward pass moves the weights, so it needs their number in a step
    wraps: bool = False  # it steps another optimizer, its `optim`


@dataclass(frozen=True)
class Entry:
    optimizer: type[MemoptOptimizer[Any]]
    purpose: str
    compressed_word: str = "compressed"  # what the logs call the weights that the method applies to
    capabilities: Capabilities = Capabilities()
    # Gives a quantised model the parameters that the method trains, if it can train one.
    prepare_quantised: Callable[..., None] | None = None

    @property
    def name(self) -> str:
        return self.optimizer.method

    @property
    def schema(self) -> type[Options]:
        schema: type[Options] = self.optimizer.schema
        return schema

    @property
    def own_rate(self) -> float | None:
        """The default learning rate of a method that AdamW's does not suit."""
        return None if (spec := self.schema.spec("lr")) == KernelOptions.spec("lr") else float(spec.default)

    @property
    def second_order(self) -> bool:
        return self.capabilities.second_order

    @property
    def local(self) -> bool:
        return self.capabilities.local

    def options_for(self, model: nn.Module | None, options: Mapping[str, Any]) -> dict[str, Any]:
        """Add the defaults of a method that is chosen by name, and make `exclude_layers` match tied parameters."""
        specs = self.schema.specs()
        options = {name: spec.by_name for name, spec in specs.items() if spec.by_name is not None} | dict(options)
        if model is not None and "exclude_layers" in options.keys() & specs:
            options["exclude_layers"] = with_tied_names(
                specs["exclude_layers"].checked(options["exclude_layers"]), model
            )
        if model is not None and self.takes("new_tokens") and (added := getattr(model, ADDED_TOKENS, ())):
            rows = min(map(len, token_tables(model)), default=0)  # a tokenizer may have tokens that are never used
            named = specs["new_tokens"].checked(options.get("new_tokens", ()))
            options["new_tokens"] = sorted({*named, *(token for token in added if token < rows)})
        return options

    def prepare(self, model: nn.Module, options: Mapping[str, Any]) -> None:
        """Make a quantised model trainable, or refuse it. A second call keeps what has been trained."""
        if self.prepare_quantised is None:
            refuse_untrainable(model, self.name)
        else:
            self.prepare_quantised(model, self.schema.validated(self.options_for(model, options)), "seed" in options)

    def create(
        self, model: nn.Module, lr: float | None = None, *, no_decay: Collection[str] = (), **options: Any
    ) -> MemoptOptimizer[Any]:
        self.prepare(model, options)
        optimizer = self.optimizer(model_groups(model, no_decay), lr, **self.options_for(model, options))
        optimizer.attach(model)
        return optimizer

    def schedule_options(
        self, total_steps: int | None = None, warmup_steps: int | None = None, **_: Any
    ) -> dict[str, int]:
        """Return those of a framework's step counts that are known and that this method takes."""
        counts = {"total_steps": total_steps or None, "warmup_steps": warmup_steps}
        return {name: count for name, count in counts.items() if count is not None and self.takes(name)}

    def takes(self, option: str) -> bool:
        return option in self.schema.specs()


_COMPACT = Capabilities(compact=True)
_SECOND_ORDER = Capabilities(shards=False, second_order=True)
_LOCAL = Capabilities(shards=False, local=True)

_ENTRIES = (
    Entry(
        StreamAdafactor,
        "Training every weight at AdamW's rate, with no gradient kept",
        "streamed",
        Capabilities(compact=True, streams=True),
        prepare_quantised,
    ),
    Entry(
        ColumnAdafactor,
        "Fine-tuning at AdamW's rate, on a few columns of each matrix",
        "column-trained",
        _COMPACT,
        prepare_quantised,
    ),
    Entry(ColumnAdam, "Short fine-tuning at AdamW's rate, a few columns at a time", "column-trained", _COMPACT),
    Entry(NanoAdam, "Fine-tuning in the least memory: trains only the smallest weights", "sparse", _COMPACT),
    Entry(Apollo, "Training all weights, each channel scaled by Adam on a random projection", "low-rank"),
    Entry(LDAdamW, "Training or fine-tuning all weights, with Adam's moments in a moving subspace", "low-rank"),
    Entry(DCTAdamW, "As ldadamw, with the subspace picked from a fixed transform", "low-rank"),
    Entry(SparseMFAC, "Full-matrix preconditioning for small models, in more memory than AdamW", "preconditioned"),
    Entry(AdaHessian, "Steps scaled by the Hessian's diagonal", "curvature-scaled", _SECOND_ORDER),
    Entry(LocalSGD, "SGD for slow networks: workers average their weights only now and then", "local", _LOCAL),
    Entry(LocalAdamW, "AdamW for slow networks: workers average their weights only now and then", "local", _LOCAL),
)

REGISTRY = {entry.name: entry for entry in _ENTRIES}

_BY_CLASS: dict[type, Capabilities] = {entry.optimizer: entry.capabilities for entry in _ENTRIES}
_BY_CLASS |= {LocalOptimizer: replace(_LOCAL, wraps=True), MemoptOptimizer: Capabilities()}


def capabilities_of(optimizer: Any) -> Capabilities | None:
    """Return the capabilities of an optimizer's nearest registered class, or None for another library's."""
    found = next((_BY_CLASS[kind] for kind in type(optimizer).__mro__ if kind in _BY_CLASS), None)
    inner = capabilities_of(optimizer.optim) if found and found.wraps else None
    return replace(found, second_order=inner.second_order) if found and inner else found


def lookup(name: str) -> Entry:
    if name not in REGISTRY:
        raise OptionError(f"memopt has no optimizer {name!r}. {suggestion(name.lower(), REGISTRY)}")
    return REGISTRY[name]


def create_optimizer(
    name: str, model: nn.Module, lr: float | None = None, *, no_decay: Collection[str] = (), **options: Any
) -> MemoptOptimizer[Any]:
    """Build an optimizer by name, with its embeddings, heads and norms told apart by the model.

    It keeps compact gradients wherever they are right, unless `compact_grads=False`.

    Args:
        name: A key of `REGISTRY`.
        model: The module to train. Frozen parameters cost nothing, and train once they are unfrozen.
        lr: The learning rate.
        no_decay: The full names of the parameters that are exempt from weight decay.
        **options: The method's own.
    """
    entry = lookup(name)
    optimizer = entry.create(model, lr, no_decay=no_decay, **options)
    if entry.capabilities.compact and "compact_grads" not in options and isinstance(optimizer.store, SelectedStore):
        optimizer.store.prefer_compact_grads(model)
    return optimizer
