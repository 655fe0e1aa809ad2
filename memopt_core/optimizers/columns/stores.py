"""The stores that `grad_storage` names, for a method that reads only some columns of each gradient.

They are compact stores that are always on, and that free what the backward pass leaves as the low-rank methods' do.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, cast

import torch
from torch import Tensor

from memopt_core.gradients.columns import Columns
from memopt_core.gradients.compact.entries import Entries
from memopt_core.gradients.compact.store import SelectedStore, held_by
from memopt_core.gradients.freed.codes import Codes, QuantisedGradient, code_bytes
from memopt_core.gradients.freed.hooked import FreeingStore, take_over
from memopt_core.gradients.freed.release import ReleasedGradient, ReleasingStore
from memopt_core.gradients.selection import Selector
from memopt_core.kernels.adafactor import code_width
from memopt_core.kernels.interface import compute_dtype
from memopt_core.kernels.reference.columns import selected_columns
from memopt_core.optimizers.columns.layout import sides_of
from memopt_core.optimizers.columns.selection import count_of
from memopt_core.state.member import Member
from memopt_core.state.part import Members, Owner


class QuantisedEntries(Entries):
    """Entries whose `values` are int8. A backward pass sums its products in `passing`, which is rounded once."""

    selection: Columns

    def __init__(self, member: Member[Any], selection: Columns) -> None:
        self._member, self.passing = member, cast(Entries | None, None)
        super().__init__(member.param, selection)

    def _zeros(self, param: Tensor) -> Tensor:
        layout = self.selection.layout
        like = torch.empty(layout.count, dtype=compute_dtype(param.dtype), device="meta")
        self.codes = Codes(self._member, code_width(*layout.thin_shape[1:]), like)
        return cast(Tensor, QuantisedGradient(self.codes, like))

    def add_selected(self, dense: Tensor) -> None:
        layout = self.selection.layout
        is_whole = len(layout.columns) == layout.width and not layout.is_cut
        self.codes.add(dense if is_whole else selected_columns(dense, layout))

    def end_pass(self) -> None:
        if self.passing is not None:
            self.codes.add(self.passing.values)
            self.passing = None

    def note_cleared(self) -> None:
        super().note_cleared()
        self.passing = None


def _quantised(param: Tensor) -> QuantisedEntries | None:
    return entries if isinstance(entries := held_by(param), QuantisedEntries) else None


class _FreeingColumns(SelectedStore[Columns], FreeingStore):
    def watches(self, member: Member[Any]) -> bool:
        return member.compressed and member.param.numel() > 0

    def _is_on(self) -> bool:
        return not self._is_off

    def _watch(self, member: Member[Any], hook: Callable[[Tensor], None] | None) -> None:
        super()._watch(member, hook)
        FreeingStore.by_parameter[id(member.param)] = self  # so that a newer optimizer takes over

    def _unwatch(self) -> None:
        for param in self._watched:
            del FreeingStore.by_parameter[id(param)]
        super()._unwatch()

    def restart(self) -> None:
        take_over(list(self.owner.members()) if self._is_on() else [], self)
        super().restart()

    def use_compact_grads(self, model: torch.nn.Module) -> None:
        self._is_off = False
        super().use_compact_grads(model)

    def remove_hooks(self) -> None:
        super().remove_hooks()
        self._is_off = True

    def declared_compact_bytes(self, member: Member[Any]) -> int:
        return self.declared_gradient_bytes(member)


class Int8Columns(_FreeingColumns):
    setting = "grad_storage='int8'"

    def declared_gradient_bytes(self, member: Member[Any]) -> int:
        if not self.watches(member):
            return super().declared_gradient_bytes(member)
        return code_bytes(self._selector.count(member), code_width(count_of(member), sides_of(member)[2]))

    def _new_entries(self, param: Tensor) -> Entries:
        return QuantisedEntries(self.owner.checked_member(param), self.choose(param))

    def for_backward(self, param: Tensor) -> Entries:
        entries = cast(QuantisedEntries, super().for_backward(param))
        entries.passing = entries.passing or Entries(param, entries.selection)
        return entries.passing

    def _end_pass(self, param: Tensor) -> None:
        if (entries := _quantised(param)) is not None:
            entries.end_pass()

    def take(self, param: Tensor) -> None:
        self._end_pass(param)
        super().take(param)

    @contextmanager
    def accumulating(self, param: Tensor) -> Iterator[Entries]:
        with super().accumulating(param) as entries:
            yield entries
        self._end_pass(param)

    def collect(self) -> None:
        for param in self._watched:  # in case a pass ended in an error
            self._end_pass(param)
        super().collect()

    def average(self, flags: Tensor, params: Sequence[Tensor]) -> None:
        super().average(flags, [param for param in params if param not in self._watched])
        with self._keeping_users_tensors(params):
            for param in filter(self._watched.__contains__, params):
                cast(QuantisedEntries, self._compress(param)).codes.average(self.owner.process_group)

    def end(self, members: Members) -> None:
        super().end(members)
        for member in members:
            if (entries := _quantised(member.param)) is not None:
                entries.codes.begin_step(member)


class ReleasedColumns(ReleasingStore, _FreeingColumns):
    def declared_gradient_bytes(self, member: Member[Any]) -> int:
        return 0 if self.watches(member) else member.weights.nbytes

    def _left_to_us(self) -> None:
        """Return None: this store averages each gradient as it steps."""

    def _awaits_step(self, param: Tensor) -> bool:
        return param not in self._stepped and super()._awaits_step(param)

    def _complete_gradient(self, member: Member[Any]) -> Tensor:
        self._refuse_unsynchronised()
        if self._selector.is_whole(member):
            return member.grad
        if held_by(member.param) is None:
            self.note_dense(member.param)
        return self._compress(member.param).values

    def applied(self, member: Member[Any]) -> Tensor:
        return member.grad if type(member.grad) is ReleasedGradient else super().applied(member)


def store_for(owner: Owner, selector: Selector[Columns]) -> SelectedStore[Columns]:
    kinds: dict[str, type[SelectedStore[Columns]]] = {"int8": Int8Columns, "release": ReleasedColumns}
    return kinds.get(owner.defaults.get("grad_storage", "dense"), SelectedStore)(owner, selector=selector)
