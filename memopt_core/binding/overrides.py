"""Replacing methods on one object, and putting them back."""

import functools
from collections.abc import Callable
from typing import Any

Original = Callable[..., Any]


class Overrides:
    def __init__(self) -> None:
        self._undo: list[Callable[[], Any]] = []

    def add(self, owner: Any, name: str, method: Callable[..., Any]) -> None:
        """`method` gets the original as its first argument."""
        original, was_own = getattr(owner, name), name in vars(owner)
        setattr(owner, name, functools.partial(method, original))
        self.on_removal(lambda: setattr(owner, name, original) if was_own else delattr(owner, name))

    def on_removal(self, undo: Callable[[], Any]) -> None:
        self._undo.append(undo)

    def remove(self) -> None:
        while self._undo:
            self._undo.pop()()
