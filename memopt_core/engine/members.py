"""Listing the groups' parameters as members. Users edit the groups freely, so members are made afresh each time."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor

from memopt_core.options import Group, OptionError, OptionsT
from memopt_core.state import State
from memopt_core.state.member import Member

REGROUPED = (
    "A group's parameters were replaced or flattened, as deepspeed.initialize() does. memopt needs each tensor's "
    "shape and does not run under DeepSpeed: use DDP or FSDP2. To add parameters, use add_param_group()."
)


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

    def member(self, optimizer: Any, param: Tensor) -> Member[Any]:
        if not self._holds(optimizer.param_groups, param):
            self.rebuild(optimizer.param_groups)
        if param not in self._places:
            raise OptionError("A parameter was taken out of its group. Freeze it instead, or make a new optimizer.")
        number, place, index = self._places[param]
        group = optimizer.param_groups[number]
        name, compressed, role = (group[key][place] for key in ("names", "compressed", "roles"))
        options, state = optimizer.schema.of_group(group), optimizer.state.get(param, {})
        return Member(param, index, name, compressed, group, options, state, role, place)
