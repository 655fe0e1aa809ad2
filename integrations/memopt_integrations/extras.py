"""Turning a missing optional dependency into the command that installs it."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"{error}. It comes with memopt's {extra!r} extra: run `pip install '.[{extra}]'` in memopt's checkout.",
            name=error.name,
        ) from error
