"""Hooks that can be removed, and that go when their owner does."""

import weakref
from collections.abc import Callable
from typing import Any, Protocol

from torch import Tensor
from torch.utils.hooks import unserializable_hook

from memopt_core._compat import with_key


class RemovableHandle(Protocol):
    def remove(self) -> None: ...


def weakly(method: Callable[..., None]) -> Callable[..., None]:
    """Return a hook that does not keep the method's object alive."""
    reference = weakref.WeakMethod(method)
    return lambda *args: None if (alive := reference()) is None else alive(*args)


def _remove_all(handles: list[RemovableHandle]) -> None:
    while handles:
        handles.pop().remove()


class HookSet:
    def __init__(self) -> None:
        self._handles: list[RemovableHandle] = []
        weakref.finalize(self, _remove_all, self._handles)

    def add(self, handle: RemovableHandle) -> None:
        self._handles.append(handle)

    def _on_parameter(self, param: Tensor, register: Callable[[Any], RemovableHandle], hook: Any) -> None:
        if not (param.is_floating_point() or param.requires_grad):
            return
        trainable = param.requires_grad  # a frozen parameter takes no hook, but may be unfrozen later
        param.requires_grad_()
        # The compiler guards on the keys of a weight's hooks, and would otherwise compile equal blocks anew.
        self.add(with_key(register(hook), f"memopt {id(self)}"))
        param.requires_grad_(trainable)

    def before_accumulation(self, param: Tensor, hook: Callable[[Tensor], None]) -> None:
        """Call `hook(param)` before autograd adds to `.grad`, unless a routed layer has done the adding."""

        def unless_routed(grad: Tensor | None) -> None:
            if grad is not None or not getattr(param.grad, "takes_products", False):
                hook(param)

        self._on_parameter(param, param.register_hook, unserializable_hook(unless_routed))

    def after_accumulation(self, param: Tensor, hook: Callable[[Tensor], Any]) -> None:
        self._on_parameter(param, param.register_post_accumulate_grad_hook, hook)

    def remove(self) -> None:
        _remove_all(self._handles)
