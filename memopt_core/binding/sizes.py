"""The memory that training will take, from the declarations that the optimizers allocate from."""

from collections.abc import Iterable, Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

from torch import Tensor, nn

from memopt_core.binding.binding import refuse_if_requested, take_compact_request
from memopt_core.distributed.shards import Shard
from memopt_core.engine.optimizer import MemoptOptimizer
from memopt_core.gradients.selected import SelectedStore
from memopt_core.gradients.store import GradientStore
from memopt_core.registry import create_optimizer, lookup

_ADAMW_STEP_BYTES = 4  # torch counts each parameter's steps in a tensor
_ANY_LONG_RUN = 10**9  # a schedule needs a length, and the state is largest at its start


class Footprint(NamedTuple):
    """A method's memory on the device that holds most. Activations and short-lived temporaries come on top."""

    weight_bytes: int
    grad_bytes: int
    state_bytes: int
    extra_bytes: int = 0  # what else a backward pass holds for every weight
    unsharded_because: str | None = None  # if shards were asked for, and the figures are for a whole model

    @property
    def total_bytes(self) -> int:
        return self.weight_bytes + self.grad_bytes + self.state_bytes + self.extra_bytes


class Plan(NamedTuple):
    """A method's footprint, and what its way of storing gradients keeps and allows."""

    footprint: Footprint
    gradient_bytes: Mapping[str, int] = MappingProxyType({})  # what is kept of each gradient, by name
    scales: bool = True  # whether gradients may be clipped or unscaled
    accumulates: bool = True
    passing_bytes: int = 0  # the largest gradient that is freed, which no total has


def _first_shards_bytes(params: Iterable[Tensor], shards: int) -> int:
    return sum(Shard(None, 0, shards).longest_piece(param).nbytes for param in params)


def adamw_footprint(model: nn.Module, shards: int = 1) -> Footprint:
    trainable = [param for param in model.parameters() if param.requires_grad]
    gradients = _first_shards_bytes(trainable, shards)
    state = 2 * gradients + _ADAMW_STEP_BYTES * len(trainable)
    return Footprint(_first_shards_bytes(model.parameters(), shards), gradients, state)


def will_be_compact(store: GradientStore, shards: int, requested: bool | None) -> bool:
    if not isinstance(store, SelectedStore):
        return False
    obstacle = store.compact_obstacle(will_shard=shards > 1)
    refuse_if_requested(requested, obstacle)
    return obstacle is None and requested is not False


def trial_optimizer(name: str, model: nn.Module, options: dict[str, Any]) -> tuple[MemoptOptimizer[Any], bool | None]:
    """Return the optimizer without compact gradients, and whether they were asked for."""
    entry = lookup(name)
    options = entry.schedule_options(total_steps=_ANY_LONG_RUN) | options
    requested = take_compact_request(entry, options)
    return create_optimizer(name, model, **options), requested


def plan(name: str, model: nn.Module, shards: int = 1, **options: Any) -> Plan:
    """Size a method for a model, which may be on the meta device. Gradients are compact wherever they can be."""
    entry = lookup(name)
    optimizer, requested = trial_optimizer(name, model, options)
    members = [member for member in optimizer.members() if member.param.requires_grad]
    optimizer.store.remove_hooks()
    obstacle = next(filter(None, map(optimizer.sharding_obstacle, members)), None) if shards > 1 else None
    if obstacle:
        shards = 1
    elif shards > 1:
        members = [member.on_first_rank(Shard(None, 0, shards)) for member in members]
    store: Any = optimizer.store
    names: dict[Tensor, str] = {param: label for label, param in model.named_parameters()}
    is_compact = will_be_compact(store, shards, requested)
    declared = store.declared_compact_bytes if is_compact else store.declared_gradient_bytes
    gradients = {names[member.param]: declared(member) for member in members}
    probes = 2 * sum(member.weights.nbytes for member in members) if entry.second_order else 0  # z and H·z
    state = sum(optimizer.declared_state_bytes(members).values())
    freed = [member for member in members if store.frees and store.watches(member)]
    passing = shards * max((store.formed_bytes(member, is_compact) for member in freed), default=0)
    optimizer.remove_hooks()
    held = Footprint(_first_shards_bytes(model.parameters(), shards), sum(gradients.values()), state, probes, obstacle)
    return Plan(held, gradients, not store.limits.scaling, not store.limits.accumulation, passing)
