"""The store of methods that read only a selection of each gradient. With `compact_grads` it keeps no more."""

import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, ClassVar, Generic, TypeVar, cast

from torch import Tensor, nn

from memopt_core._compat import never_compiled
from memopt_core.distributed.averaging import average_, world_size
from memopt_core.distributed.shards import as_piece, is_sharded, local
from memopt_core.gradients.compact.entries import Entries
from memopt_core.gradients.compact.experts import route_experts
from memopt_core.gradients.compact.gathered import GatheredStore
from memopt_core.gradients.compact.layers import route_layers
from memopt_core.gradients.compact.owners import OWNERS, CompactOwner, guard_other_optimizers, owner_of
from memopt_core.gradients.compact.tensor import CompactGradient, entries_of
from memopt_core.gradients.hooked import HookedStore, drop_virtual_gradients, holds_users_tensor
from memopt_core.gradients.hooks import HookSet
from memopt_core.gradients.replicas import gradient_to_reduce
from memopt_core.gradients.selection import SelectedGradient, Selection, Selector
from memopt_core.gradients.store import Limits
from memopt_core.kernels.interface import compute_dtype
from memopt_core.options import OptionError
from memopt_core.state.member import Member
from memopt_core.state.part import Members, Owner
from memopt_core.stats.devices import format_bytes

_WITHIN_SHARDS = "it selects within each shard, so FSDP2 reduces dense gradients; column_adafactor keeps them compact"
_LARGE = 1 << 24  # weights

SelectionT = TypeVar("SelectionT", bound=Selection)


@never_compiled
def _after_accumulation(param: Tensor) -> None:
    if isinstance(store := owner_of(param), SelectedStore) and param.grad is not None:
        store.take(param)


def is_narrowed(member: Member[Any]) -> bool:
    """Whether only a selection of this member's gradient is read. A change over a quantised layer is already thin."""
    return member.compressed and member.role != "delta"


def held_by(param: Tensor) -> Entries | None:
    return None if param.grad is None else entries_of(local(param.grad))


def _as_gradient(own: Tensor, param: Tensor) -> Tensor:
    return as_piece(own, 0, param.shape, param) if is_sharded(param) else own


