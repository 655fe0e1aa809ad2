"""Which entries of a parameter a step trains."""

from dataclasses import dataclass
from itertools import pairwise
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor

from memopt_core.distributed.shards import Shard
from memopt_core.options import Group
from memopt_core.state.buffers import State
from memopt_core.state.member import Member


class Selection(Protocol):
    """Some entries of a tensor, numbered by *slot*. `out` and `values` have one entry per slot, in fp32 or better."""

    @property
    def shape(self) -> torch.Size:
        """The shape of the weights that it selects from."""

    @property
    def count(self) -> int: ...

    def fits(self, param: Tensor) -> bool:
        """Whether the parameter still has the shape and device that it was made for."""

    def is_same(self, other: Any) -> bool:
        """Whether the slots are known to mean the same. It never waits for a device."""

    def equals(self, other: Any) -> bool:
        """Whether the slots mean the same, by comparing their indices."""

    def is_intact(self) -> bool:
        """Whether no one has changed its indices since it was made."""

    def gather_add(self, out: Tensor, dense: Tensor) -> None:
        """Add the selected entries of `dense`."""

    def scatter(self, values: Tensor, dense: Tensor) -> None:
        """Write the selected entries of a contiguous `dense`."""

    def narrows(self, side: int) -> bool:
        """Whether it needs only some features of the left (0) or right (1) factor of `add_product`."""

    def narrowed(self, factor: Tensor, side: int) -> Tensor:
        """Return those features, which are the last dimension. The backward pass needs no others."""

    def add_product(self, out: Tensor, left: Tensor, right: Tensor, first_row: int = 0) -> None:
        """Add the selected entries of `leftᵀ·right`. Both are narrowed, and have one row per token.

        The product may be only some rows of the weights, such as one of stacked experts.
        """

    def add_grouped_product(self, out: Tensor, left: Tensor, right: Tensor, ends: Tensor) -> None:
        """Do `add_product` for all stacked experts, each of which has the tokens up to its entry of `ends`."""

    def add_embedding(self, out: Tensor, ids: Tensor, grads: Tensor, padding_idx: int | None) -> None:
        """Add the selected entries of an embedding's gradient, given one id and one row of `grads` per token."""


class Gathered(NamedTuple):
    """The selection of a whole parameter, and how its slots fall to the shards."""

    selection: Selection
    bounds: list[int]  # rank `r` has the slots from `bounds[r]` to `bounds[r + 1]`
    first_slot: int  # where this rank's come in its own selection


class ShardSelection(Selection, Protocol):
    """One shard's part of a selection that every rank knows."""

    def gathered(self, whole: Tensor, shard: Shard) -> Gathered: ...


def add_each_expert(selection: Selection, out: Tensor, left: Tensor, right: Tensor, ends: Tensor) -> None:
    """Do `add_grouped_product` by a loop, which waits for the device."""
    bounds = [0, *ends.tolist()]
    for expert, (start, stop) in enumerate(pairwise(bounds)):
        if start < stop:
            selection.add_product(out, left[start:stop], right[start:stop], expert * selection.shape[-2])


SelectionT_co = TypeVar("SelectionT_co", bound=Selection, covariant=True)


@dataclass(slots=True)
class SelectedGradient(Generic[SelectionT_co]):
    """A gradient, with the selection that the step applies it to."""

    values: Tensor
    selection: SelectionT_co
    is_compact: bool  # whether `values` has one entry for each slot, and not for each weight
    scales: Tensor | None = None  # if `values` are rows of int8 codes


class Selector(Generic[SelectionT_co]):
    """Chooses a method's selection for each parameter and step."""

    chooses_ahead = False  # whether the forward pass may choose, as it must if the selection narrows anything
    spans_shards = False  # whether it chooses a `ShardSelection`, as compact gradients under FSDP2 need

    def choose(self, member: Member[Any], step: int) -> SelectionT_co:
        """Return the selection that this step will use. It leaves the state alone: the step may yet be skipped."""
        raise NotImplementedError

    def lasts(self, selection: Any, state: State) -> bool:
        """Whether the last step's selection is the next one's too, for a parameter with this state."""
        return False

    def count(self, member: Member[Any]) -> int:
        """Return how many entries are selected, for a parameter that may be on the meta device."""
        raise NotImplementedError

    def row_length(self, member: Member[Any]) -> int:
        """Return how many selected entries form a row of int8 codes, for a method with `grad_storage`."""
        raise NotImplementedError

    def selects_all(self, member: Member[Any]) -> bool:
        """Whether every entry is always selected, so that autograd's own gradient is the cheapest."""
        return False

    def kept_inputs(self, member: Member[Any], side: int) -> int | None:
        """Return how many features of that factor its selections need, if not all."""
        return None

    def compact_obstacle(self, group: Group) -> str | None:
        """Return why this group cannot select before its gradients exist."""
        return None
