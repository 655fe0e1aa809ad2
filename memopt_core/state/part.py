"""What a method is given instead of inheriting it: a gradient store, observers, and state of the whole model."""

import weakref
from collections.abc import Iterator, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from memopt_core.options import Group
from memopt_core.state.member import Member

Members = Sequence[Member[Any]]


class Owner(Protocol):
    """The optimizer, as its parts see it."""

    defaults: dict[str, Any]
    param_groups: list[Group]
    replicated: bool
    process_group: "torch.distributed.ProcessGroup | None"

    @property
    def method(self) -> str: ...

    def members(self) -> Iterator[Member[Any]]: ...

    def checked_member(self, param: Tensor) -> Member[Any]: ...

    def step_alone(self, member: Member[Any]) -> None: ...

    def warn(self, message: str) -> None: ...


class Part:
    """A set of callbacks for the events of an optimizer's life. A copy of the optimizer gets new parts."""

    is_optimizer_state = False  # whether `state_bytes` counts the tensors that it holds

    def __init__(self, owner: Owner) -> None:
        self._owner = weakref.ref(owner)  # so that hooks go as soon as the optimizer does

    @property
    def owner(self) -> Owner:
        owner = self._owner()
        assert owner is not None
        return owner

    @property
    def owner_is_alive(self) -> bool:
        return self._owner() is not None

    def admit(self, members: Members) -> None:
        """Called with the parameters of new groups. An exception refuses them."""

    def attach(self, model: nn.Module) -> None:
        """Called with the model that the parameters belong to."""

    def remove_hooks(self) -> None:
        """Leave the model as it was before."""

    def restart(self) -> None:
        """Called when a load or a copy has replaced the groups and the state."""

    def prepare(self, members: Members) -> None:
        """Called before a step allocates any missing state. An exception refuses the step."""

    def begin(self, members: Members) -> None:
        """Called as the step begins. The members' counts include it, and no weight has moved."""

    def end(self, members: Members) -> None:
        """Called when the step has ended."""

    def summary(self) -> str:
        """Return what this part adds to the line that adapters log at set-up."""
        return ""

    def before_saving(self) -> None:
        """Write to the groups whatever must outlast this process."""

    def check_loaded(self, members: Members) -> str | None:
        """Return what is wrong with the loaded state that belongs to no one parameter."""
        return None

    def shared_bytes(self, members: Members) -> int:
        """Return the size of that state, once these parameters have stepped."""
        return 0
