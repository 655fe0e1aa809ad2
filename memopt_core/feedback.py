"""The base of the methods that carry an error from step to step, and the figures that show whether it piles up."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from memopt_core.base import MemoptOptimizer
from memopt_core.grouping import Group
from memopt_core.member import Member
from memopt_core.norms import joint_norm
from memopt_core.options import OptionsT
from memopt_core.recording import Record

_SUM = "grad_norm_sum"  # in the first group; None once a step has gone uncounted


@dataclass
class _GradientNorms:
    """They stay on the device until the optimizer is saved."""

    latest: Tensor
    total: Tensor | None

    is_optimizer_state = False


class FeedbackOptimizer(MemoptOptimizer[OptionsT]):
    def _errors(self, member: Member[OptionsT]) -> Iterable[Tensor]:
        """This rank's error, in pieces."""
        raise NotImplementedError

    def _updates(self, members: Sequence[Member[OptionsT]]) -> Iterable[tuple[Member[OptionsT], Iterable[Tensor]]]:
        """For each member, tensors with the norm of what the step has just added to it, weight decay aside."""
        raise NotImplementedError

    def _keeps_gradients(self) -> bool:
        """Whether `.grad` holds the gradient alone, before the step and after it."""
        return True

    def _start_process_state(self) -> None:
        super()._start_process_state()
        self._gradient_norms: _GradientNorms | None = None

    def _admit(self, group: Group) -> None:
        super()._admit(group)
        self.param_groups[0].setdefault(_SUM, 0.0)

    def _count_gradient(self, members: Sequence[Member[OptionsT]]) -> None:
        if not (self.defaults["log_every"] and self._keeps_gradients()):
            self._gradient_norms = self.param_groups[0][_SUM] = None
            return
        norm = joint_norm((member, [member.grad]) for member in members)
        norm = norm if norm.is_mps else norm.double()
        before = self.param_groups[0][_SUM] if self._gradient_norms is None else self._gradient_norms.total
        total = None if before is None else norm + torch.as_tensor(before, dtype=norm.dtype, device=norm.device)
        self._gradient_norms = _GradientNorms(norm, total)

    def _step(self, members: Sequence[Member[OptionsT]]) -> None:
        if members:
            self._count_gradient(members)
        super()._step(members)

    def _measure(self, members: Sequence[Member[OptionsT]], record: Record) -> None:
        error = joint_norm((member, self._errors(member)) for member in self.members() if "error" in member.state)
        record.set("error_norm", error)
        record.set("update_norm", joint_norm(self._updates(members)))
        if (norms := self._gradient_norms) is not None:
            record.set("grad_norm", norms.latest)
            if norms.total is not None:
                record.add_share("error_over_grad_sum", error, norms.total)

    def _write_sum(self) -> None:
        if self._gradient_norms is not None and self._gradient_norms.total is not None:
            self.param_groups[0][_SUM] = self._gradient_norms.total.item()

    def state_dict(self) -> dict[str, Any]:
        self._write_sum()
        return super().state_dict()

    def __getstate__(self) -> dict[str, Any]:
        self._write_sum()
        return super().__getstate__()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._gradient_norms = None
