"""The store for methods that read a selection of each gradient. With `compact_grads` it keeps only that selection."""

import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, ClassVar, Generic, TypeVar

import torch
from torch import Tensor, nn

from memopt_core._compat import gradient_is_shared, never_compiled
from memopt_core.distributed.averaging import average_, broadcast_, world_size
from memopt_core.distributed.shards import as_piece, is_sharded, local
from memopt_core.gradients.entries import Entries, entries_of, held_by
from memopt_core.gradients.hooks import HookSet, weakly
from memopt_core.gradients.owners import OWNERS, GradientOwner, guard_other_optimizers, owner_of, take_over
from memopt_core.gradients.routing.experts import route_experts
from memopt_core.gradients.routing.gathered import GatheredStore
from memopt_core.gradients.routing.layers import route_layers
from memopt_core.gradients.selection import SelectedGradient, Selection, Selector
from memopt_core.gradients.store import GradientStore, Limits, gradient_to_reduce
from memopt_core.gradients.virtual import VirtualGradient, assigned_tensor, has_virtual_gradient
from memopt_core.kernels.interface import compute_dtype
from memopt_core.options import OptionError
from memopt_core.state.member import Member, Members, Owner
from memopt_core.stats.recording import format_bytes

_WITHIN_SHARDS = "it selects within each shard, so FSDP2 reduces dense gradients; column_adafactor keeps them compact"
_LARGE = 1 << 24  # weights

SelectionT = TypeVar("SelectionT", bound=Selection)


def _drop_virtual_gradients(params: dict[Tensor, str]) -> None:
    for param in filter(has_virtual_gradient, params):
        param.grad = None


def _has_dense_gradient(param: Tensor) -> bool:
    """Whether `.grad` is an ordinary tensor. One from `create_graph=True` must keep its graph, and does not count."""
    grad = param.grad
    if grad is None or has_virtual_gradient(param):
        return False
    return grad.layout == torch.strided and not grad.requires_grad


def holds_users_tensor(param: Tensor) -> bool:
    """Whether `.grad` is a dense tensor that the user assigned and still holds, and so must remain the gradient."""
    if isinstance(param.grad, VirtualGradient):
        if assigned_tensor(param.grad) is None:
            return False
        param.grad = assigned_tensor(param.grad)
    return _has_dense_gradient(param) and gradient_is_shared(param)


@never_compiled
def _after_accumulation(param: Tensor) -> None:
    if isinstance(store := owner_of(param), SelectedStore) and param.grad is not None:
        store.take(param)


def is_narrowed(member: Member[Any]) -> bool:
    """Whether only a selection of this member's gradient is read. An overlay is thin already."""
    return member.compressed and member.role != "delta"


def as_gradient(own: Tensor, param: Tensor) -> Tensor:
    return as_piece(own, 0, param.shape, param) if is_sharded(param) else own


