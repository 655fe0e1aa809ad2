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
        own, replacement = vars(owner).get(name), functools.partial(method, getattr(owner, name))
        setattr(owner, name, staticmethod(replacement) if isinstance(own, staticmethod) else replacement)
        self.on_removal(lambda: delattr(owner, name) if own is None else setattr(owner, name, own))

    def on_removal(self, undo: Callable[[], Any]) -> None:
        self._undo.append(undo)

    def remove(self) -> None:
        while self._undo:
            self._undo.pop()()
