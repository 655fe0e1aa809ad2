"""What a method writes, and how its groups, parts and state are set up. `optimizer.py` adds the step."""

import dataclasses
import inspect
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from memopt_core._logs import logger
from memopt_core.distributed.averaging import rank
from memopt_core.engine.adam import declare_dense
from memopt_core.engine.advice import GeneralAdvice
from memopt_core.engine.checks import ReplacedParameters, StateChecks, check_steppable, check_trainable
from memopt_core.engine.groups import MemberIndex, members_of, normalised_group
from memopt_core.engine.roles import UNSHARDABLE
from memopt_core.gradients.owners import take_over
from memopt_core.gradients.scaling import show_to_scalers
from memopt_core.gradients.store import GradientStore
from memopt_core.kernels import require_backend
from memopt_core.options import Group, OptionError, Options, OptionsT
from memopt_core.state import Declaration, State, allocate, checkpoint, declared_bytes
from memopt_core.state.member import Member, Owner, Part, Role

Params = Iterable[Tensor] | Iterable[tuple[str, Tensor]] | Iterable[Group]
PartT = TypeVar("PartT")


class Parts(NamedTuple):
    """The parts that a method is given. Each is called with the optimizer, once."""

    store: Callable[[Owner], GradientStore] = GradientStore
    others: tuple[Callable[[Owner], Part], ...] = ()  # observers, and keepers of state that no one parameter owns


def _signature(schema: type[Options]) -> inspect.Signature:
    positional, keyword = inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY
    options = [
        inspect.Parameter(name, positional if name == "lr" else keyword, default=spec.default)
        for name, spec in schema.specs().items()
    ]
    return inspect.Signature([inspect.Parameter("params", positional), *options])


def _weights_in(groups: list[Group]) -> int:
    return sum(param.numel() for group in groups for param in group["params"])


