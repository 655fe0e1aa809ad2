"""The base of the stores that take gradients in a hook on each parameter, which DDP must then leave alone."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

from torch import Tensor

from memopt_core.distributed.averaging import broadcast_, world_size
from memopt_core.distributed.shards import local
from memopt_core.gradients.hooks import HookSet
from memopt_core.gradients.replicas import Replicas
from memopt_core.gradients.store import GradientStore
from memopt_core.gradients.virtual import VirtualGradient
from memopt_core.options import OptionError
from memopt_core.state.member import Member
from memopt_core.state.part import Owner


def drop_virtual_gradients(params: dict[Tensor, str]) -> None:
    for param in params:
        if param.grad is not None and isinstance(local(param.grad), VirtualGradient):
            param.grad = None


class HookedStore(GradientStore):
    setting: ClassVar[str]  # what messages call it
    # By a parameter's id. Hooks look their store up here, so that a model refers to no optimizer.
    by_parameter: ClassVar["weakref.WeakValueDictionary[int, Any]"]

    def __init__(self, owner: Owner) -> None:
        super().__init__(owner)
        self._hooks = HookSet()
        self._watched: dict[Tensor, str] = {}  # with their labels
        weakref.finalize(self, drop_virtual_gradients, self._watched)

    def _watch(self, member: Member[Any], hook: Callable[[Tensor], None] | None) -> None:
        self.by_parameter[id(member.param)], self._watched[member.param] = self, member.label
        if hook is not None:
            self._hooks.after_accumulation(member.param, hook)

    def _unwatch(self) -> None:
        self._hooks.remove()
        for param in self._watched:
            del self.by_parameter[id(param)]
        self._watched.clear()

    def compact_parameters(self) -> list[Tensor]:
        """Return the parameters whose gradients DDP must leave alone."""
        return list(self._watched)

    def start_replicas(self, params: Sequence[Tensor] | None = None) -> None:
        """Copy the first rank's weights, and from now on average the gradients of `params`: by default, its own."""
        broadcast_([param for param in self._watched if param.requires_grad], self.owner.process_group)
        self.replicas = Replicas(self, list(self._watched) if params is None else params)

    def _refuse_unsynchronised(self) -> None:
        if self.replicas is None and self.owner.replicated and world_size(self.owner.process_group) > 1:
            raise OptionError(
                f"With several processes, {self.setting} would not be synchronised. Wrap the model with "
                "memopt_core.wrap_ddp(model, optimizer), use memopt_integrations.lightning under Lightning or Fabric, "
                "or set optimizer.replicated = False if each trains alone."
            )
