"""The schemas that the methods' own extend."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from memopt_core.kernels import Backend
from memopt_core.kernels.interface import compute_dtype
from memopt_core.options.spec import Betas, OptionError, OptionSpec, option, specs_of, suggestion

OptionsT = TypeVar("OptionsT", bound="Options")
Group = dict[str, Any]

_REMEMBERED = 4096
_checked: dict[tuple[type, str], dict[str, Any]] = {}  # every step reads every group, and few ever change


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
        values = {name: group[name] for name, spec in cls.specs().items() if name in group or not spec.added}
        lr = values.pop("lr")
        key = cls, repr(values)
        if key not in _checked:
            if len(_checked) >= _REMEMBERED:
                _checked.clear()
            options = cls.validated(values)
            _checked[key] = {name: getattr(options, name) for name in values}
        return cls(lr=float(lr), **_checked[key])

    @classmethod
    def drop_unused(cls, group: Group) -> None:
        for name, spec in cls.specs().items():
            if spec.added and group.get(name) == spec.default:
                del group[name]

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