class SelectedStore(HookedStore, CompactOwner, Generic[SelectionT]):
    """Keeps the entries that `selector` chooses. Its method's schema has a `compact_grads` option."""

    setting = "compact gradients"
    by_parameter: ClassVar["weakref.WeakValueDictionary[int, Any]"] = OWNERS

    def __init__(self, owner: Owner, selector: Selector[SelectionT]) -> None:
        super().__init__(owner)
        self._selector, self._layer_hooks = selector, HookSet()
        self._routed: set[Tensor] = set()
        self._upcoming: dict[Tensor, SelectionT] = {}
        self._has_seen_dense = self._is_sharded = False
        self._gathered: GatheredStore | None = None
        self._model: weakref.ref[nn.Module] | None = None

    # Turning it on and off

    def _has_shards(self) -> bool:
        return any(is_sharded(param) for group in self.owner.param_groups for param in group["params"])

    def compact_obstacle(self, will_shard: bool = False) -> str | None:
        of_shards = _WITHIN_SHARDS if not self._selector.spans_shards and (will_shard or self._has_shards()) else None
        return next(filter(None, map(self._selector.compact_obstacle, self.owner.param_groups)), of_shards)

    def _refuse_obstacle(self) -> None:
        if obstacle := self.compact_obstacle():
            raise OptionError(f"compact_grads=True cannot be right here: {obstacle}. Set compact_grads=False.")

    def _narrows(self, member: Member[Any]) -> bool:
        return is_narrowed(member) and not self._selector.is_whole(member)

    def watches(self, member: Member[Any]) -> bool:
        """Whether this store takes the member's gradient, while it is on."""
        return self._narrows(member)

    def _is_on(self) -> bool:
        return bool(self.owner.defaults["compact_grads"])

    def _left_to_us(self) -> set[Tensor] | None:
        """Return the only parameters whose gradients may be taken, if DDP needs the rest dense."""
        return None if self.replicas is None else set(self.replicas.params)

    def admit(self, members: Members) -> None:
        if not self._is_on():
            return
        self._refuse_obstacle()
        guard_other_optimizers()
        ours_to_send = self._left_to_us()
        self._is_sharded = self._has_shards()
        for member in members:
            param = member.param
            plain = type(param) in (nn.Parameter, Tensor) or param.requires_grad  # unlike quantised weights
            possible = plain and param.is_floating_point() and (ours_to_send is None or param in ours_to_send)
            if self._is_sharded:  # what FSDP2 ignores is left to whatever else averages it
                possible = is_sharded(param) and param.is_floating_point()
            if self.watches(member) and possible:
                if (previous := owner_of(param)) is not None and previous is not self:
                    previous.remove_hooks()
                self._watch(member, None if self._is_sharded else _after_accumulation)
                if self._narrows(member) and self.owner.defaults["compact_grads"]:
                    self._routed.add(param)
        if self._gathered is not None and self._model is not None and (model := self._model()) is not None:
            self.attach(model)  # for a group that came later

    def attach(self, model: nn.Module) -> None:
        self._model = weakref.ref(model)
        self._layer_hooks.remove()
        self._leave_fsdp()
        if self._watched and self._is_sharded:
            self._gathered = GatheredStore(self, model, self._watched)
        if self._routed:
            members = {member.param: member for member in self.owner.members() if member.param in self._routed}
            route_layers(model, members, self._selector, self._layer_hooks)
            route_experts(model, members, self._layer_hooks)

    def _leave_fsdp(self) -> None:
        if self._gathered is not None:
            self._gathered.remove_hooks()
            self._gathered = None

    def _release(self) -> None:
        self._leave_fsdp()
        drop_virtual_gradients(self._watched)
        self._unwatch()
        self._layer_hooks.remove()
        self._routed.clear()
        self._upcoming.clear()

    def restart(self) -> None:
        """Hook the parameters anew, since a checkpoint's groups may make others sparse."""
        waiting = [(param, param.grad, entries) for param in self._watched if (entries := held_by(param))]
        self._release()
        self.admit(list(self.owner.members()))
        for param, grad, entries in waiting:
            param.grad = grad if param in self._watched else _as_gradient(entries.dense(), param)
            entries.is_stale = True
        if self._model is not None and (model := self._model()) is not None:
            self.attach(model)

    def _set_option(self, enabled: bool) -> None:
        for group in (self.owner.defaults, *self.owner.param_groups):
            group["compact_grads"] = enabled

    def use_compact_grads(self, model: nn.Module) -> None:
        """Turn `compact_grads` on, between steps."""
        self._refuse_obstacle()
        self._set_option(True)
        self._model, self.replicas = weakref.ref(model), None
        self.restart()

    def remove_hooks(self) -> None:
        """Turn `compact_grads` off, between steps."""
        self._release()
        self._set_option(False)
        self.replicas = None

    def declared_compact_bytes(self, member: Member[Any]) -> int:
        if not self._narrows(member):
            return self.declared_gradient_bytes(member)
        return self._selector.count(member) * compute_dtype(member.param.dtype).itemsize

    # Replicas

    @property
    def limits(self) -> Limits:
        sends = bool(self._watched) and not self._is_sharded
        return Limits(needs_adapter=sends and world_size(self.owner.process_group) > 1, talks_to_replicas=sends)

    def gradient_to_reduce(self, param: Tensor) -> Tensor:
        """Return only the values of a compact gradient: equal weights give equal selections."""
        return self._compress(param).values if param in self._watched else gradient_to_reduce(param)

    def average(self, flags: Tensor, params: Sequence[Tensor]) -> None:
        with self._keeping_users_tensors(params):
            average_([flags, *map(self.gradient_to_reduce, params)], self.owner.process_group)

    # From the backward pass to the step

    def label(self, param: Tensor) -> str:
        return self._watched[param]

    def routes(self, param: Tensor) -> bool:
        return param in self._routed

    def take(self, param: Tensor) -> None:
        """Consume the gradient that the running pass has just added to this parameter's `.grad`."""
        if self.compress_new_gradient(param):
            self.note_dense(param)

    def choose(self, param: Tensor) -> SelectionT:
        if param in self._watched and not self._is_sharded:
            self._refuse_unsynchronised()
        known = self._upcoming.get(param)
        if known is not None and known.fits(param) and known.is_intact():
            return known
        member = self.owner.checked_member(param)
        selection = self._selector.choose(member, member.steps_taken + 1)
        if self._selector.chooses_ahead:
            self._upcoming[param] = selection
        return selection

    def next_selection(self, param: Tensor, side: int) -> Selection | None:
        return super().next_selection(param, side) if self._selector.chooses_ahead else None

    def note_dense(self, param: Tensor) -> None:
        if param.numel() >= _LARGE and self.routes(param) and not self._has_seen_dense:
            self._has_seen_dense = True
            self.owner.warn(
                f"The dense gradient of {self.label(param)} ({format_bytes(param.nbytes)}) is formed for a moment in "
                "each backward pass. Something reads that weight directly, such as a fused loss, or has a hook on it."
            )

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
            entries.add_selected(grad.clone() if type(grad) is CompactGradient else grad)
        param.grad = _as_gradient(CompactGradient(entries, local(param)), param)
        return entries

    def for_backward(self, param: Tensor) -> Entries:
        entries = self._compress(param)
        self._note_backward()
        return entries

    @contextmanager
    def accumulating(self, param: Tensor) -> Iterator[Entries]:
        if not self._keeps_dense(param):
            yield self.for_backward(param)
            return
        yield (entries := Entries(param, self.choose(param)))
        local(param.grad).add_(entries.dense())  # type: ignore[arg-type]
        self._note_backward()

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
            if self._compress(param).lacks_earlier_passes:
                raise RuntimeError(
                    f"{label} has a new selection, but its compact gradient was not cleared since the last step. Call "
                    "zero_grad() after each step or before its backward pass, or set compact_grads=False."
                )
        super().collect()

    def selected(self, member: Member[Any]) -> SelectedGradient[SelectionT]:
        """Return the gradient and the selection for the running step."""
        if (entries := held_by(member.param)) is not None:
            return SelectedGradient(entries.values, cast(SelectionT, entries.selection), is_compact=True)
        return SelectedGradient(member.grad, self._selector.choose(member, member.steps_taken), is_compact=False)

    def gradients(self) -> Iterator[Tensor]:
        return (grad if (entries := entries_of(grad)) is None else entries.values for grad in super().gradients())

    def applied(self, member: Member[Any]) -> Tensor:
        if (entries := held_by(member.param)) is not None:
            return entries.values
        if not self._narrows(member):
            return member.grad
        selection = self._selector.choose(self.owner.checked_member(member.param), member.steps_taken + 1)
        values = member.grad.new_zeros(selection.count, dtype=compute_dtype(member.grad.dtype))
        selection.gather_add(values, member.grad)
        return values

    def end(self, members: Members) -> None:
        super().end(members)
        self._upcoming.clear()
        for member in members:
            if (entries := held_by(member.param)) is not None:
                entries.is_stale = True
