"""Patching attributes of other libraries' objects, and putting them back."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

Original = Callable[..., Any]

_ABSENT = object()


class Overrides:
    """A set of patches. `remove()`, or the end of a `with` block, undoes them in reverse order."""

    def __init__(self) -> None:
        self._undo: list[Callable[[], Any]] = []

    def set(self, owner: Any, name: str, value: Any) -> "Overrides":
        """Replace an attribute. If someone else replaces it in turn, removal leaves theirs in place."""
        before = vars(owner).get(name, _ABSENT)

        def undo() -> None:
            if vars(owner).get(name) is value:
                delattr(owner, name) if before is _ABSENT else setattr(owner, name, before)

        setattr(owner, name, value)
        self.on_removal(undo)
        return self

    def add(self, owner: Any, name: str, method: Callable[..., Any]) -> "Overrides":
        """Wrap a function or method. `method` gets the original as its first argument."""
        original = getattr(owner, name)
        active = [functools.partial(method, original)]  # emptied on removal, since a later patch may still call ours

        @functools.wraps(original, updated=())
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            return (active[0] if active else original)(*args, **kwargs)

        is_static = isinstance(owner, type) and isinstance(inspect.getattr_static(owner, name), staticmethod)
        self.on_removal(active.clear)
        return self.set(owner, name, staticmethod(wrapper) if is_static else wrapper)

    def on_removal(self, undo: Callable[[], Any]) -> None:
        self._undo.append(undo)

    def remove(self) -> None:
        while self._undo:
            self._undo.pop()()

    def __enter__(self) -> "Overrides":
        return self

    def __exit__(self, *_: Any) -> None:
        self.remove()
