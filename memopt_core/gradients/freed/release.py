"""`grad_storage="release"`: each tensor steps during the backward pass, and its gradient is freed at once.

What stays in `.grad` knows the L2 norm and refuses all else, so that clipping cannot silently miss it.
"""

import weakref
from collections.abc import Iterator, Sequence
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor

from memopt_core import _compat
from memopt_core.distributed.averaging import average_, world_size
from memopt_core.gradients.freed.hooked import NOT_UNDER_FSDP, FreeingStore
from memopt_core.gradients.store import Limits
from memopt_core.gradients.virtual import VirtualGradient, aten, norm_of, one_by_one
from memopt_core.state.member import Member
from memopt_core.state.part import Members, Owner
from memopt_core.stats.norms import total_norm

_CAUSE = "grad_storage='release' applies each gradient during the backward pass"
_REMEDY = "use grad_storage='int8'"


def _refuse(what: str, remedy: str = _REMEDY) -> NoReturn:
    raise RuntimeError(f"{what} cannot be right: {_CAUSE}; {remedy}.")


class _Norm:
    def __init__(self, param: Tensor, norm: Tensor) -> None:
        self.param, self.shape, self.device, self.norm = weakref.ref(param), param.shape, param.device, norm

    def current(self) -> "_Norm":
        return self

    def dense(self) -> NoReturn:
        remedy = f"{_REMEDY}, or call remove_hooks() on that optimizer if another has taken over"
        _refuse("Reading, clipping, unscaling or accumulating a gradient", remedy)

    def assign(self, dense: Tensor) -> NoReturn:
        self.dense()


def _norm(operation: Any, grad: Any, ord: float = 2, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Any:
    if (spent := ReleasedGradient.contents_of(grad)) is None or ord != 2 or dim or keepdim:
        return NotImplemented
    return spent.norm.to(dtype or grad.dtype, copy=True)


def _zero(operation: Any, grad: Any) -> Any:
    """Remove the gradient: nothing is left to clear, and the next pass must find none to add to."""
    if (spent := ReleasedGradient.contents_of(grad)) is None:
        return NotImplemented
    if (param := spent.param()) is not None and ReleasedGradient.contents_of(param.grad) is spent:
        param.grad = None
    return grad


class ReleasedGradient(VirtualGradient):
    kind = "a released gradient"
    remedy = f"{_CAUSE}; {_REMEDY}."
    shortcuts = {  # noqa: RUF012
        aten.linalg_vector_norm.default: _norm,
        aten.zero_.default: _zero,
        _compat.FOREACH_NORM: one_by_one(norm_of),
        _compat.FOREACH_ZERO: one_by_one(Tensor.zero_),
    }

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"ReleasedGradient(norm={float(self.contents.norm):g})"


class ReleasingStore(FreeingStore):
    setting = "grad_storage='release'"

    def __init__(self, owner: Owner) -> None:
        super().__init__(owner)
        self._stepped: dict[Tensor, tuple[Any, ReleasedGradient]] = {}  # with the options that they stepped by

    @property
    def limits(self) -> Limits:
        scaling = f"{_CAUSE}; turn that off (in Trainer, clipping is off at max_grad_norm=0), or {_REMEDY}"
        return Limits(scaling, f"{_CAUSE}; set it to 1, or {_REMEDY}", NOT_UNDER_FSDP, True, bool(self._watched))

    def declared_gradient_bytes(self, member: Member[Any]) -> int:
        return 0

    def gradients(self) -> Iterator[Tensor]:
        return (grad for grad in super().gradients() if type(grad) is not ReleasedGradient)

    def start_replicas(self, params: Sequence[Tensor] | None = None) -> None:
        super().start_replicas([param for param in params or () if param not in self._watched])

    def _agree_on(self, index: int, device: torch.device) -> bool:
        """Refuse unless all ranks have come to the same parameter, and return whether there are replicas."""
        if self.replicas is None or world_size(self.owner.process_group) == 1:
            return False
        extremes = torch.tensor([index, -index], device=device)
        dist.all_reduce(extremes, dist.ReduceOp.MAX, self.owner.process_group)
        if extremes.sum():
            _refuse("Ranks that use different parameters, or use them in another order,")
        return True

    @torch.no_grad()
    def take(self, param: Tensor) -> None:
        if param in self._stepped:
            _refuse("Accumulating or discarding a backward pass, or reentrant checkpointing of a shared layer,")
        member = self.owner.checked_member(param)
        if self._agree_on(member.index, param.device):
            average_([member.grad], self.owner.process_group)
        spent = ReleasedGradient(_Norm(param, total_norm([member.grad], device=param.device)), param)
        self.owner.step_alone(member)
        param.grad, self._stepped[param] = spent, (member.options, spent)

    def collect(self) -> None:
        for member in self.owner.members() if self._stepped else ():
            if member.param in self._stepped:
                options, member.param.grad = self._stepped[member.param]
                if options != member.options:
                    _refuse("Changing the learning rate or an option between backward() and step()")
        if self._watched:
            self._agree_on(-1, next(iter(self._watched)).device)
        super().collect()

    def end(self, members: Members) -> None:
        super().end(members)
        for param in self._stepped:
            param.grad = None
        self._stepped.clear()

    def restart(self) -> None:
        self.end(())
        super().restart()
