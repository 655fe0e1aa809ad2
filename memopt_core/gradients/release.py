"""`grad_storage="release"`: each tensor steps during the backward pass, and its gradient is freed at once.

What stays in `.grad` knows the L2 norm and refuses all else, so that clipping cannot silently miss it.
"""

import functools
import weakref
from collections.abc import Iterator, Sequence
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor

from memopt_core import _compat
from memopt_core.distributed.averaging import average_, world_size
from memopt_core.gradients.columns import Columns
from memopt_core.gradients.entries import held_by
from memopt_core.gradients.selected import SelectedStore, holds_users_tensor
from memopt_core.gradients.selection import Selector
from memopt_core.gradients.store import NOT_UNDER_FSDP, Limits
from memopt_core.gradients.virtual import VirtualGradient, aten, norm_of, one_by_one
from memopt_core.state.member import Member, Members, Owner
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
        spent = self.contents_of(self)
        return super().__repr__() if spent is None else f"ReleasedGradient(norm={float(spent.norm):g})"


@functools.cache
def _unreadable(kind: type[Tensor]) -> type[Tensor]:
    """Return the class that a weight has from its step to the end of the backward pass."""

    def torch_function(cls: Any, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with _compat.subclasses_as_plain_tensors():
            result = function(*args, **kwargs or {})
        is_gradient = getattr(function, "__self__", None) is Tensor.grad
        has_values = any(isinstance(each, Tensor) for each in _compat.tree_leaves(result))
        if has_values and not is_gradient and _compat.is_in_backward():
            _refuse("Reading a weight that has stepped, as a checkpointed block does if it uses that weight detached,")
        return result

    return type(kind.__name__, (kind,), {"__torch_function__": classmethod(torch_function)})


class ReleasingStore(SelectedStore[Columns]):
    """Steps each matrix as soon as its gradient is complete. Dense vectors are small, and wait for `step()`."""

    storage, setting, frees = "release", "grad_storage='release'", True

    def __init__(self, owner: Owner, selector: Selector[Columns]) -> None:
        super().__init__(owner, selector)
        self._stepped: dict[Tensor, tuple[Any, ReleasedGradient]] = {}  # with the options that they stepped by
        self._guarded: dict[Tensor, type[Tensor]] = {}  # with their own classes

    @property
    def limits(self) -> Limits:
        scaling = f"{_CAUSE}; turn that off (in Trainer, clipping is off at max_grad_norm=0), or {_REMEDY}"
        return Limits(scaling, f"{_CAUSE}; set it to 1, or {_REMEDY}", NOT_UNDER_FSDP, True, bool(self._watched))

    def watches(self, member: Member[Any]) -> bool:
        return member.param.numel() > 0 and (member.compressed or member.param.dim() > 1)

    def declared_gradient_bytes(self, member: Member[Any]) -> int:
        return 0 if self.watches(member) else super().declared_gradient_bytes(member)

    def applied(self, member: Member[Any]) -> Tensor:
        return member.grad if type(member.grad) is ReleasedGradient else super().applied(member)

    def gradients(self) -> Iterator[Tensor]:
        return (grad for grad in super().gradients() if type(grad) is not ReleasedGradient)

    def _left_to_us(self) -> None:
        """Return None: this store averages each gradient as it steps."""

    def start_replicas(self, params: Sequence[Tensor]) -> None:
        super().start_replicas([param for param in params if param not in self._watched])

    def _agree_on(self, index: int, device: torch.device) -> bool:
        """Refuse unless all ranks have come to the same parameter, and return whether there are replicas."""
        if self.replicas is None or world_size(self.owner.process_group) == 1:
            return False
        extremes = torch.tensor([index, -index], device=device)
        dist.all_reduce(extremes, dist.ReduceOp.MAX, self.owner.process_group)
        if extremes.sum():
            _refuse("Ranks that use different parameters, or use them in another order,")
        return True

    def _before_accumulation(self, param: Tensor) -> None:
        if param in self._stepped:
            _refuse("Accumulating or discarding a backward pass, or reentrant checkpointing of a shared layer,")
        if holds_users_tensor(param):
            _refuse("Adding to a tensor that was assigned to `.grad`, and is still in use,")

    def _guard(self, param: Tensor) -> None:
        """Refuse reads of a weight that has stepped, since a recomputed block would not match its forward pass."""
        if not self._guarded:
            _compat.after_outermost_backward(self._unguard)
        self._guarded[param] = type(param)
        param.__class__ = _unreadable(type(param))

    def _unguard(self) -> None:
        for param, kind in self._guarded.items():
            param.__class__ = kind
        self._guarded.clear()

    def remove_hooks(self) -> None:
        self._unguard()
        super().remove_hooks()

    def _complete_gradient(self, member: Member[Any]) -> Tensor:
        """Return the memory that the member's step will read."""
        self._refuse_unsynchronised()
        if not self.narrows(member.param):
            return member.grad
        if held_by(member.param) is None:
            self.note_dense(member.param)
        return self._compress(member.param).values

    def _awaits_step(self, param: Tensor) -> bool:
        return self.narrows(param) and param not in self._stepped and super()._awaits_step(param)

    @torch.no_grad()
    def take(self, param: Tensor) -> None:
        member = self.owner.checked_member(param)
        values = self._complete_gradient(member)
        if self._agree_on(member.index, param.device):
            average_([values], self.owner.process_group)
        if _compat.memory_is_shared(param):  # the rest of the pass may read it through the other tensor
            self.owner.warn(
                f"Despite {self.setting}, some gradients are kept until step(), because other tensors share their "
                "weights' memory. Delete any state_dict() or detached weights that you hold."
            )
            return
        spent = ReleasedGradient(_Norm(param, total_norm([values], device=param.device)), param)
        self.owner.step_alone(member)
        param.grad, self._stepped[param] = spent, (member.options, spent)
        self._guard(param)

    def discard_held_gradients(self) -> None:
        super().discard_held_gradients()
        if self._stepped:
            self.owner.warn(f"Weights have moved in a backward pass that no step() followed: {_CAUSE}.")

    def before_saving(self) -> None:
        if self._stepped:
            _refuse("Saving after a backward pass that no step() has followed")

    def collect(self) -> None:
        self._unguard()  # if the pass ended in an error
        cancelled = [param for param, (_, spent) in self._stepped.items() if param.grad is not spent]
        for param in cancelled:
            param.grad = self._stepped[param][1]  # so that a second call completes the step
        if cancelled:
            _refuse(
                f"Clearing or replacing the gradient of {self._watched.get(cancelled[0], 'a weight')} before step()",
                f"that weight has already moved; to skip it, freeze it before the forward pass, or {_REMEDY}",
            )
        for member in self.owner.members() if self._stepped else ():
            if member.param in self._stepped and self._stepped[member.param][0] != member.options:
                _refuse("Changing the learning rate or an option between backward() and step()")
        if self._watched:
            self._agree_on(-1, next(iter(self._watched)).device)
        super().collect()

    def end(self, members: Members) -> None:
        super().end(members)
        self._unguard()
        for param in self._stepped:
            param.grad = None
        self._stepped.clear()

    def restart(self) -> None:
        self.end(())
        super().restart()
