"""The memory that training will take, from the declarations that the optimizers allocate from."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from types import MappingProxyType
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor, nn

from memopt_core.binding.binding import refuse_if_requested, take_compact_request
from memopt_core.distributed.shards import Shard
from memopt_core.engine.optimizer import MemoptOptimizer
from memopt_core.gradients.compact import experts, layers
from memopt_core.gradients.store import GradientStore
from memopt_core.kernels.layout import BlockLayout, Selection
from memopt_core.options import OptionError
from memopt_core.registry import create_optimizer, lookup
from memopt_core.state.member import Member

_ADAMW_STEP_BYTES = 4  # torch counts each parameter's steps in a tensor
_ANY_LONG_RUN = 10**9  # a schedule needs a length, and the state is largest at its start


class Footprint(NamedTuple):
    """On the device that holds most. Activations and short-lived temporaries come on top."""

    weight_bytes: int
    grad_bytes: int
    state_bytes: int
    extra_bytes: int = 0  # what else a backward pass holds for every weight
    unsharded_because: str | None = None  # if shards were asked for, and the figures are for a whole model

    @property
    def total_bytes(self) -> int:
        return self.weight_bytes + self.grad_bytes + self.state_bytes + self.extra_bytes


class Plan(NamedTuple):
    """A footprint, and what else the method's gradient store declares."""

    footprint: Footprint
    gradient_bytes: Mapping[str, int] = MappingProxyType({})  # what stays of each parameter's, by its name
    scales: bool = True  # whether gradients may be clipped or unscaled
    accumulates: bool = True


def _first_shards_bytes(params: Iterable[Tensor], shards: int) -> int:
    return sum(Shard(None, 0, shards).longest_piece(param).nbytes for param in params)


def adamw_footprint(model: nn.Module, shards: int = 1) -> Footprint:
    trainable = [param for param in model.parameters() if param.requires_grad]
    gradients = _first_shards_bytes(trainable, shards)
    state = 2 * gradients + _ADAMW_STEP_BYTES * len(trainable)
    return Footprint(_first_shards_bytes(model.parameters(), shards), gradients, state)


def _is_compact(store: Any, shards: int, requested: bool | None) -> bool:
    obstacle = store.compact_obstacle(will_shard=shards > 1)
    refuse_if_requested(requested, obstacle)
    return obstacle is None and requested is not False


def _optimizer(name: str, model: nn.Module, options: dict[str, Any]) -> tuple[MemoptOptimizer[Any], bool | None]:
    """Without compact gradients, and whether they were asked for."""
    entry = lookup(name)
    options = entry.schedule_options(total_steps=_ANY_LONG_RUN) | options
    requested = take_compact_request(entry, options)
    return create_optimizer(name, model, **options), requested


def _accumulates(store: GradientStore) -> bool:
    try:
        store.refuse_accumulation("Accumulation")
    except OptionError:
        return False
    return True


def plan(name: str, model: nn.Module, shards: int = 1, **options: Any) -> Plan:
    """For a model that may be on the meta device. As in the adapters, gradients are compact where they can be."""
    entry = lookup(name)
    optimizer, requested = _optimizer(name, model, options)
    optimizer.remove_hooks()
    members = [member for member in optimizer.members() if member.param.requires_grad]
    obstacle = next(filter(None, map(optimizer.sharding_obstacle, members)), None) if shards > 1 else None
    if obstacle:
        shards = 1
    elif shards > 1:
        members = [member.on_first_rank(Shard(None, 0, shards)) for member in members]
    store = optimizer.store
    names: dict[Tensor, str] = {param: label for label, param in model.named_parameters()}
    is_compact = entry.capabilities.compact and _is_compact(store, shards, requested)
    declared = store.declared_compact_bytes if is_compact else store.declared_gradient_bytes
    gradients = {names[member.param]: declared(member) for member in members}
    probes = 2 * sum(member.weights.nbytes for member in members) if entry.second_order else 0  # z and H·z
    state = sum(optimizer.declared_state_bytes(members).values())
    held = Footprint(_first_shards_bytes(model.parameters(), shards), sum(gradients.values()), state, probes, obstacle)
    return Plan(held, gradients, store.scaling_obstacle() is None, _accumulates(store))


def footprint(name: str, model: nn.Module, shards: int = 1, **options: Any) -> Footprint:
    return plan(name, model, shards, **options).footprint


def _idle(*args: Any, **kwargs: Any) -> None:
    pass


class _IdleKernels:
    """Kernels write into what they are given, so on tensors without values they have nothing to do."""

    @staticmethod
    def select_blocks(values: Tensor, layout: BlockLayout, largest: bool) -> Selection:
        return Selection(layout, values.new_empty(layout.count, dtype=torch.int16))

    def __getattr__(self, name: str) -> Callable[..., None]:
        return _idle


def _routed(route: Callable[..., Any], plain: Callable[..., Any]) -> Callable[..., Any]:
    names = list(inspect.signature(plain).parameters) if inspect.isfunction(plain) else []

    def call(*args: Any, **kwargs: Any) -> Any:
        if names:  # `embedding` hands a subclass its options by name
            args, kwargs = args[:2], dict(zip(names[2:], args[2:], strict=False)) | kwargs
        result = route(*args, **kwargs) if torch.is_grad_enabled() else None
        return plain(*args, **kwargs) if result is None else result

    return call


@contextmanager
def rehearsal(name: str, model: nn.Module, shards: int = 1, **options: Any) -> Iterator[Callable[[Tensor], Any]]:
    """The method's own `backward`, for a model of fake tensors. It patches torch, so nothing may train meanwhile."""
    optimizer, requested = _optimizer(name, model, options)
    with ExitStack() as stack:
        stack.callback(optimizer.remove_hooks)
        stack.enter_context(mock.patch.object(Member, "kernels", _IdleKernels()))
        if lookup(name).capabilities.compact and _is_compact(optimizer.store, shards, requested):
            # A fake tensor cannot carry the mark that routes a layer's product, so every product is offered.
            stack.enter_context(mock.patch.object(layers, "_mark_input", _idle))
            stack.enter_context(mock.patch.object(experts, "_mark_weights", _idle))  # a layer's then count as dense
            optimizer.store.use_compact_grads(model)
            for home, function in ((nn.functional, "linear"), (torch, "addmm"), (nn.functional, "embedding")):
                plain = getattr(home, function)
                stack.enter_context(mock.patch.object(home, function, _routed(layers._ROUTES[plain], plain)))
        yield optimizer.backward
