"""Compact gradients under FSDP2.

The passes run on gathered copies of the weights. Their selected entries accumulate here and not in `.grad`, so FSDP2
finds nothing to reduce for them. When one of its units ends a backward pass, those entries are averaged instead, and
each rank adds its own part to its shard's compact gradient. That happens even while FSDP2's synchronisation is off, as
it is during accumulation, since every rank would otherwise hold the whole model's.
"""

import weakref
from collections.abc import Container
from functools import partial
from typing import cast

import torch
from torch import Tensor, nn

from memopt_core._compat import FsdpUnit, fsdp_units, never_compiled
from memopt_core.distributed.shards import scattered_means, shard_of, share_among_shards
from memopt_core.gradients.entries import Entries
from memopt_core.gradients.hooks import HookSet, weakly
from memopt_core.gradients.owners import OWNERS, GradientOwner, owner_of
from memopt_core.gradients.selection import Gathered, Selection, ShardSelection


@never_compiled
def _take_dense(copy: Tensor) -> None:
    """Take the dense gradient of a weight that was used in a way that is not routed."""
    if (store := owner_of(copy)) is not None and (grad := copy.grad) is not None:
        if grad.layout != torch.strided:
            raise TypeError(f"{store.label(copy)} has a sparse gradient. Build its layer with sparse=False.")
        copy.grad = None
        store.for_backward(copy).add_dense(grad.detach())


class GatheredStore(GradientOwner):
    """Takes the gradients of the gathered copies, and reduces them into the shards' store."""

    def __init__(self, shards_store: GradientOwner, model: nn.Module, watched: Container[Tensor]) -> None:
        super().__init__(shards_store.owner)
        self._shards_store: GradientOwner = weakref.proxy(shards_store)
        self._hooks = HookSet()
        self._shard_of: dict[Tensor, Tensor] = {}  # by gathered copy
        self._selections: dict[Tensor, tuple[Selection, Gathered]] = {}  # by shard: its own, and the whole one
        self._waiting: dict[Tensor, Entries] = {}  # by shard
        self.shards: set[Tensor] = set()
        for unit in fsdp_units(model):
            if own := [shard for shard, _ in unit.parameters() if shard in watched]:
                self.shards.update(own)
                self._hooks.add(unit.after_gathering(partial(weakly(self._adopt), unit)))
                self._hooks.add(unit.before_reducing(partial(weakly(self._reduce), unit)))
                self._adopt(unit)  # it may be gathered now
        share_among_shards("seed", self.owner)  # the forward pass needs the selections

    def remove_hooks(self) -> None:
        self._hooks.remove()
        self.shards.clear()
        for copy in self._shard_of:
            if OWNERS.get(id(copy)) is self:
                del OWNERS[id(copy)]

    def watched_parameters(self) -> list[Tensor]:
        return list(self._shard_of)

    def _adopt(self, unit: FsdpUnit) -> None:
        for shard, copy in unit.parameters():
            if copy is not None and shard in self.shards and copy not in self._shard_of:
                OWNERS[id(copy)], self._shard_of[copy] = self, shard
                self._hooks.before_accumulation(copy, lambda _: None)  # every routed weight has one hook of each kind
                self._hooks.after_accumulation(copy, _take_dense)

    # What the routed layers ask

    def label(self, param: Tensor) -> str:
        return self._shards_store.label(self._shard_of[param])

    def routes(self, param: Tensor) -> bool:
        return self._shards_store.routes(self._shard_of[param])

    def note_dense(self, param: Tensor) -> None:
        self._shards_store.note_dense(self._shard_of[param])

    def _gathered(self, copy: Tensor) -> Gathered:
        param = self._shard_of[copy]
        own = cast(ShardSelection, self._shards_store.choose(param))
        known = self._selections.get(param)
        if known is None or not known[0].is_same(own):
            shard = shard_of(param)
            assert shard is not None
            known = self._selections[param] = own, own.gathered(copy, shard)
        return known[1]

    def choose(self, param: Tensor) -> Selection:
        return self._gathered(param).selection

    def for_backward(self, param: Tensor) -> Entries:
        if (shard := self._shard_of[param]) not in self._waiting:
            self._waiting[shard] = Entries(param, self.choose(param))
        return self._waiting[shard]

    # From the copies to the shards

    @torch.no_grad()
    def _reduce(self, unit: FsdpUnit) -> None:
        pairs = [
            (shard, copy)
            for shard, copy in unit.parameters()
            if copy is not None and shard in self.shards and (shard.requires_grad or shard in self._waiting)
        ]
        if not pairs or not (unit.reduces_unused() or any(shard in self._waiting for shard, _ in pairs)):
            return
        wholes = [self._waiting.pop(shard).values if shard in self._waiting else None for shard, _ in pairs]
        plans = [self._gathered(copy) for _, copy in pairs]
        means = scattered_means(wholes, [plan.bounds for plan in plans], unit.reduction(pairs[0][1]))
        for (shard, _), plan, mean in zip(pairs, plans, means, strict=True):
            if mean is not None:
                with self._shards_store.accumulating(shard) as entries:
                    entries.values[plan.first_slot : plan.first_slot + len(mean)] += mean.to(entries.device)
                self._shards_store.after_reduction(shard)

    def discard(self) -> None:
        self._waiting.clear()

    def refuse_unreduced(self) -> None:
        if self._waiting:
            raise RuntimeError(
                f"The gradient of {self._shards_store.label(next(iter(self._waiting)))} has not been reduced, because "
                "FSDP2 did not see its backward pass end. Call zero_grad(), and run the pass again."
            )
