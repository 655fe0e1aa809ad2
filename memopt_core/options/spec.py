"""One option: its declaration, and the values that it accepts."""

import dataclasses
import difflib
import functools
import numbers
import operator
import sys
import typing
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

from torch import Tensor

T = TypeVar("T")

Betas = tuple[float, float]
Fragments = tuple[str, ...]

_COMPARISONS = {"above": operator.gt, "at_least": operator.ge, "below": operator.lt, "at_most": operator.le}
_KIND_NAMES: dict[Any, str] = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    Betas: "two numbers",
    Fragments: "a list of name fragments",
}


class OptionError(ValueError):
    """An option, or a combination of them, that cannot be right."""


def option(
    default: T,
    help: str,
    *,
    per_group: bool = True,
    saved: bool = True,
    fixed: bool = False,
    added: bool = False,
    **bounds: float,
) -> T:
    """Declare an option. `bounds` are any of `above`, `at_least`, `below` and `at_most`.

    An option that is not `saved` says how this process runs, so loading a checkpoint leaves it alone.
    A `fixed` one says how the state is read, so it cannot change once there is state.
    One `added` to a released method is absent from a group while it has its default, because
    `torch.distributed.checkpoint` refuses a checkpoint that lacks any of a group's keys.
    """
    metadata = {"help": help, "per_group": per_group, "saved": saved, "fixed": fixed, "added": added, "bounds": bounds}
    return dataclasses.field(default=default, metadata=metadata)


@dataclass(frozen=True)
class OptionSpec:
    name: str
    kind: Any  # bool, int, float, str (one of `choices`), Betas or Fragments
    default: Any
    choices: tuple[str, ...]
    help: str
    per_group: bool
    saved: bool
    bounds: Mapping[str, float]
    fixed: bool = False
    added: bool = False

    @property
    def accepts(self) -> str:
        """The valid values, in words."""
        if self.choices:
            return "one of " + ", ".join(self.choices)
        limits = " and ".join(f"{word.replace('_', ' ')} {bound:g}" for word, bound in self.bounds.items())
        return _KIND_NAMES[self.kind] + (f", {limits}" if limits else "")

    def refusal(self, value: object) -> OptionError:
        return OptionError(f"{self.name} must be {self.accepts}; got {value!r}.")

    def checked(self, value: Any) -> Any:
        """Return `value` as a plain Python value, which `torch.load(weights_only=True)` can read back."""
        if value is None and self.default is None:
            return None
        if self.kind in (int, float):
            return self._number(value, self.kind)
        if self.kind == Betas and isinstance(value, tuple | list) and len(value) == 2:
            return tuple(self._number(beta, float) for beta in value)
        if self.kind == Fragments and isinstance(value, Iterable):
            fragments = [value] if isinstance(value, str) else list(value)
            if all(isinstance(fragment, str) and fragment for fragment in fragments):
                return tuple(sorted(fragment.lower() for fragment in fragments))
        if self.kind is bool and isinstance(value, bool):
            return value
        if (word := str(value).removeprefix("torch.")) in self.choices:
            return word
        raise self.refusal(value)

    def _number(self, value: Any, kind: type) -> Any:
        number: Any = value.item() if isinstance(value, Tensor) and value.numel() == 1 else value
        if (
            isinstance(number, bool)
            or not isinstance(number, numbers.Real)
            or not -sys.float_info.max <= number <= sys.float_info.max  # type: ignore[operator]
            or (kind is int and number % 1 != 0)
            or not all(_COMPARISONS[word](number, bound) for word, bound in self.bounds.items())
        ):
            raise self.refusal(value)
        return kind(number)


def suggestion(word: str, known: Iterable[str]) -> str:
    names = sorted(known)
    close = difflib.get_close_matches(word, names, n=1)
    return f"Did you mean {close[0]!r}?" if close else f"Choose from: {', '.join(names)}."


@functools.cache
def specs_of(schema: type) -> dict[str, OptionSpec]:
    hints = typing.get_type_hints(schema)
    specs = {}
    for field in dataclasses.fields(schema):
        kind, arguments, choices = hints[field.name], typing.get_args(hints[field.name]), ()
        if type(None) in arguments:
            kind = arguments[0]
        if typing.get_origin(kind) is Literal:
            kind, choices = str, typing.get_args(kind)
        specs[field.name] = OptionSpec(field.name, kind, field.default, choices, **field.metadata)
    return specs
