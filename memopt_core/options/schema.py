"""Declaring an option, checking its value, and the schemas that each method's own extends."""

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

import torch
from torch import Tensor

from memopt_core.kernels import Backend
from memopt_core.kernels.interface import compute_dtype

T = TypeVar("T")

Betas = tuple[float, float]
Fragments = tuple[str, ...]
Indices = tuple[int, ...]

_COMPARISONS = {"above": operator.gt, "at_least": operator.ge, "below": operator.lt, "at_most": operator.le}
_KIND_NAMES: dict[Any, str] = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    Betas: "two numbers",
    Fragments: "a list of name fragments",
    Indices: "a list of numbers and ranges, such as 5-9",
}
OptionsT = TypeVar("OptionsT", bound="Options")
Group = dict[str, Any]

_REMEMBERED = 4096
_checked: dict[tuple[type, str], dict[str, Any]] = {}  # every step reads every group, and few ever change


class OptionError(ValueError):
    """An option, or a combination of them, that cannot be right."""


def option(
    default: T,
    help: str,
    *,
    per_group: bool = True,
    saved: bool = True,
    fixed: bool = False,
    by_name: T | None = None,
    **bounds: float,
) -> T:
    """Declare an option. `bounds` are any of `above`, `at_least`, `below` and `at_most`.

    An option that is not `saved` says how this process runs, so loading a checkpoint leaves it alone.
    A `fixed` one says how the state is read, so it cannot change once there is state.
    `by_name` is the default where a method is chosen by its name, if the class must keep its authors' own.
    """
    metadata = {
        "help": help,
        "per_group": per_group,
        "saved": saved,
        "fixed": fixed,
        "bounds": bounds,
        "by_name": by_name,
    }
    return dataclasses.field(default=default, metadata=metadata)


@dataclass(frozen=True)
class OptionSpec:
    name: str
    kind: Any  # bool, int, float, str (one of `choices`), Betas, Fragments or Indices
    default: Any
    choices: tuple[str, ...]
    help: str
    per_group: bool
    saved: bool
    bounds: Mapping[str, float]
    fixed: bool = False
    optional: bool = False  # whether it may be None
    by_name: Any = None

    @property
    def default_by_name(self) -> Any:
        return self.default if self.by_name is None else self.by_name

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
        if value is None and self.optional:
            return None
        if self.kind in (int, float):
            return self._number(value, self.kind)
        if self.kind == Betas and isinstance(value, tuple | list) and len(value) == 2:
            return tuple(self._number(beta, float) for beta in value)
        if self.kind == Fragments and isinstance(value, Iterable):
            fragments = [value] if isinstance(value, str) else list(value)
            if all(isinstance(fragment, str) and fragment for fragment in fragments):
                return tuple(sorted(fragment.lower() for fragment in fragments))
        if self.kind == Indices and isinstance(value, Iterable) and not isinstance(value, str):
            return tuple(sorted({self._number(index, int) for index in value}))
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
        if optional := type(None) in arguments:
            kind = arguments[0]
        if typing.get_origin(kind) is Literal:
            kind, choices = str, typing.get_args(kind)
        specs[field.name] = OptionSpec(field.name, kind, field.default, choices, optional=optional, **field.metadata)
    return specs


@dataclass(frozen=True)
class Options:
    """The options that every method takes."""

    lr: float = option(1e-3, "Learning rate", at_least=0)
    weight_decay: float = option(0.0, "Decoupled weight decay", at_least=0)
    seed: int = option(0, "Seed of the optimizer's own randomness", at_least=0)
    log_every: int = option(
        100, "Steps between records of `stats()`; 0 for never", at_least=0, per_group=False, saved=False
    )

    @classmethod
    def specs(cls) -> dict[str, OptionSpec]:
        return specs_of(cls)  # type: ignore[arg-type]

    @classmethod
    def spec(cls, name: str) -> OptionSpec:
        if name not in cls.specs():
            method, meant = cls.__name__.removesuffix("Options"), "rank" if name == "r" else name  # as peft spells it
            raise OptionError(f"{method} has no option {name!r}. {suggestion(meant, cls.specs())}")
        return cls.specs()[name]

    @classmethod
    def validated(cls: type[OptionsT], values: Mapping[str, Any]) -> OptionsT:
        options = cls(**{name: cls.spec(name).checked(value) for name, value in values.items()})
        options.check_combination()
        return options

    @classmethod
    def of_group(cls: type[OptionsT], group: Mapping[str, Any]) -> OptionsT:
        """Return a group's options as they are now, after whatever a scheduler or the user has written."""
        values = {name: group[name] for name in cls.specs()}
        lr = values.pop("lr")
        key = cls, repr(values)
        if key not in _checked:
            if len(_checked) >= _REMEMBERED:
                _checked.clear()
            options = cls.validated(values)
            _checked[key] = {name: getattr(options, name) for name in values}
        return cls(lr=float(lr), **_checked[key])

    @classmethod
    def resolved(cls, group: Group) -> Group:
        """Return the group as a checkpoint holds it: with the value that each None stands for today, if it has one."""
        return group

    @classmethod
    def respelled(cls, group: Group, defaults: Mapping[str, Any]) -> Group:
        """Return the group, with any other spelling of an option replaced by ours."""
        return group

    @property
    def dense_adam(self) -> tuple[float, Betas, float]:
        """The `lr`, `betas` and `eps` of the parameters that get plain AdamW."""
        return self.lr, (0.9, 0.999), 1e-8

    def moment_dtype(self, weights: torch.dtype) -> torch.dtype:
        return compute_dtype(weights)

    def sharding_obstacle(self) -> str | None:
        """Return why these options cannot be right under FSDP2, and what to do instead."""
        return None

    def check_combination(self) -> None:
        """Refuse values that are each valid but cannot be right together."""

    def refuse_idle(self, names: Iterable[str], remedy: str) -> None:
        """Refuse options that were changed although the others leave them without effect."""
        for name in names:
            if getattr(self, name) != self.spec(name).default:
                raise OptionError(f"{name} would have no effect. Remove it, or {remedy}.")


@dataclass(frozen=True)
class KernelOptions(Options):
    backend: Backend = option("auto", "Kernels; `auto` takes the fastest for each tensor", saved=False)


@dataclass(frozen=True)
class AdamOptions(KernelOptions):
    betas: Betas = option((0.9, 0.999), "Decay rates of the two moments", at_least=0, below=1)
    eps: float = option(1e-8, "Added to the denominator", at_least=1e-30)

    @property
    def dense_adam(self) -> tuple[float, Betas, float]:
        return self.lr, self.betas, self.eps
