"""Which store takes each parameter's gradient.

The hooks are plain functions that look their parameter up here. So a model refers to no optimizer, and a copy
of the model is an ordinary one.
"""

import functools
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, ClassVar

from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_pre_hook

from memopt_core._compat import Accumulator, storage_id
from memopt_core.gradients.selection import Selection
from memopt_core.state.member import Members, Owner, Part


class GradientOwner(Part):
    """What a routed layer asks of the store that takes its weight's gradient."""

    frees: ClassVar[bool] = False  # whether it takes gradients without `compact_grads` too
    chooses_ahead = True  # whether the forward pass may choose

    def __init__(self, owner: Owner) -> None:
        super().__init__(owner)
        self._accumulators: dict[int, Accumulator] = {}  # of the routed weights, by their ids

    def can_bypass_autograd(self, weight: Tensor, node: Any = None) -> bool:
        """Whether the store routes this weight, and nobody else has a hook on it or on the node that accumulates."""
        if not (self.routes(weight) and weight.numel()):
            return False
        known = self._accumulators.get(id(weight))
        is_current = known is not None and known.made_for == (weight.shape, weight.dtype, weight.device)
        if known is None or not is_current or known.node is not (node or known.node):
            known = self._accumulators[id(weight)] = Accumulator(weight, node)
        return known.count_hooks(weight) == 2  # the store's own

    def label(self, param: Tensor) -> str:
        raise NotImplementedError

    def watched_parameters(self) -> list[Tensor]:
        raise NotImplementedError

    def narrows(self, param: Tensor) -> bool:
        """Whether it keeps only some entries of this parameter's gradient."""
        return True

    def routes(self, param: Tensor) -> bool:
        """Whether its layers should form only the selected entries. Otherwise autograd forms the whole gradient."""
        raise NotImplementedError

    def choose(self, param: Tensor) -> Selection:
        """Return the selection that the coming step will use."""
        raise NotImplementedError

    def next_selection(self, param: Tensor, side: int) -> Selection | None:
        """Return that selection during the forward pass, if it needs only some features of this factor."""
        if not self.chooses_ahead:
            return None
        return selection if (selection := self.choose(param)).narrows(side) else None

    def for_backward(self, param: Tensor) -> Any:
        """Return the `Entries` that the running pass adds to."""
        raise NotImplementedError

    @contextmanager
    def accumulating(self, param: Tensor) -> Iterator[Any]:
        """Yield `Entries` to add to at once, for a caller that cannot leave a dense `.grad` to autograd."""
        yield self.for_backward(param)

    def after_reduction(self, shard: Tensor) -> None:
        """Called when FSDP2's ranks have added a pass's average to this shard's gradient."""

    def note_dense(self, param: Tensor) -> None:
        """Called when this parameter's dense gradient has been formed after all."""
        raise NotImplementedError


OWNERS: "weakref.WeakValueDictionary[int, GradientOwner]" = weakref.WeakValueDictionary()
_BY_MEMORY: "weakref.WeakValueDictionary[tuple[Any, ...], Tensor]" = weakref.WeakValueDictionary()


def owner_of(param: Any) -> GradientOwner | None:
    store = OWNERS.get(id(param))
    return store if store is not None and store.owner_is_alive else None


def take_over(members: Members, store: Part) -> None:
    """Stop any older optimizer from freeing the gradients that are now this store's."""
    for member in members:
        if (previous := owner_of(member.param)) is not None and previous is not store and previous.frees:
            previous.remove_hooks()


def _memory(tensor: Tensor) -> tuple[Any, ...]:
    return storage_id(tensor), tensor.storage_offset(), tensor.shape


def parameter_at(alias: Tensor) -> Tensor | None:
    """Return the parameter in this tensor's memory. The compiler may hand an operator an alias of it."""
    if owner_of(alias) is not None:
        return alias
    param = _BY_MEMORY.get(memory := _memory(alias))
    if param is None or _memory(param) != memory or owner_of(param) is None:
        owned = (each for store in set(OWNERS.values()) for each in store.watched_parameters())
        _BY_MEMORY.clear()
        _BY_MEMORY.update({_memory(each): each for each in owned if owner_of(each) is not None})
    return _BY_MEMORY.get(memory)


def _refuse_starved_step(optimizer: Any, *_: Any) -> None:
    groups = optimizer.param_groups  # wrappers share this list
    if not OWNERS or any(store.owner_is_alive and store.owner.param_groups is groups for store in set(OWNERS.values())):
        return
    for param in (param for group in groups for param in group["params"]):
        if (store := owner_of(param)) is not None and store.narrows(param) and param.grad is not None:
            raise RuntimeError(
                f"{type(optimizer).__name__} would get only a few entries of some gradients, because another "
                "optimizer with compact_grads=True takes them. Call remove_hooks() on that one first."
            )


@functools.cache
def guard_other_optimizers() -> None:
    register_optimizer_step_pre_hook(_refuse_starved_step)
