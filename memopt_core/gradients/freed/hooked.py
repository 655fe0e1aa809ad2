"""The base of the stores that take each dense gradient as soon as it exists."""

import weakref
from typing import Any, ClassVar

from torch import Tensor

from memopt_core._compat import never_compiled
from memopt_core.gradients.hooked import HookedStore, drop_virtual_gradients
from memopt_core.gradients.store import GradientStore
from memopt_core.options import OptionError
from memopt_core.state.member import Member
from memopt_core.state.part import Members, Owner, Part

NOT_UNDER_FSDP = (
    "FSDP2 owns the gradient's memory; use grad_storage='dense'. Under FSDP2 no method can release gradients, "
    "and only column_adafactor holds them in int8"
)


@never_compiled
def _after_accumulation(param: Tensor) -> None:
    store = FreeingStore.by_parameter.get(id(param))
    if store is not None and store.owner_is_alive and param.grad is not None:
        store._refuse_unsynchronised()
        store.take(param)


def take_over(members: Members, store: GradientStore) -> None:
    """Stop any older optimizer from taking the gradients that are now this store's."""
    for member in members:
        if (previous := FreeingStore.by_parameter.get(id(member.param))) is not None and previous is not store:
            previous.remove_hooks()


class FreeingStore(HookedStore):
    by_parameter: ClassVar["weakref.WeakValueDictionary[int, Any]"] = weakref.WeakValueDictionary()
    _is_off = False

    def watches(self, member: Member[Any]) -> bool:
        return True

    def take(self, param: Tensor) -> None:
        """Consume the gradient that the running pass has just added to this parameter's `.grad`."""
        raise NotImplementedError

    def admit(self, members: Members) -> None:
        for member in () if self._is_off else filter(self.watches, members):
            self._watch(member, _after_accumulation)

    def restart(self) -> None:
        self._unwatch()
        take_over(members := [] if self._is_off else list(self.owner.members()), self)
        self.admit(members)

    def remove_hooks(self) -> None:
        drop_virtual_gradients(self._watched)
        self._unwatch()
        self._is_off, self.replicas = True, None

    def begin_run(self) -> None:
        """Put the hooks back, after `remove_hooks()`."""
        self._is_off = False
        self.restart()


class FixedStorage(Part):
    """Refuses a change of `grad_storage`, which chose the store."""

    def __init__(self, owner: Owner) -> None:
        super().__init__(owner)
        self._storage = owner.defaults["grad_storage"]

    def prepare(self, members: Members) -> None:
        if any(member.options.grad_storage != self._storage for member in members):
            raise OptionError(
                f"This optimizer was made with grad_storage={self._storage!r}. To change that, make a new one, "
                "and load this one's state_dict() into it."
            )
