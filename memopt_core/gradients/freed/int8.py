"""`grad_storage="int8"`: each gradient is added into a block-scaled buffer, with stochastic rounding, and freed."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch import Tensor

from memopt_core.distributed.averaging import world_size
from memopt_core.gradients.freed.codes import Codes, QuantisedGradient, code_bytes
from memopt_core.gradients.freed.hooked import NOT_UNDER_FSDP, FreeingStore
from memopt_core.gradients.store import Limits
from memopt_core.state.member import Member
from memopt_core.state.part import Members, Owner


class Int8Store(FreeingStore):
    setting = "grad_storage='int8'"

    def __init__(self, owner: Owner, width_of: Callable[[Member[Any]], int]) -> None:
        """`width_of` gives the length of the rows that the method reads."""
        super().__init__(owner)
        self._width_of = width_of

    def watches(self, member: Member[Any]) -> bool:
        sent_by_ddp = self.replicas is not None and all(member.param is not param for param in self.replicas.params)
        return member.compressed and member.param.numel() > 0 and not sent_by_ddp

    @property
    def limits(self) -> Limits:
        has_replicas = world_size(self.owner.process_group) > 1
        return Limits(sharding=NOT_UNDER_FSDP, needs_adapter=has_replicas, talks_to_replicas=bool(self._watched))

    def declared_gradient_bytes(self, member: Member[Any]) -> int:
        if not member.compressed:
            return super().declared_gradient_bytes(member)
        return code_bytes(member.weights.numel(), self._width_of(member))

    def _compress(self, param: Tensor) -> Codes:
        grad = param.grad
        codes: Codes | None = QuantisedGradient.contents_of(grad)
        if codes is None or codes.param() is not param:
            member = self.owner.checked_member(param)
            codes = Codes(member, self._width_of(member), param)
            if grad is not None:
                codes.add(grad if type(grad) is Tensor else grad.clone())
            param.grad = QuantisedGradient(codes, param)
        return codes

    def take(self, param: Tensor) -> None:
        self.compress_new_gradient(param)

    def average(self, flags: Tensor, params: Sequence[Tensor]) -> None:
        super().average(flags, [param for param in params if param not in self._watched])
        with self._keeping_users_tensors(params):
            for param in params:
                if param in self._watched:
                    self._compress(param).average(self.owner.process_group)

    def gradients(self) -> Iterator[Tensor]:
        """Yield the scales in place of each int8 gradient: multiplying them multiplies it."""
        for grad in super().gradients():
            yield grad if (codes := QuantisedGradient.contents_of(grad)) is None else codes.scales

    def end(self, members: Members) -> None:
        super().end(members)
        for member in members:
            if (codes := QuantisedGradient.contents_of(member.param.grad)) is not None:
                codes.begin_step(member)
