"""Options written as text, such as `k_init=0.02, betas=(0.9, 0.99)`."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from memopt_core.options.schema import Betas, Fragments, Indices, OptionError, Options, OptionSpec

_LONGEST_SPAN = 1 << 20
_TRUTH = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
# A value runs up to the next `name=`, so the commas and spaces inside it need no quoting.
_NAME = re.compile(r"(?:^|[,\s])\s*([A-Za-z_][\w-]*)\s*=")


def _unwrap(text: str, pairs: tuple[str, ...]) -> str:
    text = text.strip()
    return text[1:-1] if len(text) > 1 and text[0] + text[-1] in pairs else text


def _unquote(text: str) -> str:
    inside = _unwrap(text, ("''", '""'))
    return text.strip() if set(inside) & set("'\"") else inside


def _items(text: str) -> list[str]:
    inside = _unwrap(text, ("()", "[]", "{}"))
    items = [_unquote(item) for item in re.split(r"[,\s]+", inside) if item]
    if not text or any(set(item) & set("()[]{}'\"=") for item in items):
        raise ValueError(text)
    return items


def _number(text: str) -> float:
    return int(text) if text.isdecimal() else float(text)


def _span(text: str) -> range:
    first, _, last = text.partition("-")
    if not 0 < len(span := range(int(first), int(last or first) + 1)) <= _LONGEST_SPAN:
        raise ValueError(text)
    return span


def parse_value(spec: OptionSpec, text: str) -> Any:
    word = _unquote(text)
    value: Any
    try:
        if spec.optional and word.lower() == "none":
            value = None
        elif spec.kind is bool:
            value = _TRUTH[word.lower()]
        elif spec.kind in (int, float):
            value = _number(word)
        elif spec.kind == Betas:
            value = tuple(map(float, _items(word)))
        elif spec.kind == Indices:
            value = [index for item in _items(word) for index in _span(item)]
        else:
            value = _items(word) if spec.kind == Fragments else word.lower()
    except (KeyError, ValueError):
        raise spec.refusal(text.strip()) from None
    return spec.checked(value)


def split_options(text: str | None) -> dict[str, str]:
    before, *pieces = _NAME.split(text or "")
    if before.strip(", "):
        raise OptionError(f"Cannot read {before.strip()!r}. Write options as name=value,name=value.")
    values = {}
    for name, value in zip(pieces[::2], pieces[1::2], strict=True):
        if name in values:
            raise OptionError(f"{name} is given twice.")
        values[name] = value.strip().rstrip(", ")
    return values


def _pairs(given: Any) -> list[tuple[str, Any]]:
    if isinstance(given, Mapping):
        return list(given.items())
    if isinstance(given, str | None):
        return list(split_options(given).items())
    if not isinstance(given, Iterable):
        raise OptionError(f"Cannot read {given!r}. Write options as name=value, or as a mapping.")
    return [pair for item in given for pair in _pairs(item)]


def parse_options(schema: type[Options], text: Any, extra: Iterable[OptionSpec] = ()) -> dict[str, Any]:
    """Read options from text, or from a YAML file's mapping or list. `extra` are an integration's own options."""
    options, own = {}, {spec.name: spec for spec in extra}
    for name, value in _pairs(text):
        spec = own.get(name) or schema.spec(str(name))
        if name in options:
            raise OptionError(f"{name} is given twice.")
        options[name] = parse_value(spec, value) if isinstance(value, str) else spec.checked(value)
    return options
