"""Parameter groups: reading them as the user wrote them, and listing their parameters as members."""

import dataclasses
import difflib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor

from memopt_core.engine.roles import role_by_name
from memopt_core.options import Group, OptionError, Options, OptionsT
from memopt_core.state import State
from memopt_core.state.checkpoint import PER_PARAMETER_KEYS
from memopt_core.state.member import Member

# A group may carry labels of the user's own, but these would be instructions that we do not follow.
_FOREIGN_OPTIONS = {
    *("amsgrad", "maximize", "momentum", "nesterov", "dampening", "correct_bias", "betas", "eps"),
    *("rank", "scale", "proj_type", "update_proj_gap", "k_init", "density", "sparse", "enable_lowrank"),
}
CONSTRUCTED_LR = "constructed_lr"
RISEN_LR = "risen_lr"  # the highest so far, if the rate has risen past the planned one
REGROUPED = (
    "A group's parameters were replaced or flattened, as deepspeed.initialize() does. memopt needs each tensor's "
    "shape and does not run under DeepSpeed: use DDP or FSDP2. To add parameters, use add_param_group()."
)


def recorded_peak(group: Group) -> float:
    """Return the highest rate that a group is known to get. torch's schedulers leave theirs in the group."""
    planned = next((group[key] for key in ("max_lr", "initial_lr", CONSTRUCTED_LR) if key in group), 0)
    return float(max(planned, group.get(RISEN_LR, 0)))


def peak_rate(group: Group) -> float:
    return max(recorded_peak(group), float(group["lr"]))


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


def members_of(
    groups: Sequence[Group], schema: type[OptionsT], states: Mapping[Tensor, State]
) -> Iterator[Member[OptionsT]]:
    index = 0
    for group in groups:
        if len(group["params"]) != len(group.get("compressed", ())):
            raise OptionError(REGROUPED)
        options = schema.of_group(group)
        columns = zip(group["params"], group["names"], group["compressed"], group["roles"], strict=True)
        for place, (param, name, compressed, role) in enumerate(columns):
            yield Member(param, index, name, compressed, group, options, states.get(param, {}), role, place)
            index += 1


def buckets_of(members: Iterable[Member[OptionsT]]) -> Iterable[list[Member[OptionsT]]]:
    """Group the members that share their options, step count, device, dtype and sharding."""
    alike = defaultdict(list)
    for member in members:
        param = member.param
        key = id(member.group), member.compressed, member.steps_taken, param.device, param.dtype, member.shard
        alike[key].append(member)
    return alike.values()


class MemberIndex:
    """Finds one parameter's member without a walk over all of them."""

    is_optimizer_state = False

    def __init__(self) -> None:
        self._places: dict[Tensor, tuple[int, int, int]] = {}
        self._dimensions: dict[int, int] = {}

    def rebuild(self, groups: Sequence[Group]) -> None:
        spots = [(number, place) for number, group in enumerate(groups) for place in range(len(group["params"]))]
        self._places = {groups[spot[0]]["params"][spot[1]]: (*spot, index) for index, spot in enumerate(spots)}
        if len(self._places) != len(spots):
            raise ValueError("some parameters appear in more than one parameter group")

    def note_dimensions(self, members: Iterable[Member[Any]]) -> None:
        self._dimensions |= {member.index: member.param.dim() for member in members}

    def check_not_flattened(self, member: Member[Any]) -> None:
        if member.param.dim() == 1 != self._dimensions.get(member.index, 1):
            raise OptionError(REGROUPED)

    def _holds(self, groups: Sequence[Group], param: Tensor) -> bool:
        try:
            number, place, _ = self._places[param]
            return groups[number]["params"][place] is param
        except LookupError:
            return False

    def members(self, optimizer: Any, params: Iterable[Tensor]) -> Iterator[Member[Any]]:
        options: dict[int, Options] = {}
        for param in params:
            if not self._holds(optimizer.param_groups, param):
                self.rebuild(optimizer.param_groups)
            if param not in self._places:
                raise OptionError("A parameter was taken out of its group. Freeze it instead, or make a new optimizer.")
            number, place, index = self._places[param]
            group, state = optimizer.param_groups[number], optimizer.state.get(param, {})
            if number not in options:
                options[number] = optimizer.schema.of_group(group)
            name, compressed, role = group["names"][place], group["compressed"][place], group["roles"][place]
            yield Member(param, index, name, compressed, group, options[number], state, role, place)
