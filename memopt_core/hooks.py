"""Hooks that can be removed, and that go when their owner does."""

import weakref
from collections.abc import Callable
from typing import Any, TypeVar

from torch import Tensor
from torch._compile import _disable_dynamo
from torch.utils.hooks import RemovableHandle

Function = TypeVar("Function", bound=Callable[..., Any])


def never_compiled(function: Function) -> Function:
    """As `torch.compiler.disable`, which would import the compiler, and Triton with it, on the spot."""
    return _disable_dynamo(function)  # type: ignore[return-value]


def _remove_all(handles: list[RemovableHandle]) -> None:
    while handles:
        handles.pop().remove()


class HookSet:
    def __init__(self) -> None:
        self._handles: list[RemovableHandle] = []
        weakref.finalize(self, _remove_all, self._handles)

    def add(self, handle: RemovableHandle) -> None:
        self._handles.append(handle)

    def after_accumulation(self, param: Tensor, hook: Callable[[Tensor], Any]) -> None:
        trainable = param.requires_grad  # a frozen parameter takes no hook, but may be unfrozen later
        self.add(param.requires_grad_().register_post_accumulate_grad_hook(hook))
        param.requires_grad_(trainable)

    def remove(self) -> None:
        _remove_all(self._handles)
