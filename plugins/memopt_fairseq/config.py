"""An optimizer's flags and Hydra configuration, made from its schema."""

import argparse
import dataclasses
import functools
from collections.abc import Iterator
from typing import Any, Optional

from fairseq.dataclass import FairseqDataclass
from fairseq.dataclass.utils import gen_parser_from_dataclass
from fairseq.registry import REGISTRIES
from omegaconf import II, ListConfig

from memopt_core import OptionError
from memopt_core.binding import Betas, Entry, Fragments, Indices, OptionSpec, parse_value

# fairseq's own spelling, or a name that its flags leave free.
_FIELD_NAMES = {
    "betas": "adam_betas",
    "eps": "adam_eps",
    "warmup_steps": "local_warmup_steps",
    "power": "local_power",
    "layers": "column_layers",  # fairseq's Transformer takes any `layers` among the flags for its depth
}
_ALIASES = {"weight_decay": ["--wd"]}
_INHERITED = {"lr": (list[float], II("optimization.lr")), "seed": (int, II("common.seed"))}


def _own_options(entry: Entry) -> Iterator[tuple[str, OptionSpec]]:
    for name, spec in entry.schema.specs().items():
        if name not in (*_INHERITED, "accumulation_steps"):  # the last is `--update-freq`
            yield _FIELD_NAMES.get(name, name), spec


def _flag(field: str) -> str:
    return "--" + field.replace("_", "-")


def _as_field(value: Any) -> Any:
    return ",".join(map(str, value)) or "()" if isinstance(value, tuple) else value


def _default(spec: OptionSpec) -> Any:
    return None if spec.name == "compact_grads" else _as_field(spec.default_by_name)  # None lets the binding decide


def config_class(entry: Entry) -> type:
    fields = [(name, kind, dataclasses.field(default=source)) for name, (kind, source) in _INHERITED.items()]
    for field, spec in _own_options(entry):
        kind: Any = Any if spec.kind in (Betas, Fragments, Indices) else spec.kind
        kind = Optional[kind] if _default(spec) is None else kind  # noqa: UP045  (the form that fairseq reads)
        fields.append((field, kind, dataclasses.field(default=_default(spec), metadata={"help": spec.help})))
    return dataclasses.make_dataclass(f"{entry.optimizer.__name__}Config", fields, bases=(FairseqDataclass,))


def _flag_value(spec: OptionSpec, text: str) -> Any:
    try:
        return _as_field(parse_value(spec, text))
    except OptionError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _clash(entry: Entry, flag: str) -> OptionError:
    return OptionError(
        f"{flag} is a flag of both {entry.name} and another part of this run. "
        "Use fairseq-hydra-train, where each part has its own section."
    )


def add_flags(entry: Entry, parser: argparse.ArgumentParser) -> None:
    """Add a method's flags. fairseq's generator drops clashes silently, and inverts booleans that default to true."""
    group = parser.add_argument_group(f"{entry.name} (memopt)")
    for field, spec in _own_options(entry):
        flags = [_flag(field), *_ALIASES.get(field, [])]
        existing = parser._option_string_actions.get(flags[0])
        if existing is not None and getattr(existing, "memopt", False):
            continue  # some commands parse twice
        if existing is not None:
            raise _clash(entry, flags[0])
        kind: dict[str, Any] = {"type": functools.partial(_flag_value, spec)}
        kind = {"action": argparse.BooleanOptionalAction} if spec.kind is bool else kind
        action = group.add_argument(*flags, default=_default(spec), help=spec.help.replace("%", "%%"), **kind)
        action.memopt = True  # type: ignore[attr-defined]


def refuse_later_clashes(entry: Entry, flags: argparse.Namespace) -> None:
    """Raise if a flag of ours clashes with one that is added later, such as a scheduler's, which would be lost."""
    others = argparse.ArgumentParser(conflict_handler="resolve")
    for kind, registry in REGISTRIES.items():
        part = registry["registry"].get(getattr(flags, kind, None))
        if kind != "optimizer" and hasattr(part, "add_args"):
            part.add_args(others)
        elif kind != "optimizer" and getattr(part, "__dataclass", None):
            gen_parser_from_dataclass(others, getattr(part, "__dataclass")())
    for field, _ in _own_options(entry):
        if _flag(field) in others._option_string_actions:
            raise _clash(entry, _flag(field))


def options_from(entry: Entry, config: Any) -> dict[str, Any]:
    """Return the constructor's keywords, without those that are left to the binding."""
    options = {"lr": config.lr[0], "seed": config.seed}
    for field, spec in _own_options(entry):
        value = getattr(config, field)
        if isinstance(value, str):
            options[spec.name] = parse_value(spec, value)
        elif value is not None:
            options[spec.name] = list(value) if isinstance(value, ListConfig) else value
    return options
