"""The store that updates weights during the backward pass and frees their gradients at once.

`grad_storage="release"` uses it as it is, for one pass in each step. `streaming.py` extends it to many.
"""

import functools
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from typing import Any, ClassVar, NoReturn

import torch
from torch import Tensor, nn

from memopt_core import _compat
from memopt_core.distributed.averaging import world_size
from memopt_core.distributed.overlapping import agree, host_group, start_averaging
from memopt_core.distributed.shards import local
from memopt_core.gradients.columns import Columns
from memopt_core.gradients.entries import Entries, entries_of, held_by
from memopt_core.gradients.selected import SelectedStore, as_gradient, holds_users_tensor
from memopt_core.gradients.selection import Selector
from memopt_core.gradients.store import NOT_UNDER_FSDP, Limits, gradient_to_reduce
from memopt_core.gradients.virtual import Shortcuts, VirtualGradient, aten, foreach_norm_of, one_by_one
from memopt_core.state.member import Member, Members, Owner
from memopt_core.stats.norms import total_norm

_CAUSE = "grad_storage='release' applies each gradient during the backward pass"
_REMEDY = "use grad_storage='int8'"
# Gradients wait until they make up this share of the weights, so that small ones share their launches and
# collectives. Thin ones wait for at most the second share of all gradients.
_BATCH_SHARE, _THIN_BATCH_SHARE = 1 / 64, 1 / 8


class Receipt:
    """What is left of a tensor's gradients once they are applied. The norm of `norms` stands for theirs."""

    def __init__(self, member: Member[Any], norms: Tensor, kind: "type[ReleasedGradient]") -> None:
        self.param, self.shape, self.device = weakref.ref(member.param), member.weights.shape, norms.device
        self.norms, self.options, self._kind = norms, member.options, kind
        self.passes = 0  # how many of this step's gradients have been applied

    @property
    def scalable(self) -> Tensor:
        return self.norms

    def current(self) -> "Receipt":
        return self

    def dense(self) -> NoReturn:
        raise self._kind.refusal("has been applied and freed, and cannot be read or changed")

    def assign(self, dense: Tensor) -> NoReturn:
        self.dense()


