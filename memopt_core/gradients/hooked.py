"""The base of the stores that take gradients in a hook on each parameter, which DDP must then leave alone."""

import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, ClassVar

import torch
from torch import Tensor

from memopt_core._compat import gradient_is_shared, never_compiled
from memopt_core.distributed.averaging import broadcast_, world_size
from memopt_core.distributed.shards import local
from memopt_core.gradients.hooks import HookSet, weakly
from memopt_core.gradients.replicas import Replicas
from memopt_core.gradients.store import GradientStore
from memopt_core.gradients.virtual import VirtualGradient, assigned_tensor
from memopt_core.options import OptionError
from memopt_core.state.member import Member
from memopt_core.state.part import Owner


def has_virtual_gradient(param: Tensor) -> bool:
    return param.grad is not None and isinstance(local(param.grad), VirtualGradient)


def drop_virtual_gradients(params: dict[Tensor, str]) -> None:
    for param in filter(has_virtual_gradient, params):
        param.grad = None


def _has_dense_gradient(param: Tensor) -> bool:
    """Whether `.grad` is an ordinary tensor. One from `create_graph=True` must keep its graph, and does not count."""
    grad = param.grad
    if grad is None or has_virtual_gradient(param):
        return False
    return grad.layout == torch.strided and not grad.requires_grad


def holds_users_tensor(param: Tensor) -> bool:
    """Whether `.grad` is a dense tensor that the user assigned and still holds, and so must remain the gradient."""
    if isinstance(param.grad, VirtualGradient) and assigned_tensor(param.grad) is not None:
        param.grad = assigned_tensor(param.grad)
    return _has_dense_gradient(param) and gradient_is_shared(param)


class HookedStore(GradientStore):
    setting: ClassVar[str]  # what messages call it
    # By a parameter's id. Hooks look their store up here, so that a model refers to no optimizer.
    by_parameter: ClassVar["weakref.WeakValueDictionary[int, Any]"]

    def __init__(self, owner: Owner) -> None:
        super().__init__(owner)
        self._hooks = HookSet()
        self._watched: dict[Tensor, str] = {}  # with their labels
        self._stay_dense: set[Tensor] = set()  # in the running pass
        self._last_assigned: Tensor | None = None
        weakref.finalize(self, drop_virtual_gradients, self._watched)

    def _watch(self, member: Member[Any], hook: Callable[[Tensor], None] | None) -> None:
        self.by_parameter[id(member.param)], self._watched[member.param] = self, member.label
        if hook is not None:
            self._hooks.before_accumulation(member.param, never_compiled(weakly(self._before_accumulation)))
            self._hooks.after_accumulation(member.param, hook)

    def _unwatch(self) -> None:
        self._hooks.remove()
        for param in self._watched:
            del self.by_parameter[id(param)]
        self._watched.clear()

    # Dense gradients

    def _compress(self, param: Tensor) -> Any:
        """Put a virtual gradient in the place of `.grad`, and return its contents."""

    def _before_accumulation(self, param: Tensor) -> None:
        """Decide now, since autograd's own reference to a new gradient would look like the user's."""
        (self._stay_dense.add if self._keeps_dense(param) else self._stay_dense.discard)(param)

    def _keeps_dense(self, param: Tensor) -> bool:
        if is_users := holds_users_tensor(param):
            self.owner.warn(
                f"A dense tensor was assigned to a `.grad`, and is still in use. Despite {self.setting}, it stays "
                "dense until zero_grad() sets it to None."
            )
        return is_users

    def compress_new_gradient(self, param: Tensor) -> bool:
        """Compress a dense gradient that the running pass has just left, and return whether there was one."""
        if is_new := _has_dense_gradient(param) and param not in self._stay_dense:
            self._compress(param)
        self._note_backward()
        return is_new

    def note_assignment(self, param: Tensor) -> None:
        """Compress the gradient that was assigned before this one, so that a loop over all holds few dense at once."""
        previous, self._last_assigned = self._last_assigned, param
        if previous in self._watched and _has_dense_gradient(previous) and not gradient_is_shared(previous):
            self._compress(previous)

    # Replicas

    def _note_backward(self) -> None:
        if self.replicas is not None:
            self.replicas.during_backward()

    @contextmanager
    def _keeping_users_tensors(self, params: Sequence[Tensor]) -> Iterator[None]:
        """Let gradients be compressed for a while, as every rank must send the same form."""
        held = {param: param.grad for param in params if param in self._watched and holds_users_tensor(param)}
        yield
        for param, grad in held.items():
            param.grad = grad.copy_(param.grad)  # type: ignore[union-attr, arg-type]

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
