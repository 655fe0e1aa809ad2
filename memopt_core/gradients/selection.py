"""Which entries of a parameter a step trains."""

from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor

from memopt_core.options import Group
from memopt_core.state.member import Member


class Selection(Protocol):
    """Its entries are numbered by *slot*. `out` and `values` are flat, with one entry per slot, in fp32 or better."""

    @property
    def shape(self) -> torch.Size:
        """Of the weights that it selects from."""

    @property
    def count(self) -> int: ...

    def is_same(self, other: Any) -> bool:
        """Whether the slots are known to mean the same. It never waits for a device."""

    def is_intact(self) -> bool:
        """Whether no one has changed its indices since it was made."""

    def gather_add(self, out: Tensor, dense: Tensor) -> None:
        """Add the selected entries of `dense`."""

    def scatter(self, values: Tensor, dense: Tensor) -> None:
        """Write the selected entries of a contiguous `dense`."""

    def add_product(self, out: Tensor, left: Tensor, right: Tensor) -> None:
        """Add the selected entries of `leftᵀ·right`. Both have one row per token."""

    def add_embedding(self, out: Tensor, ids: Tensor, grads: Tensor, padding_idx: int | None) -> None:
        """Add the selected entries of an embedding's gradient, given one id and one row of `grads` per token."""


SelectionT_co = TypeVar("SelectionT_co", bound=Selection, covariant=True)


class Selector(Protocol[SelectionT_co]):
    """A method's way of selecting."""

    def choose(self, member: Member[Any], step: int) -> SelectionT_co:
        """The selection that this step will use. It leaves the state alone: the step may yet be skipped."""

    def count(self, member: Member[Any]) -> int:
        """How many entries are selected, for a parameter that may be on the meta device."""

    def compact_obstacle(self, group: Group) -> str | None:
        """Why this group cannot select before its gradients exist."""
