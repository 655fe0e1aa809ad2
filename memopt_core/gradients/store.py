"""The gradient store in its plainest form, an ordinary `.grad`, and when it averages gradients over replicas."""

import weakref
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import is_dataclass
from itertools import compress
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from memopt_core._compat import accumulates_into_all, after_backward, tree_leaves
from memopt_core.distributed.averaging import average_
from memopt_core.distributed.shards import local
from memopt_core.options import OptionError
from memopt_core.state.member import Member, Members, Part

NOT_UNDER_FSDP = (
    "FSDP2 owns the gradient's memory; use grad_storage='dense'. Under FSDP2 only column_adafactor can release "
    "gradients or hold them in int8"
)


class Limits(NamedTuple):
    """What a store cannot do, each as its cause and remedy, and what it asks of a framework."""

    scaling: str | None = None  # clipping or scaling gradients between the backward pass and the step
    accumulation: str | None = None
    sharding: str | None = None
    needs_integration: bool = False  # a framework that knows only `loss.backward()` and `.grad` would get it wrong
    talks_to_replicas: bool = False  # it sends data itself, so that no rank may stop before the others

    def refuse_scaling(self, cause: str) -> None:
        if self.scaling:
            raise OptionError(f"{cause} cannot be right here: {self.scaling}.")


class GradientStore(Part):
    """Holds gradients between the backward pass and the step. A parameter steps if it has a `.grad`."""

    storage: ClassVar[str] = "dense"  # the value of `grad_storage` that chooses it
    frees: ClassVar[bool] = False  # whether it takes gradients without `compact_grads` too
    announces_passes = False  # whether an integration runs every training pass inside `training_pass`
    replicas: "Replicas | None" = None  # set under DDP

    @property
    def limits(self) -> Limits:
        return Limits()

    def declared_gradient_bytes(self, member: Member[Any]) -> int:
        return member.weights.nbytes

    def backward(self, loss: Tensor) -> None:
        loss.backward()

    def training_pass(self, loss_scale: float = 1.0) -> AbstractContextManager[None]:
        """Return a context whose backward passes are for training, and have their loss multiplied by this."""
        return nullcontext()

    def during_backward(self) -> None:
        """Called at least once in each backward pass that concerns the store."""
        if self.replicas is not None:
            self.replicas.during_backward()

    def passes_applied(self, param: Tensor) -> int:
        """Return how many of this step's backward passes have updated the parameter already."""
        return 0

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

    def begin_run(self) -> None:
        """Called when an integration starts to train with the optimizer."""

    def end_run(self) -> None:
        self.discard_held_gradients()

    def taken_parameters(self) -> list[Tensor]:
        """Return the parameters whose gradients this store takes from autograd, and DDP must leave alone."""
        return []

    def start_replicas(self, params: Sequence[Tensor]) -> None:
        """From now on, average the gradients of these parameters, which DDP does not."""
        self.replicas = Replicas(self, params)

    def average(self, flags: Tensor, params: Sequence[Tensor]) -> None:
        """Average these parameters' gradients over the replicas, and `flags` with them."""
        average_([flags, *map(gradient_to_reduce, params)], self.owner.process_group)

    def collect(self) -> None:
        """Complete the gradients for the step, or refuse it. Every rank calls this."""
        if self.replicas is not None:
            self.replicas.complete()

    before_clipping = collect  # whatever must see the gradients unclipped; a subclass's checks wait for the step

    def prepare(self, members: Members) -> None:
        if any(group.get("grad_storage", self.storage) != self.storage for group in self.owner.param_groups):
            raise OptionError(
                f"This optimizer was made with grad_storage={self.storage!r}. To change that, make a new one, "
                "and load this one's state_dict() into it."
            )

    def end(self, members: Members) -> None:
        if self.replicas is not None:
            self.replicas.after_step()


def _tensors_in(output: Any) -> list[Tensor]:
    leaves = tree_leaves(output)
    nested = [tensor for leaf in leaves if is_dataclass(leaf) for tensor in _tensors_in(vars(leaf))]
    return [leaf for leaf in leaves if isinstance(leaf, Tensor)] + nested


def gradient_to_reduce(param: Tensor) -> Tensor:
    """Return a parameter's gradient, after making it zeros if this rank has none."""
    if param.grad is None:
        param.grad = torch.zeros_like(param)
    return param.grad


class Replicas:
    """Decides when a store averages the gradients that DDP does not: those that it takes, and those frozen at first.

    As in DDP, that is when a backward pass ends. `params` must be in the same order on every rank.
    """

    def __init__(self, store: GradientStore, params: Sequence[Tensor]) -> None:
        self.params, self._store = params, weakref.ref(store)
        self._is_averaged = self.is_wanted = self._is_queued = False

    def trainable(self) -> list[Tensor]:
        return [param for param in self.params if param.requires_grad]

    def after_forward(self, output: Any, synchronises: bool) -> None:
        self._is_averaged, self.is_wanted, self._is_queued = False, synchronises, False
        # From the outputs, because a rank may use none of the parameters, and checkpointing may nest passes.
        store = self._store()
        for tensor in _tensors_in(output) if store and (store.frees or (synchronises and self.trainable())) else ():
            if tensor.grad_fn is not None:
                tensor.register_hook(self._on_output)

    def _on_output(self, _: Tensor) -> None:
        if accumulates_into_all() and (store := self._store()) is not None:
            store.during_backward()

    def during_backward(self) -> None:
        self._is_averaged = False
        if self.is_wanted and not self._is_queued:
            self._is_queued = True
            after_backward(self.average)

    def complete(self) -> None:
        """Average now, if the backward pass has not, as when no DDP wrapper announced it."""
        if not self._is_averaged:
            self.average()

    def after_step(self) -> None:
        self._is_averaged = self.is_wanted = False

    @torch.no_grad()
    def average(self) -> None:
        """Average the gradients, and drop those that no rank had. Averaging twice changes nothing."""
        store, params = self._store(), self.trainable()
        if store is not None and store.owner_is_alive and params:
            missing = [param.grad is None for param in params]
            unused = params[0].new_zeros(len(params), dtype=torch.float32)
            for place in compress(range(len(params)), missing):
                unused[place] = 1
            store.average(unused, params)
            if any(missing):  # only then does the host need the answer
                for param in compress(params, (unused == 1).tolist()):
                    param.grad = None
        self._is_averaged, self._is_queued = True, False
