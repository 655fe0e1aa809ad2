"""Which store takes each parameter's gradient.

The hooks are plain functions that look their parameter up here. So a model refers to no optimizer, and a copy
of the model is an ordinary one.
"""

import functools
import weakref
from typing import Any

from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_pre_hook

from memopt_core.gradients.selection import Selection
from memopt_core.state.part import Part


class CompactOwner(Part):
    """What a routed layer asks of the store that takes its weight's gradient."""

    def label(self, param: Tensor) -> str:
        raise NotImplementedError

    def compact_parameters(self) -> list[Tensor]:
        raise NotImplementedError

    def choose(self, param: Tensor) -> Selection:
        """Return the selection that the coming step will use."""
        raise NotImplementedError

    def next_selection(self, param: Tensor, side: int) -> Selection | None:
        """Return that selection during the forward pass, if it needs only some features of this factor."""
        return selection if (selection := self.choose(param)).narrows(side) else None

    def for_backward(self, param: Tensor) -> Any:
        """Return the `Entries` that the running pass adds to."""
        raise NotImplementedError

    def note_dense(self, param: Tensor) -> None:
        """Called when this parameter's dense gradient has been formed after all."""
        raise NotImplementedError


OWNERS: "weakref.WeakValueDictionary[int, CompactOwner]" = weakref.WeakValueDictionary()
_BY_ADDRESS: "weakref.WeakValueDictionary[int, Tensor]" = weakref.WeakValueDictionary()


def owner_of(param: Any) -> CompactOwner | None:
    store = OWNERS.get(id(param))
    return store if store is not None and store.owner_is_alive else None


def parameter_at(alias: Tensor) -> Tensor:
    """Return the parameter in this tensor's memory. The compiler may hand an operator an alias of it."""
    if owner_of(alias) is not None:
        return alias
    param = _BY_ADDRESS.get(alias.data_ptr())
    if param is None or param.data_ptr() != alias.data_ptr() or owner_of(param) is None:
        _BY_ADDRESS.update(
            {each.data_ptr(): each for store in set(OWNERS.values()) for each in store.compact_parameters()}
        )
        param = _BY_ADDRESS.get(alias.data_ptr())
    if param is None or (param.data_ptr(), param.shape) != (alias.data_ptr(), alias.shape):
        raise RuntimeError("This compiled model ran on weights that its optimizer lacks. Set compact_grads=False.")
    return param


def _refuse_starved_step(optimizer: Any, *_: Any) -> None:
    groups = optimizer.param_groups  # wrappers share this list
    if not OWNERS or any(store.owner_is_alive and store.owner.param_groups is groups for store in set(OWNERS.values())):
        return
    for param in (param for group in groups for param in group["params"]):
        if owner_of(param) is not None and param.grad is not None:
            raise RuntimeError(
                f"{type(optimizer).__name__} would get only a few entries of some gradients, because another "
                "optimizer with compact_grads=True takes them. Call remove_hooks() on that one first."
            )


@functools.cache
def guard_other_optimizers() -> None:
    register_optimizer_step_pre_hook(_refuse_starved_step)