class Method(torch.optim.Optimizer, Generic[OptionsT]):
    """The set-up half of `MemoptOptimizer`, which is the class to extend."""

    method: ClassVar[str]
    schema: type[OptionsT]
    parts: ClassVar[Parts] = Parts()
    group_switch: ClassVar[str | None] = None  # the group key that overrides `compresses`
    updates_all_at_once: ClassVar[bool] = False  # whether `update` gets one bucket of all, so as to share launches
    averageable_state: ClassVar[bool] = False  # whether its moments mean the same on workers that step alone

    # Whether the processes of `process_group` train one model in step, as under DDP.
    replicated: bool = True
    process_group: "torch.distributed.ProcessGroup | None" = None
    # Whether a load may keep the tensors that it is given, which saves a second copy of the state on a GPU.
    takes_loaded_tensors: bool = False

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if "schema" in vars(cls):  # so that help() and editors show the options
            cls.__signature__ = _signature(vars(cls)["schema"])  # type: ignore[attr-defined]
            lines = (f"    {name}: {spec.help}." for name, spec in vars(cls)["schema"].specs().items())
            cls.__doc__ = "\n".join([inspect.cleandoc(cls.__doc__ or ""), "", "Options:", *lines])

    def __init__(self, params: Params, lr: float | None = None, **options: Any) -> None:
        given = options if lr is None else options | {"lr": lr}
        self.defaults = dataclasses.asdict(self.schema.validated(given))  # an option may choose the store
        self._start_process_state()
        self._is_built = False
        super().__init__(params, self.defaults)
        self._check_groups(first=0)
        self._is_built = True

    def _start_process_state(self) -> None:
        """Create the attributes that no checkpoint or copy carries."""
        owner: Any = self
        self.store = self.parts.store(owner)
        show_to_scalers(self.store)
        self._parts = [self.store, *(make(owner) for make in (GeneralAdvice, ReplacedParameters, *self.parts.others))]
        self._index, self._checks = MemberIndex(), StateChecks()
        self._warned: set[str] = set()
        self._is_built, self._knows_model = True, False

    # What a method writes

    def compresses(self, param: Tensor, name: str, role: Role, options: OptionsT) -> bool:
        """Return whether the method applies. The other four functions never see a parameter that gets AdamW."""
        return True

    def check(self, member: Member[OptionsT]) -> None:
        """Refuse, at set-up, a parameter that the method cannot handle with these options."""

    def declare(self, member: Member[OptionsT]) -> Declaration:
        """Return the tensors and numbers that this parameter's state holds."""
        raise NotImplementedError

    def update(self, bucket: Sequence[Member[OptionsT]]) -> None:
        """Update these parameters, which share their options, step count, device and dtype."""
        raise NotImplementedError

    def finish(self, members: Sequence[Member[OptionsT]]) -> None:
        """Complete the step after the last bucket, for a rule that couples the buckets."""

    # Groups

    def add_param_group(self, param_group: Group) -> None:
        schema, switch, groups = self.schema, self.group_switch, self.param_groups
        group = normalised_group(param_group, schema, self.defaults, switch) | checkpoint.stamp(self.method)
        self.param_groups = []  # torch would compare each new group with all earlier ones; the index does so once
        try:
            super().add_param_group(group)
        finally:
            self.param_groups = groups
        if self._knows_model and _weights_in([group]) < _weights_in(groups):  # a new head, or the like
            group["roles"] = ["task_head" if role == "other" else role for role in group["roles"]]
        options, forced = schema.of_group(group), group.get(switch or "")
        group["compressed"] = [
            self.compresses(param, name, role, options) if forced is None else forced
            for param, name, role in zip(group["params"], group["names"], group["roles"], strict=True)
        ]
        groups.append(group)
        if self._is_built:
            self._check_groups(first=len(groups) - 1)

    def _check_groups(self, first: int) -> None:
        """Check the groups from this one on, and show them to the parts. If any is refused, none of them stays."""
        groups = self.param_groups
        try:
            self._index.rebuild(groups)
            members = list(self.members())[sum(len(group["params"]) for group in groups[:first]) :]
            self._index.note_dimensions(members)
            for member in (member for member in members if member.param.requires_grad):
                self._check_new(member)
                if not torch.cuda.is_available():  # otherwise the model may yet be moved
                    require_backend(member.group.get("backend", "auto"), "cpu")
            take_over(members, self.store)
            for part in reversed(self._parts):  # the store comes last, since it puts hooks on the model
                part.admit(members)
        except Exception:
            del groups[first:]
            raise

    def _check_new(self, member: Member[OptionsT]) -> None:
        check_trainable(member)
        self._index.check_not_flattened(member)
        if member.shard is not None and (obstacle := self.sharding_obstacle(member)):
            raise OptionError(f"{self.method} cannot train the sharded {member.label}: {obstacle}.")
        if member.compressed:
            self.check(member)

    def members(self, groups: Sequence[Group] | None = None) -> Iterator[Member[OptionsT]]:
        """Yield each parameter with its name, options and state."""
        return members_of(self.param_groups if groups is None else groups, self.schema, self.state)

    def checked_member(self, param: Tensor) -> Member[OptionsT]:
        """Return this parameter's member, after checking that a kernel may trust its state and gradient."""
        return self.checked_members([param])[0]

    def checked_members(self, params: Iterable[Tensor]) -> list[Member[OptionsT]]:
        members = list(self._index.members(self, params))
        for member in members:
            self._check_member_now(member)
        return members

    def _check_member_now(self, member: Member[OptionsT]) -> None:
        check_steppable(member)
        _ = member.kernels
        self._checks.check(member, self._declare) if member.state else self._check_new(member)

    def set_options(self, **options: Any) -> None:
        """Change options in every group, with the constructor's checks. Integrations supply step counts this way.

        Args:
            **options: Any of the method's options.
        """
        options = self.schema.respelled(options, self.defaults)
        checked = {name: self.schema.spec(name).checked(value) for name, value in options.items()}
        for group in self.param_groups:
            self.schema.of_group(group | checked)
        for group in (self.defaults, *self.param_groups):
            group.update(checked)

    def attach(self, model: nn.Module) -> None:
        """Show the optimizer its model, so that it can tell the layers apart. `create_optimizer` does this.

        Args:
            model: The module that holds the optimizer's parameters.
        """
        self._knows_model = True
        for part in reversed(self._parts):  # the store's hooks follow what the others learn
            part.attach(model)

    def part(self, kind: type[PartT]) -> PartT:
        """Return the method's part of this kind."""
        for part in self._parts:
            if isinstance(part, kind):
                return part
        raise TypeError(f"{type(self).__name__}.parts has no {kind.__name__}.")

    def warn(self, message: str) -> None:
        """Log a warning once, on the first rank."""
        if message not in self._warned and rank(self.process_group) == 0:
            logger.warning(message)
        self._warned.add(message)

    def sharding_obstacle(self, member: Member[OptionsT]) -> str | None:
        """Return why this parameter cannot be sharded with these options, and what to do instead."""
        if member.role == "delta":
            return UNSHARDABLE
        return self.store.limits.sharding or member.options.sharding_obstacle()

    # State

    def _declare(self, member: Member[OptionsT]) -> Declaration:
        return self.declare(member) if member.compressed else declare_dense(member)

    def _new_state(self, member: Member[OptionsT]) -> State:
        return {"step": 0, "shape": tuple(member.param.shape)} | allocate(self._declare(member), member.param.device)

    def declared_state_bytes(self, members: Iterable[Member[OptionsT]] | None = None) -> dict[bool, int]:
        """Return the size of the trainable parameters' state once they have stepped, by whether it is compressed."""
        trainable = [member for member in members or self.members() if member.param.requires_grad]
        sizes = {True: sum(part.shared_bytes(trainable) for part in self._parts), False: 0}
        for member in trainable:
            sizes[member.compressed] += declared_bytes(self._declare(member))
        return sizes

    @property
    def steps_taken(self) -> int:
        return max((int(state.get("step", 0)) for state in self.state.values()), default=0)
