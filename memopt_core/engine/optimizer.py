"""The base class. A method names its schema and its parts, and writes at most five functions."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, ClassVar, Generic, TypeVar

import torch
from torch import Tensor, nn

from memopt_core._compat import never_compiled
from memopt_core.engine import admission, checks, saving, step
from memopt_core.engine.advice import GeneralAdvice
from memopt_core.engine.dense import declare_dense
from memopt_core.engine.gradient_calls import GradientCalls
from memopt_core.engine.interruptions import Interruptions
from memopt_core.engine.launches import Launches
from memopt_core.engine.parts import Parts
from memopt_core.engine.replaced import ReplacedParameters
from memopt_core.engine.roster import Places, buckets_of, members_of
from memopt_core.kernels import Kernels
from memopt_core.options import Group, OptionsT
from memopt_core.state import Declaration, State, allocate, declared_bytes
from memopt_core.state.member import Member, Role
from memopt_core.stats.recording import Record, Reporting

Params = Iterable[Tensor] | Iterable[tuple[str, Tensor]] | Iterable[Group]
PartT = TypeVar("PartT")


class MemoptOptimizer(GradientCalls, Reporting, torch.optim.Optimizer, Generic[OptionsT]):
    """The base of every method: a torch optimizer that resumes exactly, and checks its options and state."""

    method: ClassVar[str]
    schema: type[OptionsT]
    parts: ClassVar[Parts] = Parts()
    group_switch: ClassVar[str | None] = None  # the group key that overrides `compresses`
    averageable_state: ClassVar[bool] = False  # whether its moments mean the same on workers that step alone

    # Whether the processes of `process_group` train one model in step, as under DDP.
    replicated: bool = True
    process_group: "torch.distributed.ProcessGroup | None" = None
    # Whether a load may keep the tensors that it is given, which saves a second copy of the state on a GPU.
    takes_loaded_tensors: bool = False

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if "schema" in vars(cls):  # so that help() and editors show the options
            cls.__signature__ = admission.signature(vars(cls)["schema"])  # type: ignore[attr-defined]

    def __init__(self, params: Params, lr: float | None = None, **options: Any) -> None:
        given = options if lr is None else options | {"lr": lr}
        self.defaults = dataclasses.asdict(self.schema.validated(given))  # an option may choose the store
        self._start_process_state()
        self._is_built = False
        super().__init__(params, self.defaults)
        admission.admit(self, first_group=0)
        self._is_built = True

    def _start_process_state(self) -> None:
        """Create the attributes that no checkpoint or copy carries."""
        self.store = self.parts.store(self)
        self._parts = [self.store, *(make(self) for make in (GeneralAdvice, ReplacedParameters, *self.parts.others))]
        self._places, self._checks, self._interruptions = Places(), checks.StateChecks(), Interruptions()
        self.launches = Launches()
        self._warned: set[str] = set()
        self._is_built, self._knows_model, self.latest_record = True, False, None

    # What a method writes

    def compresses(self, param: Tensor, name: str, role: Role, options: OptionsT) -> bool:
        """Whether the method applies. The rest of these functions never see a parameter that gets plain AdamW."""
        return True

    def check(self, member: Member[OptionsT]) -> None:
        """Refuse, at set-up, a parameter that the method cannot handle with these options."""

    def declare(self, member: Member[OptionsT]) -> Declaration:
        """The tensors and numbers that this parameter's state holds."""
        raise NotImplementedError

    def update(self, bucket: Sequence[Member[OptionsT]]) -> None:
        """Update these parameters, which share their options, step count, device and dtype."""
        raise NotImplementedError

    def finish(self, members: Sequence[Member[OptionsT]]) -> None:
        """After the last bucket, for a rule that couples them."""

    # Release 0.1 had subclasses override `_compresses`, `_declare`, `_update` and `_measure`, and call `_kernels`.

    def _compresses(self, param: Tensor, name: str, role: Role, options: OptionsT) -> bool:
        return self.compresses(param, name, role, options)

    def _kernels(self, member: Member[Any]) -> Kernels:
        return member.kernels

    # Groups

    def add_param_group(self, param_group: Group) -> None:
        admission.append_group(self, param_group)
        if self._is_built:
            admission.admit(self, first_group=len(self.param_groups) - 1)

    def members(self, groups: Sequence[Group] | None = None) -> Iterator[Member[OptionsT]]:
        return members_of(self.param_groups if groups is None else groups, self.schema, self.state)

    def checked_member(self, param: Tensor) -> Member[OptionsT]:
        """With state and a gradient that a kernel may trust."""
        self._check_member_now(member := self._places.member(self, param))
        return member

    def _check_member_now(self, member: Member[OptionsT]) -> None:
        checks.check_steppable(member)
        _ = member.kernels
        self._checks.check(member, self._declare) if member.state else admission.check_new(self, member)

    def set_options(self, **options: Any) -> None:
        """Change options in every group, with the constructor's checks. Integrations supply step counts this way."""
        checked = {name: self.schema.spec(name).checked(value) for name, value in options.items()}
        for group in self.param_groups:
            self.schema.of_group(group | checked)
        for group in (self.defaults, *self.param_groups):
            group.update(checked)

    def attach(self, model: nn.Module) -> None:
        """Show the optimizer the model that its parameters belong to. `create_optimizer` does this."""
        self._knows_model = True
        for part in reversed(self._parts):  # the store's hooks follow what the others learn
            part.attach(model)

    def part(self, kind: type[PartT]) -> PartT:
        return next(part for part in self._parts if isinstance(part, kind))

    def warn(self, message: str) -> None:
        admission.warn_once(self._warned, message, self.process_group)

    def sharding_obstacle(self, member: Member[OptionsT]) -> str | None:
        """Why this parameter cannot be sharded with these options, and what to do instead."""
        return self.store.sharding_obstacle(member) or member.options.sharding_obstacle()

    # State

    def _declare(self, member: Member[OptionsT]) -> Declaration:
        return self.declare(member) if member.compressed else declare_dense(member)

    def _new_state(self, member: Member[OptionsT]) -> State:
        return {"step": 0, "shape": tuple(member.param.shape)} | allocate(self._declare(member), member.param.device)

    def declared_state_bytes(self, members: Iterable[Member[OptionsT]] | None = None) -> dict[bool, int]:
        """The size of the trainable parameters' state once they have stepped, by whether it is compressed."""
        trainable = [member for member in members or self.members() if member.param.requires_grad]
        sizes = {True: sum(part.shared_bytes(trainable) for part in self._parts), False: 0}
        for member in trainable:
            sizes[member.compressed] += declared_bytes(self._declare(member))
        return sizes

    @property
    def steps_taken(self) -> int:
        return max((int(state.get("step", 0)) for state in self.state.values()), default=0)

    # The step

    def zero_grad(self, set_to_none: bool = True) -> None:
        super().zero_grad(set_to_none)
        self.store.discard_held_gradients()

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        return self._run_step(closure)

    def step_alone(self, member: Member[OptionsT]) -> None:
        """For a store that applies a gradient during the backward pass. `step()` still follows."""
        step.step_alone(self, member)

    @never_compiled
    def _run_step(self, closure: Callable[[], Any] | None) -> Any:
        with torch.enable_grad():
            loss = None if closure is None else closure()
        step.take_step(self)
        return loss

    def _update(self, members: Sequence[Member[OptionsT]]) -> None:
        for bucket in buckets_of(members):
            if bucket[0].compressed:
                self.update(bucket)
            else:
                for member in bucket:
                    self.launches.add_dense(member)
        self.launches.run()
        if compressed := [member for member in members if member.compressed]:
            self.finish(compressed)

    def _measure(self, members: Sequence[Member[OptionsT]], record: Record) -> None:
        step.measure(self, members, record)

    # Save and load

    def _before_saving(self) -> None:
        self._interruptions.refuse_if_broken()
        for part in self._parts:
            part.before_saving()

    def __getstate__(self) -> dict[str, Any]:
        self._before_saving()
        return super().__getstate__()

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Runs for a copy, and during a load."""
        super().__setstate__(state)
        self.defaults.pop("differentiable")  # torch adds it, and it is no option of ours
        for group in self.param_groups:
            self.schema.drop_unused(group)
        if "store" not in vars(self):
            self._start_process_state()
        self._checks, self._interruptions, self.launches = checks.StateChecks(), Interruptions(), Launches()
        for part in self._parts:
            part.restart()

    def state_dict(self) -> dict[str, Any]:
        self._before_saving()
        return saving.state_dict(self)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        saving.load_state_dict(self, state_dict)
