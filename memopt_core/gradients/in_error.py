"""`error_storage="grad"`: the error of error feedback lives in the gradient's memory.

Between steps the optimizer holds the tensor and `.grad` is None, so no `zero_grad` can reach it. The first
gradient of a step is added to it, and it serves as `.grad` until the step.
"""

import weakref
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from memopt_core._compat import after_backward, version
from memopt_core.distributed.averaging import broadcast_, world_size
from memopt_core.gradients.hooks import HookSet, weakly
from memopt_core.gradients.store import GradientStore, Limits
from memopt_core.state.member import Member, Members, Owner

_REMEDY = "Use error_storage='int8' or 'full'."


def shares_memory(member: Member[Any]) -> bool:
    return member.compressed and member.options.error_in_grad


def any_error_in_grad(owner: Owner) -> bool:
    return any(group["error_feedback"] and group["error_storage"] == "grad" for group in owner.param_groups)


class InErrorStore(GradientStore):
    """Lends each parameter's error to autograd as its `.grad`. Parameters with no such error are stored as usual."""

    def __init__(self, owner: Owner) -> None:
        super().__init__(owner)
        self._hooks = HookSet()
        self._lent: dict[Tensor, tuple[weakref.ref[Tensor], int]] = {}  # `.grad` and its version after backward
        self._spoilt = self._unnoted = False

    def admit(self, members: Members) -> None:
        for member in filter(shares_memory, members):
            self._hooks.after_accumulation(member.param, weakly(self._lend))

    def remove_hooks(self) -> None:
        self._hooks.remove()

    def restart(self) -> None:
        self.remove_hooks()
        self._lent.clear()
        self._spoilt = False
        self.admit(list(self.owner.members()))

    def declared_gradient_bytes(self, member: Member[Any]) -> int:
        return 0 if shares_memory(member) else super().declared_gradient_bytes(member)

    @property
    def limits(self) -> Limits:
        if not any_error_in_grad(self.owner):
            return Limits()
        obstacle = "error_storage='grad' keeps the error inside the gradient; use 'int8' or 'full'"
        return Limits(scaling=obstacle, needs_integration=True, talks_to_replicas=True)

    def _lend(self, param: Tensor) -> None:
        if param.grad is None or param.grad.is_sparse:
            return
        if param not in self._lent and (error := self.owner.checked_member(param).state.get("error")) is not None:
            param.grad = error.add_(param.grad)
        if param in self._lent and self._lent[param][0]() is not param.grad:
            self._spoilt = True  # cleared since the last backward pass, and the error with it
        self._lent[param] = weakref.ref(param.grad), -1
        self._unnoted = True
        after_backward(lambda: after_backward(self._note_versions))  # after DDP and `Replicas` have written

    def _note_versions(self) -> None:
        """Note every lent gradient's version, since averaging also writes those that only an earlier pass used."""
        for param, (lent, _) in self._lent.items() if self._unnoted else ():
            self._spoilt |= param.grad is None
            self._lent[param] = (lent, -1) if param.grad is None else (weakref.ref(param.grad), version(param.grad))
        self._unnoted = False

    def collect(self) -> None:
        for param, (_, noted) in self._lent.items():
            if self._spoilt or param.grad is None or version(param.grad) != noted:
                raise RuntimeError(
                    "A gradient was clipped, unscaled or cleared between backward() and step(). With "
                    f"error_storage='grad' it holds the error as well, so that cannot be right. {_REMEDY}"
                )
        super().collect()

    def _lenders(self, members: Members) -> list[list[bool]]:
        """Return, for each member, which replicas had added the error to the gradient that DDP averaged."""
        own, group = [member.param in self._lent for member in members], self.owner.process_group
        if not (members and self.owner.replicated and world_size(group) > 1):
            return [[lent] for lent in own]
        flags = torch.tensor(own, dtype=torch.uint8, device=members[0].param.device)
        everyones = [torch.empty_like(flags) for _ in range(world_size(group))]
        dist.all_gather(everyones, flags, group=group)
        lenders: list[list[bool]] = torch.stack(everyones, 1).bool().tolist()
        return lenders

    def begin(self, members: Members) -> None:
        """Leave the whole of `g + e` in the error, and make that the gradient."""
        sharing = list(filter(shares_memory, members))
        for member, lenders in zip(sharing, self._lenders(sharing), strict=True):
            error, share = member.state["error"], sum(lenders) / len(lenders)
            if self._lent.pop(member.param, None) is None:
                (error.mul_(1 - share) if share else error).add_(member.grad)
            elif member.grad is not error:
                error.copy_(member.grad)
            if 0 < share < 1:  # only a replica that did not use the layer still had the error to make up for it
                broadcast_([error], self.owner.process_group, lenders.index(False))
            member.param.grad = error

    def end(self, members: Members) -> None:
        super().end(members)
        for member in filter(shares_memory, members):
            member.param.grad = None
