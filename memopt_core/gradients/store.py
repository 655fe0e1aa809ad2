"""The gradient store, and its plainest kind: an ordinary `.grad`."""

from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from memopt_core.distributed.averaging import average_
from memopt_core.distributed.shards import local
from memopt_core.gradients.clipping import scale_
from memopt_core.options import OptionError
from memopt_core.state.member import Member
from memopt_core.state.part import Members, Part

if TYPE_CHECKING:
    from memopt_core.gradients.replicas import Replicas


class GradientStore(Part):
    """Owns hooks, accumulation, scaling, averaging and clearing. A parameter steps if it has a `.grad`."""

    replicas: "Replicas | None" = None

    @property
    def needs_adapter(self) -> bool:
        """Whether a framework that knows only `loss.backward()` and `.grad` would get it wrong."""
        return False

    def remove_hooks(self) -> None:
        """Leave the model as it was before."""

    def begin_run(self) -> None:
        """A framework begins to drive the optimizer."""

    def end_run(self) -> None:
        """It has finished, and any further backward pass is none of the optimizer's business."""
        self.discard_held_gradients()

    def declared_gradient_bytes(self, member: Member[Any]) -> int:
        """What a dense gradient takes beside the state."""
        return member.weights.nbytes

    def sharding_obstacle(self, member: Member[Any]) -> str | None:
        return None

    # From the backward pass to the step

    def backward(self, loss: Tensor) -> None:
        loss.backward()

    def collect(self) -> None:
        """Complete the gradients for the step, or refuse it. Every rank calls this."""
        self.complete_averaging()

    def has_stepped(self, param: Tensor) -> bool:
        """Whether the backward pass has already applied this parameter's gradient."""
        return False

    def end(self, members: Members) -> None:
        if self.replicas is not None:
            self.replicas.after_step()

    def discard_held_gradients(self) -> None:
        """Drop what the backward passes left beside `.grad`."""

    def held_gradients(self) -> Iterable[Tensor]:
        """What the backward passes left beside `.grad`. It is all proportional to the loss."""
        return ()

    def gradients(self) -> Iterator[Tensor]:
        """The memory behind each `.grad`, to be changed in place."""
        params = (param for group in self.owner.param_groups for param in group["params"])
        return (local(param.grad) for param in params if param.grad is not None)

    def applied(self, member: Member[Any]) -> Tensor:
        """The gradient entries that the next step will use."""
        return member.grad

    def refuse_accumulation(self, cause: str) -> None:
        """The framework will run several backward passes for one step, for this reason."""

    # Scaling

    def scaling_obstacle(self) -> str | None:
        """Why gradients must not be clipped or scaled between the backward pass and the step, if so."""
        return None

    def refuse_scaling(self, cause: str) -> None:
        if obstacle := self.scaling_obstacle():
            raise OptionError(f"{cause} cannot be right here: {obstacle}.")

    def before_clipping(self) -> None:
        """Finish whatever must see the gradients unclipped. Every rank calls this."""
        self.complete_averaging()

    def before_unscaling(self) -> Iterable[Tensor]:
        """Called as a `GradScaler` unscales `.grad`; returns what else it must unscale and check."""
        self.refuse_scaling("Loss scaling")
        return self.held_gradients()

    @torch.no_grad()
    def scale_(self, factor: Tensor | float) -> None:
        self.refuse_scaling("Scaling gradients")
        scale_([*self.held_gradients(), *self.gradients()], factor)

    # Compact gradients and replicas

    @property
    def talks_to_replicas(self) -> bool:
        """Whether it sends anything itself, so that no rank may stop before the others."""
        return False

    def compact_obstacle(self) -> str | None:
        """Why compact gradients cannot be right here, if they cannot."""
        return f"{self.owner.method} reads the whole gradient"

    def use_compact_grads(self, model: nn.Module) -> None:
        raise OptionError(f"compact_grads=True cannot be right here: {self.compact_obstacle()}.")

    def declared_compact_bytes(self, member: Member[Any]) -> int:
        """What the gradient takes with `compact_grads`."""
        return self.declared_gradient_bytes(member)

    def compact_parameters(self) -> list[Tensor]:
        """Those whose gradients DDP must leave alone."""
        return []

    def start_replicas(self, replicas: "Replicas | None" = None) -> None:
        """From now on, average what DDP does not."""
        self.replicas = replicas

    def complete_averaging(self) -> None:
        if self.replicas is not None:
            self.replicas.complete()

    def average(self, flags: Tensor, params: Sequence[Tensor]) -> None:
        average_([flags, *map(self.travelling, params)], self.owner.process_group)

    def travelling(self, param: Tensor) -> Tensor:
        """The tensor that stands for this gradient between replicas: zeros, if there was none."""
        if param.grad is None:
            param.grad = torch.zeros_like(param)
        return param.grad
