"""The base class of every method: its step, and the calls that a training loop makes around it."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

from memopt_core._compat import is_called_by_checkpointer, never_compiled
from memopt_core.distributed.shards import share_among_shards
from memopt_core.engine import saving
from memopt_core.engine.adam import dense_job, run_adamw
from memopt_core.engine.checks import Interruptions, StateChecks
from memopt_core.engine.groups import buckets_of
from memopt_core.engine.method import Method
from memopt_core.gradients.scaling import clip_factor, scale_
from memopt_core.options import OptionError, OptionsT
from memopt_core.state.member import Member
from memopt_core.stats.norms import joint_norm
from memopt_core.stats.recording import Observer, Record, Reporting


@contextmanager
def _without_autograd_or_autocast() -> Iterator[None]:
    with torch.no_grad(), ExitStack() as stack:
        for device in filter(torch.is_autocast_enabled, ("cpu", "cuda", "xpu", "mps")):
            stack.enter_context(torch.autocast(device, enabled=False))
        yield


class MemoptOptimizer(Reporting, Method[OptionsT]):
    """The base of every method: a torch optimizer that resumes exactly, and checks its options and state.

    Args:
        params: Parameters, `(name, parameter)` pairs or groups. Names tell norms and heads from other layers.
        lr: The learning rate.
        **options: The method's own, which a group may override.
    """

    def _start_process_state(self) -> None:
        super()._start_process_state()
        self._forget_steps()
        self.latest_record = None

    def _forget_steps(self) -> None:
        self._checks, self._interruptions = StateChecks(), Interruptions()
        self._groups_with_shared_seeds = 0

    # Gradients

    @property
    def needs_integration(self) -> bool:
        """Whether a framework that knows only `loss.backward()` and `.grad` would get it wrong."""
        return self.store.limits.needs_integration

    def backward(self, loss: Tensor) -> None:
        """Run `loss.backward()`, and whatever else this optimizer needs from the pass.

        Args:
            loss: A scalar, already multiplied by any loss scale.
        """
        self.store.backward(loss)

    def remove_hooks(self) -> None:
        """Take this optimizer's hooks off the model. They also go when the optimizer does."""
        for part in self._parts:
            part.remove_hooks()

    @torch.no_grad()
    def scale_gradients_(self, factor: Tensor | float) -> None:
        """Multiply all that the backward passes left, as if the loss had been multiplied.

        Args:
            factor: A number, or a tensor with one entry.
        """
        self.store.limits.refuse_scaling("Scaling gradients")
        scale_([*self.store.held_gradients(), *self.store.gradients()], factor)

    @torch.no_grad()
    def grad_norm(self, norm_type: float = 2.0) -> Tensor:
        """Return the norm of the gradient entries that the next step will apply.

        Args:
            norm_type: The norm's order, which may be `inf`.
        """
        return joint_norm(((member, [self.store.applied(member)]) for member in self._with_gradients()), norm_type)

    @torch.no_grad()
    def clip_grad_norm_(self, max_norm: float, norm_type: float = 2.0) -> Tensor:
        """Scale the gradients so that `grad_norm()` is at most `max_norm`, and return what it was.

        Args:
            max_norm: The limit. With `inf`, nothing is changed.
            norm_type: The norm's order, which may be `inf`.
        """
        if not max_norm >= 0:
            raise OptionError(f"max_norm must be at least 0; got {max_norm!r}.")
        if max_norm == math.inf:
            return self.grad_norm(norm_type)
        self.store.limits.refuse_scaling("Clipping")
        self.store.before_clipping()
        norm = self.grad_norm(norm_type)
        scale_(self.store.gradients(), clip_factor(norm, max_norm))
        return norm

    def zero_grad(self, set_to_none: bool = True) -> None:
        super().zero_grad(set_to_none)
        self.store.discard_held_gradients()

    # The step

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        return self._run_step(closure)

    @never_compiled
    def _run_step(self, closure: Callable[[], Any] | None) -> Any:
        with torch.enable_grad():
            loss = None if closure is None else closure()
        self._interruptions.refuse_if_broken()
        with _without_autograd_or_autocast():
            if self._is_checkpointers_dummy_step():
                self._prepare()
            else:
                self.store.collect()
                if members := self._prepare():
                    self._take_step(members)
        return loss

    def _is_checkpointers_dummy_step(self) -> bool:
        """`torch.distributed.checkpoint` steps a new optimizer on zeros at `lr=0` to make it allocate."""
        if self.state or any(group["lr"] for group in self.param_groups):
            return False
        return all(not grad.is_sparse and not grad.any() for grad in self.store.gradients()) and (
            is_called_by_checkpointer()
        )

    def _with_gradients(self) -> list[Member[OptionsT]]:
        if self._groups_with_shared_seeds != len(self.param_groups):
            share_among_shards("seed", self)
            self._groups_with_shared_seeds = len(self.param_groups)
        return [member for member in self.members() if member.param.grad is not None]

    def _prepare(self) -> list[Member[OptionsT]]:
        """Run every check that can refuse the step, allocate any missing state, and return the members that step."""
        members = self._with_gradients()
        for member in members:
            self._check_member_now(member)
        for part in self._parts:
            part.prepare(members)
        self._prepare_update(self._not_yet_updated(members))
        return members

    def _not_yet_updated(self, members: Sequence[Member[OptionsT]]) -> list[Member[OptionsT]]:
        return [member for member in members if not self.store.passes_applied(member.param)]

    def _prepare_update(self, members: Sequence[Member[OptionsT]]) -> None:
        for part in self._parts if members else ():
            part.before_update(members)
        for member in members:
            if not member.state:
                member.state = self.state[member.param] = self._new_state(member)

    def _take_step(self, members: Sequence[Member[OptionsT]]) -> None:
        with self._interruptions.whole_step():
            waiting = self._not_yet_updated(members)
            for member in waiting:
                member.state["step"] += 1
            for part in self._parts:
                part.begin(members)
            step, log_every = self.steps_taken, self.defaults["log_every"]
            record = Record(member.param.device for member in members) if log_every and step % log_every == 0 else None
            self._update([member for member in waiting if member.param.numel()])
            for part in self._parts:
                part.end(members)
            for member in waiting:
                self._checks.trust(member, self._declare)
        if record is not None:
            record.finish(step)
            self._measure([member for member in members if member.param.numel()], record)
            self.latest_record = record

    @_without_autograd_or_autocast()
    def update_early(self, members: Sequence[Member[OptionsT]]) -> None:
        """Update these members during a backward pass. A step's first such pass counts as the step."""
        self._interruptions.refuse_if_broken()
        self._prepare_update(first := self._not_yet_updated(members))
        with self._interruptions.whole_step():
            for member in first:
                member.state["step"] += 1
            self._update(members)
            for member in members:
                self._checks.trust(member, self._declare)

    def _update(self, members: Sequence[Member[OptionsT]]) -> None:
        run_adamw([member for member in members if not member.compressed], dense_job)
        if compressed := [member for member in members if member.compressed]:
            for bucket in [compressed] if self.updates_all_at_once else buckets_of(compressed):
                self.update(bucket)
            self.finish(compressed)

    def _measure(self, members: Sequence[Member[OptionsT]], record: Record) -> None:
        for part in self._parts:
            if isinstance(part, Observer):
                part.measure(members, record)

    # Save and load

    def _before_saving(self) -> None:
        self._interruptions.refuse_if_broken()
        for part in self._parts:
            part.before_saving()

    def __getstate__(self) -> dict[str, Any]:
        self._before_saving()
        return super().__getstate__()

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Restore a copy. torch also calls this during a load."""
        super().__setstate__(state)
        self.defaults.pop("differentiable")  # torch adds it, and it is no option of ours
        self._forget_steps() if "store" in vars(self) else self._start_process_state()
        for part in self._parts:
            part.restart()

    def state_dict(self) -> dict[str, Any]:
        self._before_saving()
        return saving.state_dict(self)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        saving.load_state_dict(self, state_dict)
