"""Metrics that show whether the error piles up, for methods with error feedback."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from memopt_core.state.member import Member, Members, Owner
from memopt_core.stats.norms import corrected_moments, joint_norm, total_norm
from memopt_core.stats.recording import Observer, Record

_SUM = "grad_norm_sum"  # in the first group; None once a step has gone uncounted

Pieces = Iterable[tuple[Member[Any], Iterable[Tensor]]]


def adam_updates(members: Members) -> Pieces:
    return ((member, (moment * rate for moment, rate in corrected_moments(member))) for member in members)


class ErrorFeedback(Observer):
    """Measures the norms of the error, update and gradient. A subclass says how to read its errors and updates."""

    def __init__(self, owner: Owner) -> None:
        super().__init__(owner)
        self._counts = False
        self.restart()

    def errors(self, member: Member[Any]) -> Iterable[Tensor]:
        """Return this rank's error, in chunks."""
        raise NotImplementedError

    def updates(self, members: Members) -> Pieces:
        """Return, for each member, tensors with the norm of its latest update, weight decay aside."""
        raise NotImplementedError

    def sees_gradients(self) -> bool:
        """Return whether `.grad` holds the gradient alone, before the step and after it."""
        return True

    def admit(self, members: Members) -> None:
        self.owner.param_groups[0].setdefault(_SUM, 0.0)

    def restart(self) -> None:
        # They stay on the device until the optimizer is saved.
        self._latest: Tensor | None = None
        self._total: Tensor | None = None

    def begin(self, members: Members) -> None:
        """Measure the gradients that will be gone after the step. A kernel may measure others as it reads them."""
        self._counts = bool(self.owner.defaults["log_every"]) and self.sees_gradients()
        for member in members:
            goes = self._counts and type(member.grad) is not Tensor  # as with int8 codes
            member.grad_norm = total_norm([member.grad], device=member.param.device) if goes else None

    def end(self, members: Members) -> None:
        first_group = self.owner.param_groups[0]
        if not self._counts:
            self._latest = self._total = first_group[_SUM] = None
            return
        norm = joint_norm((each, [each.grad if each.grad_norm is None else each.grad_norm]) for each in members)
        norm = self._latest = norm if norm.is_mps else norm.double()
        before = first_group.get(_SUM) if self._total is None else self._total
        self._total = None if before is None else norm + torch.as_tensor(before, dtype=norm.dtype, device=norm.device)

    def measure(self, members: Members, record: Record) -> None:
        error = joint_norm((each, self.errors(each)) for each in self.owner.members() if "error" in each.state)
        record.set("error_norm", error)
        record.set("update_norm", joint_norm(self.updates(members)))
        if self._latest is not None:
            record.set("grad_norm", self._latest)
        if self._total is not None:
            record.add_share("error_over_grad_sum", error, self._total)

    def before_saving(self) -> None:
        if self._total is not None:
            self.owner.param_groups[0][_SUM] = self._total.item()

    def check_loaded(self, members: Members) -> str | None:
        total = members[0].group.get(_SUM)
        return None if isinstance(total, int | float | None) else f"{_SUM} is {total!r}"
