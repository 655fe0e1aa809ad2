"""Reading a parameter group as a user wrote it."""

import dataclasses
import difflib
from typing import Any

from torch import Tensor

from memopt_core.engine.roles import role_by_name
from memopt_core.options import Group, OptionError, Options
from memopt_core.state.checkpoint import PER_PARAMETER_KEYS

# A group may carry labels of the user's own, but these would be instructions that we do not follow.
_FOREIGN_OPTIONS = {
    *("amsgrad", "maximize", "momentum", "nesterov", "dampening", "correct_bias", "betas", "eps"),
    *("rank", "scale", "proj_type", "update_proj_gap", "k_init", "density", "sparse", "enable_lowrank"),
}


def _split_names(group: Group) -> tuple[list[Tensor], list[str]]:
    entries = group["params"]
    if isinstance(entries, set):
        raise TypeError("A group's params must be a list: the order of a set changes between runs.")
    entries = [entries] if isinstance(entries, Tensor) else list(entries)
    params = [entry[1] if isinstance(entry, tuple) else entry for entry in entries]
    names = [entry[0] if isinstance(entry, tuple) else "" for entry in entries]
    names = list(group.get("names") or group.get("param_names") or names)
    if len(names) != len(params):
        raise OptionError(f"A group has {len(names)} names for {len(params)} parameters.")
    return params, names


def _check_keys(group: Group, schema: type[Options], defaults: dict[str, Any], switch: str | None) -> None:
    known = {*schema.specs(), *([switch] if switch else [])}
    for key in group.keys() - known - {"params", "name", "param_names", *PER_PARAMETER_KEYS}:
        if close := difflib.get_close_matches(key, known, n=1, cutoff=0.8):
            raise OptionError(f"A group has the unknown option {key!r}. Did you mean {close[0]!r}?")
        if key in _FOREIGN_OPTIONS:
            schema.spec(key)
    for name, spec in schema.specs().items():
        if not spec.per_group and name in group and spec.checked(group[name]) != defaults[name]:
            raise OptionError(f"{name} holds for the whole optimizer. Pass it to the constructor, not in a group.")
    if switch and not isinstance(group.get(switch), bool | None):
        raise OptionError(f"A group's {switch} must be true or false; got {group[switch]!r}.")


def normalised_group(group: Group, schema: type[Options], defaults: dict[str, Any], switch: str | None) -> Group:
    """Return a copy with every option present and checked, and a name (perhaps empty) and role per parameter."""
    if not isinstance(group, dict):
        raise TypeError(f"A parameter group must be a dict; got {type(group).__name__}.")
    group = schema.respelled(group, defaults)
    _check_keys(group, schema, defaults, switch)
    seen: set[int] = set()
    params, names = _split_names(group)
    roles = group.get("roles") or map(role_by_name, names)
    # A tied weight may be listed under each of its names, and must still be stepped once.
    members = [
        member
        for member in zip(params, names, roles, strict=True)
        if id(member[0]) not in seen and not seen.add(id(member[0]))  # type: ignore[func-returns-value]
    ]
    options = schema.validated({name: group.get(name, defaults[name]) for name in schema.specs()})
    lists = {key: [member[place] for member in members] for place, key in enumerate(("params", "names", "roles"))}
    return {key: value for key, value in group.items() if key != "param_names"} | dataclasses.asdict(options) | lists
