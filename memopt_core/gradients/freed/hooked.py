"""What both stores share: a hook on each parameter, which DDP must then leave alone."""

import weakref
from typing import Any, ClassVar

from torch import Tensor

from memopt_core._compat import never_compiled
from memopt_core.distributed.averaging import broadcast_, world_size
from memopt_core.gradients.hooks import HookSet
from memopt_core.gradients.replicas import Replicas
from memopt_core.gradients.stand_in import StandIn
from memopt_core.gradients.store import GradientStore
from memopt_core.options import OptionError
from memopt_core.state.member import Member
from memopt_core.state.part import Members, Owner

_STORES: "weakref.WeakValueDictionary[int, HookedStore]" = weakref.WeakValueDictionary()  # by a parameter's id


@never_compiled
def _after_accumulation(param: Tensor) -> None:
    store = _STORES.get(id(param))
    if store is not None and store.owner_is_alive and param.grad is not None:
        if store.owner.replicated and store.replicas is None and world_size(store.owner.process_group) > 1:
            raise OptionError(
                f"With several processes, grad_storage={store.storage!r} would not be synchronised. Wrap the model "
                "with memopt_core.wrap_ddp(model, optimizer), use memopt_integrations.lightning under Lightning or "
                "Fabric, or set optimizer.replicated = False if each trains alone."
            )
        store.take(param)


def take_over(members: Members, store: GradientStore) -> None:
    """An older optimizer must not go on taking what is now this store's."""
    for member in members:
        if (previous := _STORES.get(id(member.param))) is not None and previous is not store:
            previous.remove_hooks()


def _drop_stand_ins(params: dict[Tensor, None]) -> None:
    for param in params:
        if isinstance(param.grad, StandIn):
            param.grad = None


class HookedStore(GradientStore):
    storage: ClassVar[str]

    def __init__(self, owner: Owner) -> None:
        super().__init__(owner)
        self._hooks = HookSet()
        self._watched: dict[Tensor, None] = {}
        self._is_off = False
        weakref.finalize(self, _drop_stand_ins, self._watched)

    def watches(self, member: Member[Any]) -> bool:
        raise NotImplementedError

    def take(self, param: Tensor) -> None:
        """The running pass has just added to this parameter's `.grad`."""
        raise NotImplementedError

    def admit(self, members: Members) -> None:
        for member in () if self._is_off else filter(self.watches, members):
            _STORES[id(member.param)], self._watched[member.param] = self, None
            self._hooks.after_accumulation(member.param, _after_accumulation)

    def _unhook(self) -> None:
        self._hooks.remove()
        for param in self._watched:
            del _STORES[id(param)]
        self._watched.clear()

    def restart(self) -> None:
        self._unhook()
        take_over(members := [] if self._is_off else list(self.owner.members()), self)
        self.admit(members)

    def remove_hooks(self) -> None:
        _drop_stand_ins(self._watched)
        self._unhook()
        self._is_off, self.replicas = True, None

    def begin_run(self) -> None:
        self._is_off = False
        self.restart()

    def end_run(self) -> None:
        self.remove_hooks()

    def sharding_obstacle(self, member: Member[Any]) -> str | None:
        return "FSDP2 owns the gradient's memory; use grad_storage='dense'"

    def compact_parameters(self) -> list[Tensor]:
        return list(self._watched)

    @property
    def talks_to_replicas(self) -> bool:
        return bool(self._watched)

    def start_replicas(self, replicas: Replicas | None = None) -> None:
        broadcast_([param for param in self._watched if param.requires_grad], self.owner.process_group)
        self.replicas = replicas or Replicas(self, list(self._watched))
