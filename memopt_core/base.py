"""The base class: groups, the step loop, clipping, and exact save and load."""

import dataclasses
import inspect
import math
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, ClassVar, Generic

import torch
from torch import Tensor, nn

from memopt_core import checkpoint, sharded_state
from memopt_core.clipping import clip_factor, scale_
from memopt_core.distributed.shards import local
from memopt_core.grouping import Group, Role
from memopt_core.groups import normalised_group
from memopt_core.hooks import never_compiled
from memopt_core.kernels import Kernels, kernels_for, require_backend
from memopt_core.member import Member
from memopt_core.norms import joint_norm
from memopt_core.options import OptionError, OptionsT
from memopt_core.recording import Record, Reporting
from memopt_core.state import Declaration, State, allocate, declared_bytes

Params = Iterable[Tensor] | Iterable[tuple[str, Tensor]] | Iterable[Group]


class MemoptOptimizer(Reporting, torch.optim.Optimizer, Generic[OptionsT]):
    """A method subclasses this, names its schema, declares its state and writes `_update`."""

    method: ClassVar[str]
    schema: type[OptionsT]
    group_switch: ClassVar[str | None] = None  # the group key that overrides `_compresses`
    averageable_state: ClassVar[bool] = False  # whether its moments mean the same on workers that step alone
    _shapes_follow_options: ClassVar[bool] = True

    # Whether the processes of `process_group` train one model in step, as under DDP.
    replicated: bool = True
    process_group: "torch.distributed.ProcessGroup | None" = None

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if "schema" in vars(cls):  # so that help() and editors show the options
            positional, keyword = inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY
            options = [
                inspect.Parameter(name, positional if name == "lr" else keyword, default=spec.default)
                for name, spec in vars(cls)["schema"].specs().items()
            ]
            cls.__signature__ = inspect.Signature([inspect.Parameter("params", positional), *options])  # type: ignore[attr-defined]

    def __init__(self, params: Params, lr: float | None = None, **options: Any) -> None:
        given = options if lr is None else options | {"lr": lr}
        self._start_process_state()
        super().__init__(params, dataclasses.asdict(self.schema.validated(given)))

    # What a method provides

    def _compresses(self, param: Tensor, name: str, role: Role, options: OptionsT) -> bool:
        return True

    def _declare(self, member: Member[OptionsT]) -> Declaration:
        """The tensors that this parameter's state holds."""
        raise NotImplementedError

    def _update(self, members: Sequence[Member[OptionsT]]) -> None:
        """Update these parameters. Their state exists, and their step counts include this step."""
        raise NotImplementedError

    def _measure(self, members: Sequence[Member[OptionsT]], record: Record) -> None:
        """Add the method's own figures, just after `_update`. It must not change the state."""

    def _declared_shared_bytes(self, members: Sequence[Member[OptionsT]]) -> int:
        """The size of the tensors that belong to no one of these parameters."""
        return 0

    def declared_gradient_bytes(self, member: Member[OptionsT]) -> int:
        """What a dense gradient takes beside the state."""
        return member.weights.nbytes

    def _check_member(self, member: Member[OptionsT]) -> None:
        """Refuse, at set-up, a parameter that the method cannot handle with these options."""

    def sharding_obstacle(self, member: Member[OptionsT]) -> str | None:
        """Why this parameter cannot be sharded with these options, and what to do instead."""
        return None

    def _check_loaded(self, member: Member[OptionsT]) -> None:
        """Refuse loaded state that has the declared shapes but is still unusable."""

    def _check_loaded_together(self, members: Sequence[Member[OptionsT]]) -> None:
        """The same, for what belongs to no one parameter."""

    def _held_gradients(self) -> Iterator[Tensor]:
        """What the backward passes left outside `.grad`. It is all proportional to the loss."""
        return iter(())

    def _has_gradient(self, param: Tensor) -> bool:
        return param.grad is not None

    def _applied_gradient(self, member: Member[OptionsT]) -> Tensor:
        """The gradient entries that the next step will use."""
        return member.grad

    def _start_process_state(self) -> None:
        """Create the attributes that no checkpoint or copy carries."""
        self.latest_record = None

    # Groups

    def add_param_group(self, param_group: Group) -> None:
        if not isinstance(param_group, dict):
            raise TypeError(f"A parameter group must be a dict; got {type(param_group).__name__}.")
        group = normalised_group(param_group, self.schema, self.defaults, self.group_switch)
        super().add_param_group(group | checkpoint.stamp(self.method))
        try:
            self._admit(self.param_groups[-1])
        except Exception:
            self.param_groups.pop()
            raise

    def _admit(self, group: Group) -> None:
        options = self.schema.of_group(group)
        forced = group.get(self.group_switch or "")
        group["compressed"] = [
            self._compresses(param, name, role, options) if forced is None else forced
            for param, name, role in zip(group["params"], group["names"], group["roles"], strict=True)
        ]
        first_index = sum(len(earlier["params"]) for earlier in self.param_groups[:-1])
        for member in self._members_of(group, first_index):
            if member.param.requires_grad:
                self._check_new(member)
                if not torch.cuda.is_available():  # otherwise the model may yet be moved
                    require_backend(group.get("backend", "auto"), "cpu")

    def _check_new(self, member: Member[OptionsT]) -> None:
        member.check_trainable()
        if member.shard is not None and (obstacle := self.sharding_obstacle(member)):
            raise OptionError(f"{self.method} cannot train the sharded {member.label}: {obstacle}.")
        self._check_member(member)

    def _members_of(self, group: Group, first_index: int) -> Iterator[Member[OptionsT]]:
        options = self.schema.of_group(group)
        columns = zip(group["params"], group["names"], group["compressed"], strict=True)
        for index, (param, name, compressed) in enumerate(columns, first_index):
            yield Member(param, index, name, compressed, group, options, self.state.get(param, {}))

    def members(self, groups: Sequence[Group] | None = None) -> Iterator[Member[OptionsT]]:
        first_index = 0
        for group in self.param_groups if groups is None else groups:
            yield from self._members_of(group, first_index)
            first_index += len(group["params"])

    def set_options(self, **options: Any) -> None:
        """Change options in every group, with the constructor's checks. Adapters supply step counts this way."""
        checked = {name: self.schema.spec(name).checked(value) for name, value in options.items()}
        for group in self.param_groups:
            self.schema.of_group(group | checked).check_combination()
        for group in (self.defaults, *self.param_groups):
            group.update(checked)

    def attach(self, model: nn.Module) -> None:
        """Show the optimizer the model that its parameters belong to. `create_optimizer` does this."""

    def declared_state_bytes(self, members: Iterable[Member[OptionsT]] | None = None) -> dict[bool, int]:
        """The size of the trainable parameters' state once they have stepped, by whether it is compressed."""
        trainable = [member for member in members or self.members() if member.param.requires_grad]
        sizes = {True: self._declared_shared_bytes(trainable), False: 0}
        for member in trainable:
            sizes[member.compressed] += declared_bytes(self._declare(member))
        return sizes

    def _kernels(self, member: Member[Any]) -> Kernels:
        return kernels_for(member.group.get("backend", "torch"), member.param.device)

    # Gradients

    @property
    def needs_adapter(self) -> bool:
        """Whether a framework that knows only `loss.backward()` and `.grad` would get it wrong."""
        return False

    def backward(self, loss: Tensor) -> None:
        """`loss.backward()`, plus whatever else this optimizer needs from the pass."""
        loss.backward()

    def _dense_gradients(self) -> Iterator[Tensor]:
        params = (param for group in self.param_groups for param in group["params"])
        return (local(param.grad) for param in params if param.grad is not None)

    def gradients(self) -> Iterator[Tensor]:
        """Every gradient that this optimizer will read, wherever it is held."""
        return self._dense_gradients()

    def before_unscaling(self) -> Iterable[Tensor]:
        """Called as a `GradScaler` unscales `.grad`; returns what else it must unscale and check."""
        self.refuse_scaling("Loss scaling")
        return self._held_gradients()

    def discard_held_gradients(self) -> None:
        """Drop what a backward pass left outside `.grad`, where `model.zero_grad()` cannot reach."""

    def zero_grad(self, set_to_none: bool = True) -> None:
        super().zero_grad(set_to_none)
        self.discard_held_gradients()

    def remove_hooks(self) -> None:
        """Take this optimizer's hooks off the model. They also go when the optimizer does."""

    def scaling_obstacle(self) -> str | None:
        """Why gradients must not be clipped or scaled between the backward pass and the step, if so."""
        return None

    def refuse_scaling(self, cause: str) -> None:
        if obstacle := self.scaling_obstacle():
            raise OptionError(f"{cause} cannot be right here: {obstacle}.")

    @torch.no_grad()
    def scale_gradients_(self, factor: Tensor | float) -> None:
        """Multiply all that the backward passes left, as if the loss had been multiplied."""
        self.refuse_scaling("Scaling gradients")
        scale_([*self._held_gradients(), *self._dense_gradients()], factor)

    @torch.no_grad()
    def grad_norm(self, norm_type: float = 2.0) -> Tensor:
        """The norm of the gradient entries that the next step will apply."""
        members = self._stepping_members()
        return joint_norm(((member, [self._applied_gradient(member)]) for member in members), norm_type)

    @torch.no_grad()
    def clip_grad_norm_(self, max_norm: float, norm_type: float = 2.0) -> Tensor:
        """Scale the gradients so that `grad_norm()` is at most `max_norm`, and return what it was."""
        if not max_norm >= 0:
            raise OptionError(f"max_norm must be at least 0; got {max_norm!r}.")
        norm = self.grad_norm(norm_type)
        if max_norm != math.inf:
            self.refuse_scaling("Clipping")
            scale_(self.gradients(), clip_factor(norm, max_norm))
        return norm

    # The step

    def _stepping_members(self) -> list[Member[OptionsT]]:
        """All that can be refused is refused here, before any parameter has moved."""
        members = [member for member in self.members() if self._has_gradient(member.param)]
        for member in members:
            self._prepare(member)
        return members

    def _prepare(self, member: Member[OptionsT]) -> None:
        member.check_steppable()
        self._kernels(member)
        if member.state:
            checkpoint.check_shape(member.label, member.state, member.param)
            if self._shapes_follow_options:  # the kernels trust the shapes, and a group can be edited
                checkpoint.check_tensors(member.label, member.state, self._declare(member))
            self._follow_device(member)
        else:
            self._check_new(member)

    def _follow_device(self, member: Member[OptionsT]) -> None:
        for held in member.state.values():
            if type(held) is Tensor:
                if held.device != member.param.device:
                    member.state.update(checkpoint.copied_to(member.state, member.param.device))
                return

    def _new_state(self, member: Member[OptionsT]) -> State:
        return {"step": 0, "shape": tuple(member.param.shape)} | allocate(self._declare(member), member.param.device)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        return self._run_step(closure)

    @never_compiled
    def _run_step(self, closure: Callable[[], Any] | None) -> Any:
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        with torch.no_grad():
            if self._is_checkpointers_dummy_step():
                self._allocate([member for member in self.members() if member.param.grad is not None])
            else:
                self._step(self._stepping_members())
        self.discard_held_gradients()
        return loss

    def _is_checkpointers_dummy_step(self) -> bool:
        """`torch.distributed.checkpoint` steps a new optimizer on zeros to make it allocate. That must not count."""
        if self.state or any(group["lr"] for group in self.param_groups):
            return False
        return any(frame.f_code.co_name == "_init_optim_state" for frame, _ in traceback.walk_stack(None))

    def _allocate(self, members: Sequence[Member[OptionsT]]) -> None:
        for member in members:
            if not member.state:
                member.state = self.state[member.param] = self._new_state(member)

    def _step(self, members: Sequence[Member[OptionsT]]) -> None:
        self._allocate(members)
        for member in members:
            member.state["step"] += 1
        step, log_every = self.steps_taken, self.defaults["log_every"]
        due = members and log_every and step % log_every == 0
        record = Record(member.param.device for member in members) if due else None
        members = [member for member in members if member.param.numel()]
        self._update(members)
        if record is not None:
            record.finish(step)
            self._measure(members, record)
            self.latest_record = record

    @property
    def steps_taken(self) -> int:
        return max((int(state.get("step", 0)) for state in self.state.values()), default=0)

    # Save and load

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self.defaults.pop("differentiable")  # torch adds it, and it is no option of ours
        if "latest_record" not in vars(self):
            self._start_process_state()

    def state_dict(self) -> dict[str, Any]:
        def shard(_: torch.optim.Optimizer, saved: dict[str, Any]) -> None:
            for member in self.members():
                if member.shard is not None and member.state:
                    saved["state"][member.index] = sharded_state.for_checkpoint(member, self._declare)

        with self.register_state_dict_post_hook(shard, prepend=True):
            return super().state_dict()

    def _checked_states(self, state_dict: dict[str, Any]) -> dict[Tensor, State]:
        saved = state_dict["param_groups"]
        checkpoint.check_groups(saved, self.param_groups, self.method, self.schema)
        groups = [old | {"params": new["params"]} for old, new in zip(saved, self.param_groups, strict=True)]
        keys = [key for group in saved for key in group["params"]]
        members, states = list(self.members(groups)), {}
        for key, member in zip(keys, members, strict=True):
            member.state = {}
            if state := state_dict["state"].get(key):
                checkpoint.check_shape(member.label, state, member.param)
                own = sharded_state.local_parts(member, state)
                member.state = states[member.param] = checkpoint.copied_to(own, member.param.device)
                if member.shard is not None:
                    sharded_state.trim(member, self._declare(member))
                checkpoint.check_tensors(member.label, member.state, self._declare(member))
                self._check_loaded(member)
        if states:
            self._check_loaded_together(members)
        return states

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        # torch gets the groups only. Doing so from hooks keeps the user's own hooks around the whole load.
        states: dict[Tensor, State] = {}

        def take_states(_: torch.optim.Optimizer, loading: dict[str, Any]) -> dict[str, Any]:
            loading = checkpoint.upgraded(loading, self.schema)
            states.update(self._checked_states(loading))
            groups = checkpoint.resumed_groups(loading["param_groups"], self.param_groups, self.schema)
            return {"state": {}, "param_groups": groups}

        with (
            self.register_load_state_dict_pre_hook(take_states),
            self.register_load_state_dict_post_hook(lambda _: self.state.update(states), prepend=True),
        ):
            super().load_state_dict(state_dict)