def _norm(operation: Any, grad: Any, ord: float = 2, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Any:
    if (receipt := grad.contents_of(grad)) is None or ord != 2 or dim or keepdim:
        return NotImplemented
    return torch.linalg.vector_norm(receipt.norms).to(dtype or grad.dtype)


def _norms_in(grad: Tensor, ord: float) -> Tensor | None:
    receipt = grad.contents_of(grad) if isinstance(grad, ReleasedGradient) and ord == 2 else None
    return None if receipt is None else receipt.norms


def _zero(operation: Any, grad: Any) -> Any:
    """Remove the gradient: nothing is left to clear, and the next pass must find none to add to."""
    if (receipt := grad.contents_of(grad)) is None:
        return NotImplemented
    if (param := receipt.param()) is not None and receipt_of(param) is receipt:
        param.grad = None
    return grad


class ReleasedGradient(VirtualGradient):
    """The `.grad` of a weight that has been updated. It gives its norm and refuses all else, such as clipping."""

    kind = "a released gradient"
    remedy = f"{_CAUSE}; {_REMEDY}, or call remove_hooks() on that optimizer if another has taken over."
    shortcuts: ClassVar[Shortcuts] = {
        aten.linalg_vector_norm.default: _norm,
        aten.zero_.default: _zero,
        _compat.FOREACH_NORM: foreach_norm_of(_norms_in),
        _compat.FOREACH_ZERO: one_by_one(Tensor.zero_),
    }

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"{type(self).__name__}(norm={float(self.contents.norms.norm()):g})"


def receipt_of(param: Tensor) -> Receipt | None:
    grad = None if param.grad is None else local(param.grad)
    return grad.contents_of(grad) if isinstance(grad, ReleasedGradient) else None


@functools.cache
def _unreadable(kind: type[Tensor], refuse: Callable[[str], NoReturn]) -> type[Tensor]:
    """Return the class that a weight has from its update to the end of the backward pass."""

    def torch_function(cls: Any, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with _compat.subclasses_as_plain_tensors():
            result = function(*args, **kwargs or {})
        is_gradient = getattr(function, "__self__", None) is Tensor.grad
        has_values = any(isinstance(each, Tensor) for each in _compat.tree_leaves(result))
        if has_values and not is_gradient and _compat.is_in_backward():
            refuse(
                "Reading a weight that has stepped, as a checkpointed block does if it uses that weight detached, or "
                "shares it with another under use_reentrant=True,"
            )
        return result

    return type(kind.__name__, (kind,), {"__torch_function__": classmethod(torch_function)})


class _Pass:
    """One backward pass's gradients, on their way to the update."""

    def __init__(self, sizes: dict[Tensor, int], batch_size: float) -> None:
        self.sizes = sizes  # of every gradient that may come
        self.batch_size, self.room_to_defer = batch_size, max(sizes.values(), default=0)
        self.opened: set[Tensor] = set()  # whose `.grad` has made way for a new gradient
        self.taken: set[Tensor] = set()
        self.waiting: dict[Tensor, Tensor] = {}
        self.unbatched = 0  # entries since the last batch
        self.in_flight: dict[Tensor, Tensor] = {}  # being averaged
        self.land: Callable[[], None] = lambda: None
        self.deferred: dict[Tensor, Tensor] = {}
        self.guarded: dict[Tensor, type[Tensor]] = {}  # with their own classes
        self.is_training = True
        self.set_aside: dict[Tensor, Tensor | None] = {}  # dense gradients, during a pass that is not training


class ReleasingStore(SelectedStore[Columns]):
    """Updates each matrix when its gradient is complete. Dense vectors are small, and wait for `step()`."""

    storage, setting, frees = "release", "grad_storage='release'", True
    cause: ClassVar[str] = _CAUSE
    remedy: ClassVar[str] = _REMEDY
    gradient_kind: ClassVar[type[ReleasedGradient]] = ReleasedGradient

    def __init__(self, owner: Owner, selector: Selector[Columns]) -> None:
        super().__init__(owner, selector)
        self._receipts: dict[Tensor, tuple[Receipt, Tensor]] = {}  # each with the `.grad` that shows it
        self._entries_of: dict[Tensor, int] = {}  # how many of each whole gradient's are kept
        self._batch_parts: dict[Tensor, float] = {}  # what each parameter adds to the size of a batch
        self._slices: set[Tensor] = set()
        self._pass: _Pass | None = None
        self._hosts: Any = None  # the replicas' gloo group

    @classmethod
    def _refuse(cls, what: str, remedy: str | None = None) -> NoReturn:
        raise RuntimeError(f"{what} cannot be right: {cls.cause}; {remedy or cls.remedy}.")

    @property
    def limits(self) -> Limits:
        scaling = f"{_CAUSE}; turn that off (in Trainer, clipping is off at max_grad_norm=0), or {_REMEDY}"
        sharding = None if self.selector.spans_shards else NOT_UNDER_FSDP
        return Limits(scaling, f"{_CAUSE}; set it to 1, or {_REMEDY}", sharding, True, bool(self._watched))

    def watches(self, member: Member[Any]) -> bool:
        is_dense_matrix = member.param.dim() > 1 and member.shard is None
        return member.param.numel() > 0 and (member.compressed or is_dense_matrix)

    def _watch(self, member: Member[Any]) -> None:
        super()._watch(member)
        param, whole = member.param, member.unsharded() if member.shard else member
        self._entries_of[param] = self.selector.count(whole) if self.narrows(param) else param.numel()
        thin = self._entries_of[param] * _THIN_BATCH_SHARE
        self._batch_parts[param] = thin if member.role == "delta" else min(thin, param.numel() * _BATCH_SHARE)

    def attach(self, model: nn.Module) -> None:
        """Note the weights that were cut from one fused tensor. Autograd counts a write to one as a change of all."""
        super().attach(model)
        params = [param for param in model.parameters() if param in self._entries_of]
        before = list(map(_compat.version, params))
        torch.autograd.graph.increment_version(params)
        self._slices = {param for param, old in zip(params, before, strict=True) if _compat.version(param) > old + 1}

    def declared_gradient_bytes(self, member: Member[Any]) -> int:
        return 0 if self.watches(member) else super().declared_gradient_bytes(member)

    # Replicas

    def _left_to_us(self) -> None:
        """Return None: this store can average any gradient."""

    def start_replicas(self, params: Sequence[Tensor]) -> None:
        super().start_replicas([param for param in params if param not in self._watched])
        if world_size(group := self.owner.process_group) > 1:
            self._hosts = host_group(group or torch.distributed.group.WORLD)

    def during_backward(self) -> None:
        self._running_pass()  # a rank takes part even if its batch reaches none of the parameters
        super().during_backward()

    # The backward pass

    def _running_pass(self) -> _Pass:
        if self._pass is None:
            sizes = {param: size for param, size in self._entries_of.items() if param.requires_grad}
            self._pass = _Pass(sizes, sum(map(self._batch_parts.__getitem__, sizes)))
            self._pass.is_training = self._is_training_pass()
            _compat.after_outermost_backward(self._end_pass, self._close_pass)
        return self._pass

    def _is_training_pass(self) -> bool:
        return True

    def _open(self, param: Tensor) -> None:
        """Take the receipt out of `.grad`, before this pass's gradient arrives there."""
        if param in (running := self._running_pass()).opened:
            return
        running.opened.add(param)
        if receipt_of(param) is not None:
            param.grad = None
        elif param in self._receipts:
            self._note_cleared(param)
        elif holds_users_tensor(param):
            self._refuse("Adding to a tensor that was assigned to `.grad`, and is still in use,")

    def _note_cleared(self, param: Tensor) -> None:
        """Called when a new pass finds that a receipt was cleared, though no step has followed it."""

    def _before_accumulation(self, param: Tensor) -> None:
        self._open(param)

    def for_backward(self, param: Tensor) -> Entries:
        self._open(param)
        return super().for_backward(param)

    def _check_another_pass(self, receipt: Receipt) -> None:
        self._refuse("Accumulating or discarding a backward pass")

    def after_reduction(self, shard: Tensor) -> None:
        self.take(shard)

    @torch.no_grad()
    def take(self, param: Tensor) -> None:
        running = self._running_pass()
        if not self._is_sharded:
            self._refuse_unsynchronised()
        if param in running.taken:
            self._refuse(
                f"A second gradient of {self.label(param)} in one pass, as under reentrant checkpointing,",
                "set use_reentrant=False, or use dense gradients",
            )
        if param in self._receipts:
            self._check_another_pass(self._receipts[param][0])
        if self.narrows(param) and held_by(param) is None:
            self.note_dense(param)
        running.taken.add(param)
        running.waiting[param] = self._withdrawn(param)
        running.unbatched += running.sizes.get(param, 0)
        self.during_backward()
        if running.unbatched >= running.batch_size:
            self._send(running, has_ended=False)

    def _withdrawn(self, param: Tensor) -> Tensor:
        """Take this pass's gradient out of `.grad`, or zeros if there is none."""
        self._open(param)
        if self.narrows(param):
            self._compress(param)
        grad, param.grad = gradient_to_reduce(param), None
        return grad

    def _send(self, running: _Pass, has_ended: bool) -> bool:
        """Update with the waiting gradients. Replicas start to average them, and update with the batch before.

        Return whether every replica's pass has ended.
        """
        running.unbatched = 0
        if self._hosts is None or self.replicas is None:
            batch, running.waiting = running.waiting, {}
            self._update(running, batch)
            return has_ended
        params, have_ended = agree(self._hosts, list(running.sizes), running.waiting, has_ended)
        batch = {
            param: running.waiting.pop(param) if param in running.waiting else self._withdrawn(param)
            for param in params
        }
        values = [grad if (entries := entries_of(grad)) is None else entries.values for grad in batch.values()]
        land = start_averaging(values, self.owner.process_group)
        running.land()
        self._update(running, running.in_flight)
        running.in_flight, running.land = batch, land
        return have_ended

    def _update(self, running: _Pass, gradients: dict[Tensor, Tensor]) -> None:
        """Update these weights, unless another tensor shares one's memory and the rest of the pass may read that.

        Such weights wait for the end of the pass, up to the size of the largest gradient. More than that are shared
        only with a `state_dict()` or a flat buffer, which no pass reads.
        """
        for param in () if self._is_sharded else list(gradients):
            if (size := running.sizes.get(param, 0)) <= running.room_to_defer and _compat.memory_is_shared(param):
                running.deferred[param] = gradients.pop(param)
                running.room_to_defer -= size
        with ExitStack() as stack:
            for param in self._slices.intersection(gradients):
                stack.enter_context(_compat.keeping_version(param))
            self._apply(gradients)
        for param in () if self._is_sharded else gradients:  # a recomputed block would not match its forward pass
            running.guarded[param] = type(param)
            param.__class__ = _unreadable(type(param), self._refuse)
        gradients.clear()

    def _apply(self, gradients: dict[Tensor, Tensor]) -> None:
        for param, grad in gradients.items():
            param.grad = grad
        members = self.owner.checked_members(gradients)
        for member in members:
            if member.param not in self._receipts:
                receipt = Receipt(member, self._norms_for(member), self.gradient_kind)
                self._receipts[member.param] = (
                    receipt,
                    as_gradient(self.gradient_kind(receipt, member.weights), member.param),
                )
        self.owner.update_early(members)
        for param in gradients:
            receipt, param.grad = self._receipts[param]
            receipt.passes += 1

    def _norms_for(self, member: Member[Any]) -> Tensor:
        return total_norm([super().applied(member)], device=member.param.device)

    @torch.no_grad()
    def _end_pass(self) -> None:
        if (running := self._pass) is not None and running.is_training:
            for param in running.opened - running.taken:  # an older torch calls no hook after only routed layers
                if held_by(param) is not None:
                    self.take(param)
            while not self._send(running, has_ended=True):
                pass
            running.land()
            self._apply(running.in_flight | running.deferred)

    def _close_pass(self) -> None:
        """Put the weights' classes and the receipts back, whether the pass has ended or failed."""
        if (running := self._pass) is None:
            return
        self._pass = None
        for param, kind in running.guarded.items():
            param.__class__ = kind
        for param in running.opened:
            param.grad = self._receipts[param][1] if param in self._receipts else None
        for param, grad in running.set_aside.items():
            param.grad = grad

    # From the passes to the step

    def passes_applied(self, param: Tensor) -> int:
        return self._receipts[param][0].passes if param in self._receipts else 0

    def applied(self, member: Member[Any]) -> Tensor:
        return member.grad if receipt_of(member.param) else super().applied(member)

    def gradients(self) -> Iterator[Tensor]:
        return (grad.contents.norms if isinstance(grad, ReleasedGradient) else grad for grad in super().gradients())

    def _awaits_step(self, param: Tensor) -> bool:
        return self.narrows(param) and receipt_of(param) is None and super()._awaits_step(param)

    def discard_held_gradients(self) -> None:
        super().discard_held_gradients()
        if self._receipts:
            self._warn_of_no_step()

    def _warn_of_no_step(self) -> None:
        self.owner.warn(f"Weights have moved in a backward pass that no step() followed: {self.cause}.")

    def before_saving(self) -> None:
        if self._receipts:
            self._refuse("Saving after a backward pass that no step() has followed")

    def _check_before_step(self) -> None:
        cancelled = [param for param, (receipt, _) in self._receipts.items() if receipt_of(param) is not receipt]
        for param in cancelled:
            param.grad = self._receipts[param][1]  # so that a second call completes the step
        if cancelled:
            self._refuse(
                f"Clearing or replacing the gradient of {self._watched.get(cancelled[0], 'a weight')} before step()",
                f"that weight has already moved; to skip it, freeze it before the forward pass, or {self.remedy}",
            )

    def collect(self) -> None:
        self._close_pass()
        self._check_before_step()
        for member in self.owner.members() if self._receipts and self.limits.accumulation else ():
            if member.param in self._receipts and self._receipts[member.param][0].options != member.options:
                self._refuse("Changing the learning rate or an option between backward() and step()")
        super().collect()

    def end(self, members: Members) -> None:
        for param in self._receipts:
            param.grad = None
        self._receipts.clear()
        super().end(members)

    def _unwatch(self) -> None:
        self._close_pass()
        self._receipts.clear()
        self._entries_of.clear()
        self._batch_parts.clear()
        super()._unwatch()