class SelectedStore(GradientStore, GradientOwner, Generic[SelectionT]):
    """Takes gradients in a hook on each parameter, and keeps the entries that `selector` chooses.

    It does so while `compact_grads` is on. A subclass that `frees` gradients does so until `remove_hooks()`.
    """

    setting: ClassVar[str] = "compact gradients"  # what messages call it

    def __init__(self, owner: Owner, selector: Selector[SelectionT]) -> None:
        super().__init__(owner)
        self.selector, self._hooks, self._layer_hooks = selector, HookSet(), HookSet()
        self.chooses_ahead = selector.chooses_ahead
        self._watched: dict[Tensor, str] = {}  # with their labels
        self._narrowed: set[Tensor] = set()
        self._upcoming: dict[Tensor, SelectionT] = {}
        self._previous: dict[Tensor, SelectionT] = {}  # the last step's, which may last
        self._stay_dense: set[Tensor] = set()  # in the running pass
        self._last_assigned: Tensor | None = None
        self.is_compact_by_default = False  # and not by request, so that an integration decides anew
        self._has_seen_dense = self._is_sharded = self._is_removed = False
        self._gathered: GatheredStore | None = None
        self._model: weakref.ref[nn.Module] | None = None
        weakref.finalize(self, _drop_virtual_gradients, self._watched)

    # Turning it on and off

    @property
    def _is_compact(self) -> bool:
        return bool(self.owner.defaults.get("compact_grads"))

    def _has_shards(self) -> bool:
        return any(is_sharded(param) for group in self.owner.param_groups for param in group["params"])

    def compact_obstacle(self, will_shard: bool = False) -> str | None:
        of_shards = _WITHIN_SHARDS if not self.selector.spans_shards and (will_shard or self._has_shards()) else None
        return next(filter(None, map(self.selector.compact_obstacle, self.owner.param_groups)), of_shards)

    def _refuse_obstacle(self) -> None:
        if obstacle := self.compact_obstacle():
            raise OptionError(f"compact_grads=True cannot be right here: {obstacle}. Set compact_grads=False.")

    def _narrows(self, member: Member[Any]) -> bool:
        return is_narrowed(member) and not self.selector.selects_all(member)

    def watches(self, member: Member[Any]) -> bool:
        """Whether this store takes the member's gradient, while it is on."""
        return self._narrows(member)

    def _left_to_us(self) -> set[Tensor] | None:
        """Return the only parameters whose gradients may be taken, if DDP needs the rest dense."""
        return None if self.replicas is None else set(self.replicas.params)

    def admit(self, members: Members) -> None:
        if self._is_compact:
            self._refuse_obstacle()
        elif self._is_removed or not self.frees:
            return
        guard_other_optimizers()
        take_over(members, self)
        ours_to_send, self._is_sharded = self._left_to_us(), self._has_shards()
        for member in members:
            param = member.param
            plain = type(param) in (nn.Parameter, Tensor) or param.requires_grad  # unlike quantised weights
            possible = plain and param.is_floating_point() and (ours_to_send is None or param in ours_to_send)
            if self._is_sharded:  # what FSDP2 ignores is left to whatever else averages it
                possible = is_sharded(param) and param.is_floating_point()
            if self.watches(member) and possible:
                self._watch(member)
        if self._gathered is not None:
            self._attach_again()  # for a group that came later

    def _watch(self, member: Member[Any]) -> None:
        param = member.param
        if (previous := owner_of(param)) is not None and previous is not self:
            previous.remove_hooks()
        OWNERS[id(param)], self._watched[param] = self, member.label
        if self._narrows(member):
            self._narrowed.add(param)
        if not self._is_sharded:
            self._hooks.before_accumulation(param, never_compiled(weakly(self._before_accumulation)))
            self._hooks.after_accumulation(param, _after_accumulation)

    def attach(self, model: nn.Module) -> None:
        self._model = weakref.ref(model)
        self._detach()
        if self._watched and self._is_sharded:
            self._gathered = GatheredStore(self, model, self._watched)
        if members := {member.param: member for member in self.owner.members() if self.routes(member.param)}:
            route_layers(model, members, self.selector, self._layer_hooks)
            route_experts(model, members, self._layer_hooks)

    def _attach_again(self) -> None:
        if self._model is not None and (model := self._model()) is not None:
            self.attach(model)

    def _detach(self) -> None:
        self._layer_hooks.remove()
        if self._gathered is not None:
            self._gathered.remove_hooks()
            self._gathered = None

    def _unwatch(self) -> None:
        self._detach()
        _drop_virtual_gradients(self._watched)
        self._hooks.remove()
        for param in self._watched:
            del OWNERS[id(param)]
        for held in (self._watched, self._narrowed, self._upcoming, self._previous, self._accumulators):
            held.clear()

    def restart(self) -> None:
        """Hook the parameters anew, since a checkpoint's groups may compress other layers."""
        waiting = [(param, param.grad, entries) for param in self._watched if (entries := held_by(param))]
        self._unwatch()
        self.admit(list(self.owner.members()))
        for param, grad, entries in waiting:
            param.grad = grad if param in self._watched else as_gradient(entries.dense(), param)
            entries.is_stale = True
        self._attach_again()

    def _set_compact(self, enabled: bool) -> None:
        for group in (self.owner.defaults, *self.owner.param_groups):
            if "compact_grads" in group:
                group["compact_grads"] = enabled

    def use_compact_grads(self, model: nn.Module) -> None:
        """Turn `compact_grads` on, between steps."""
        self._refuse_obstacle()
        self._set_compact(True)
        self._model, self.replicas, self._is_removed = weakref.ref(model), None, False
        self.restart()

    def prefer_compact_grads(self, model: nn.Module) -> None:
        """Turn `compact_grads` on if that is sure to be right. Replicas wait for `wrap_ddp`, which may never come."""
        self.is_compact_by_default = self.compact_obstacle() is None
        if self.is_compact_by_default and (self._has_shards() or world_size(self.owner.process_group) == 1):
            self.use_compact_grads(model)

    def drop_preference(self) -> None:
        """Undo `prefer_compact_grads`."""
        was_preferred, self.is_compact_by_default = self.is_compact_by_default, False
        if was_preferred and self._is_compact:
            self._set_compact(False)
            self.restart()

    def remove_hooks(self) -> None:
        """Leave gradients to autograd from now on. Call it between steps."""
        self._unwatch()
        self._set_compact(False)
        self.replicas, self._is_removed, self.is_compact_by_default = None, True, False

    def begin_run(self) -> None:
        if self.frees:
            self._is_removed = False
            self.restart()

    def end_run(self) -> None:
        if self.frees:  # a later backward pass is no part of the run
            self.remove_hooks()
        super().end_run()

    def formed_bytes(self, member: Member[Any], is_compact: bool) -> int:
        """Return the size of a gradient as the backward pass makes it."""
        if is_compact and self._narrows(member):
            return self.selector.count(member) * compute_dtype(member.param.dtype).itemsize
        return member.weights.nbytes

    def declared_compact_bytes(self, member: Member[Any]) -> int:
        return self.declared_gradient_bytes(member) if self.frees else self.formed_bytes(member, is_compact=True)

    # Replicas

    @property
    def limits(self) -> Limits:
        sends = bool(self._watched) and not self._is_sharded
        return Limits(needs_integration=sends and world_size(self.owner.process_group) > 1, talks_to_replicas=sends)

    def taken_parameters(self) -> list[Tensor]:
        """Return all parameters, if any is watched. DDP reduces nothing in a pass that reaches none of its own."""
        params = [param for group in self.owner.param_groups for param in group["params"]]
        return params if self._watched and not self._is_sharded else []

    def start_replicas(self, params: Sequence[Tensor]) -> None:
        broadcast_([param for param in self.taken_parameters() if param.requires_grad], self.owner.process_group)
        super().start_replicas(params)

    def _refuse_unsynchronised(self) -> None:
        if self.replicas is None and self.owner.replicated and world_size(self.owner.process_group) > 1:
            raise OptionError(
                f"With several processes, {self.setting} would not be synchronised. Wrap the model with "
                "memopt_core.wrap_ddp(model, optimizer), use memopt_integrations.lightning under Lightning or Fabric, "
                "or set optimizer.replicated = False if each trains alone."
            )

    def average(self, flags: Tensor, params: Sequence[Tensor]) -> None:
        """Send only the selected entries: equal weights give equal selections."""
        ours = [param for param in params if param in self._watched]
        others = [gradient_to_reduce(param) for param in params if param not in self._watched]
        users = {param: param.grad for param in ours if holds_users_tensor(param)}  # every rank must send one form
        self._average_entries(list(map(self._compress, ours)), [flags, *others])
        for param, grad in users.items():
            param.grad = grad.copy_(param.grad)  # type: ignore[union-attr, arg-type]

    def _average_entries(self, held: Sequence[Entries], others: Sequence[Tensor]) -> None:
        average_([*others, *(entries.values for entries in held)], self.owner.process_group)

    # During the passes

    def label(self, param: Tensor) -> str:
        return self._watched[param]

    def watched_parameters(self) -> list[Tensor]:
        return list(self._watched)

    def narrows(self, param: Tensor) -> bool:
        return param in self._narrowed

    def routes(self, param: Tensor) -> bool:
        return param in self._narrowed and self._is_compact

    def _lasting_selection(self, param: Tensor) -> SelectionT | None:
        """Return the latest selection, if it still holds."""
        known = self._upcoming.get(param) or self._previous.get(param)
        if known is None or not self.selector.lasts(known, self.owner.state.get(param, {})):
            return None
        return known if known.fits(param) and known.is_intact() else None

    def choose(self, param: Tensor) -> SelectionT:
        if (known := self._upcoming.get(param)) is not None and known.fits(param) and known.is_intact():
            return known
        if param in self._watched and not self._is_sharded:
            self._refuse_unsynchronised()
        if (selection := self._lasting_selection(param)) is None:
            member = self.owner.checked_member(param)
            selection = self.selector.choose(member, member.steps_taken + 1)
        if self.chooses_ahead:
            self._upcoming[param] = selection
        return selection

    def _new_entries(self, param: Tensor) -> Entries:
        return Entries(param, self.choose(param))

    def _compress(self, param: Tensor) -> Entries:
        """Make `.grad` compact. The first call selects, so it sees the weights that the step will see."""
        grad = None if param.grad is None else local(param.grad)
        if (entries := entries_of(grad)) is not None and entries.param() is param:
            return entries.current()
        entries = self._new_entries(param)
        if grad is not None:
            self.owner.checked_member(param)
            entries.add_selected(grad.clone() if isinstance(grad, VirtualGradient) else grad)
        param.grad = as_gradient(entries.as_gradient(local(param)), param)
        return entries

    def for_backward(self, param: Tensor) -> Entries:
        entries = self._compress(param)
        self.during_backward()
        return entries.for_pass()

    @contextmanager
    def accumulating(self, param: Tensor) -> Iterator[Entries]:
        if self._keeps_dense(param):
            yield (entries := Entries(param, self.choose(param)))
            local(param.grad).add_(entries.dense())  # type: ignore[arg-type]
            self.during_backward()
        else:
            yield self.for_backward(param)
            self._compress(param).end_pass()

    def _keeps_dense(self, param: Tensor) -> bool:
        if is_users := holds_users_tensor(param):
            self.owner.warn(
                f"A dense tensor was assigned to a `.grad`, and is still in use. Despite {self.setting}, it stays "
                "dense until zero_grad() sets it to None."
            )
        return is_users

    def _before_accumulation(self, param: Tensor) -> None:
        """Decide now whether `.grad` stays dense: afterwards, autograd's reference would look like the user's."""
        (self._stay_dense.add if self._keeps_dense(param) else self._stay_dense.discard)(param)

    def take(self, param: Tensor) -> None:
        """Consume the gradient that the running pass has just added to this parameter's `.grad`."""
        if (entries := held_by(param)) is not None:
            entries.end_pass()
        elif _has_dense_gradient(param) and param not in self._stay_dense:
            self._compress(param)
            self.note_dense(param)
        self.during_backward()

    def note_dense(self, param: Tensor) -> None:
        if param.numel() >= _LARGE and self.routes(param) and not self._has_seen_dense:
            self._has_seen_dense = True
            self.owner.warn(
                f"The dense gradient of {self.label(param)} ({format_bytes(param.nbytes)}) is formed for a moment in "
                "each backward pass. Something reads that weight directly, such as a fused loss, or has a hook on it."
            )

    def note_assignment(self, param: Tensor) -> None:
        """Compress the gradient that was assigned before this one, so that a loop over all holds few dense at once."""
        previous, self._last_assigned = self._last_assigned, param
        if previous in self._watched and _has_dense_gradient(previous) and not gradient_is_shared(previous):
            self._compress(previous)

    # From the passes to the step

    def discard_held_gradients(self) -> None:
        if self._gathered is not None:
            self._gathered.discard()

    def _check_reduced(self) -> None:
        if self._gathered is not None:
            self._gathered.refuse_unreduced()
        reached = () if self._gathered is None else self._gathered.shards
        if missed := [label for param, label in self._watched.items() if param not in reached]:
            raise OptionError(
                f"compact_grads=True needs the module that fully_shard() was applied to, for {missed[0]}. "
                "Use create_optimizer(), or call optimizer.attach(model)."
            )

    def _awaits_step(self, param: Tensor) -> bool:
        return param.grad is not None and not param.grad.is_sparse  # the step refuses a sparse one

    def collect(self) -> None:
        if self._is_sharded:
            self._check_reduced()
        for param, label in self._watched.items():
            if not self._awaits_step(param) or holds_users_tensor(param):
                continue
            (entries := self._compress(param)).end_pass()  # in case a pass ended in an error
            if entries.lacks_earlier_passes:
                raise RuntimeError(
                    f"{label} has a new selection, but its compact gradient was not cleared since the last step. Call "
                    "zero_grad() after each step or before its backward pass, or set compact_grads=False."
                )
        super().collect()

    def selected(self, member: Member[Any]) -> SelectedGradient[SelectionT]:
        """Return the gradient and the selection for the running step."""
        if (entries := held_by(member.param)) is not None:
            return entries.for_step()
        known = self._lasting_selection(member.param) or self.selector.choose(member, member.steps_taken)
        if self.selector.lasts(known, member.state):
            self._upcoming[member.param] = known
        return SelectedGradient(member.grad, known, is_compact=False)

    def gradients(self) -> Iterator[Tensor]:
        return (grad if (entries := entries_of(grad)) is None else entries.scalable for grad in super().gradients())

    def applied(self, member: Member[Any]) -> Tensor:
        if (entries := held_by(member.param)) is not None:
            return entries.values
        if not self._narrows(member):
            return member.grad
        selection = self.selector.choose(self.owner.checked_member(member.param), member.steps_taken + 1)
        values = member.grad.new_zeros(selection.count, dtype=compute_dtype(member.grad.dtype))
        selection.gather_add(values, member.grad)
        return values

    def end(self, members: Members) -> None:
        super().end(members)
        self._previous, self._upcoming = self._upcoming, {}
        for member in members:
            if (entries := held_by(member.param)) is not None:
                entries.end_step(member)
