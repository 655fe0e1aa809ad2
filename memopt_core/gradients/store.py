"""The gradient store, and its plainest kind: an ordinary `.grad`."""

from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from torch import Tensor

from memopt_core._moved import former_store_method
from memopt_core.distributed.averaging import average_
from memopt_core.distributed.shards import local
from memopt_core.gradients.replicas import Replicas, gradient_to_reduce
from memopt_core.options import OptionError
from memopt_core.state.member import Member
from memopt_core.state.part import Members, Part


class Limits(NamedTuple):
    """What a store cannot do, each as its cause and remedy, and what it asks of a framework."""

    scaling: str | None = None  # clipping or scaling gradients between the backward pass and the step
    accumulation: str | None = None
    sharding: str | None = None
    needs_adapter: bool = False  # a framework that knows only `loss.backward()` and `.grad` would get it wrong
    talks_to_replicas: bool = False  # it sends data itself, so that no rank may stop before the others

    def refuse_scaling(self, cause: str) -> None:
        if self.scaling:
            raise OptionError(f"{cause} cannot be right here: {self.scaling}.")


class GradientStore(Part):
    """Holds gradients between the backward pass and the step. A parameter steps if it has a `.grad`."""

    replicas: Replicas | None = None  # set under DDP

    if not TYPE_CHECKING:
        __getattr__ = former_store_method

    @property
    def limits(self) -> Limits:
        return Limits()

    def declared_gradient_bytes(self, member: Member[Any]) -> int:
        return member.weights.nbytes

    def backward(self, loss: Tensor) -> None:
        loss.backward()

    def gradients(self) -> Iterator[Tensor]:
        """Yield the memory behind each `.grad`, to be changed in place."""
        params = (param for group in self.owner.param_groups for param in group["params"])
        return (local(param.grad) for param in params if param.grad is not None)

    def applied(self, member: Member[Any]) -> Tensor:
        """Return the gradient entries that the next step will use."""
        return member.grad

    def held_gradients(self) -> Iterable[Tensor]:
        """Return what the backward passes left beside `.grad`. It is all proportional to the loss."""
        return ()

    def discard_held_gradients(self) -> None:
        pass

    def average(self, flags: Tensor, params: Sequence[Tensor]) -> None:
        """Average these parameters' gradients over the replicas, and `flags` with them."""
        average_([flags, *map(gradient_to_reduce, params)], self.owner.process_group)

    def collect(self) -> None:
        """Complete the gradients for the step, or refuse it. Every rank calls this."""
        if self.replicas is not None:
            self.replicas.complete()

    before_clipping = collect  # whatever must see the gradients unclipped; a subclass's checks wait for the step

    def end(self, members: Members) -> None:
        if self.replicas is not None:
            self.replicas.after_step()
