"""What a method works with: a `Member` for each parameter, and the `Part`s that it is given and does not inherit."""

import weakref
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, Generic, Literal, Protocol

import torch
from torch import Tensor, nn

from memopt_core.distributed.shards import Shard, local, shard_of
from memopt_core.kernels import Kernels, kernels_for
from memopt_core.kernels.interface import compute_dtype
from memopt_core.kernels.jobs import AdamStep
from memopt_core.kernels.noise import noise_key
from memopt_core.options import Betas, Group, OptionsT
from memopt_core.state.buffers import Buffer, State, flat, write_back

# An overlay's role is "delta", as checkpoints spell it.
Role = Literal["embedding", "vocabulary_head", "task_head", "pooler", "adapter", "delta", "norm", "other"]


@dataclass(slots=True)
class Member(Generic[OptionsT]):
    param: Tensor
    index: int  # among all the optimizer's parameters
    name: str
    compressed: bool  # whether the method applies; the rest get dense AdamW
    group: Group
    options: OptionsT
    state: State  # empty before the parameter's first step
    role: Role = "other"
    place: int = 0  # within its group
    weights: Tensor = field(init=False)  # the parameter, or this rank's rows of it
    shard: Shard | None = field(init=False)
    grad_norm: Tensor | None = field(init=False, default=None)  # of this rank's gradient, if this step has measured it
    guard: Tensor | None = field(init=False, default=None)  # a number; if it is not finite, dense AdamW skips the step

    def __post_init__(self) -> None:
        self.shard = shard_of(self.param)
        self.weights = self.param if self.shard is None else local(self.param)

    def before_first_step(self) -> "Member[OptionsT]":
        return replace(self, state={})

    def unsharded(self) -> "Member[OptionsT]":
        """Return this member with the shapes that one process gives it."""
        whole = replace(self)
        whole.shard, whole.weights = None, Shard(None, 0, 1).longest_piece(self.param)
        return whole

    def on_first_rank(self, shard: Shard) -> "Member[OptionsT]":
        """Return this member before its first step, with the shapes that the first of these shards gives it."""
        first = self.before_first_step()
        first.shard, first.weights = shard._replace(rank=0), shard.longest_piece(self.param)
        return first

    @property
    def label(self) -> str:
        return self.name or f"parameter {self.index}"

    @property
    def steps_taken(self) -> int:
        """The parameter's step count, which during an update includes this step."""
        steps: int = self.state.get("step", 0)
        return steps

    # All that a rule in plain torch needs

    def like_weights(self) -> Buffer:
        """Declare a buffer with an entry for each of this rank's weights, in fp32 or better."""
        return Buffer(tuple(self.weights.shape), compute_dtype(self.param.dtype), shard_axis=0)

    def read_grad(self) -> Tensor:
        """Return this rank's gradient, in the shape and dtype of `like_weights()`. It must not be changed."""
        return self.grad.detach().to(compute_dtype(self.param.dtype))

    def apply(self, update: Tensor) -> None:
        """`w ← w·(1 - lr·weight_decay) - lr·update`, rounded stochastically if the weights are in half precision."""
        if update.shape != self.weights.shape:
            raise ValueError(f"The update of {self.label} has shape {tuple(update.shape)}, unlike its weights.")
        with self.flat_weights() as weights:
            change = flat(update).to(weights.device, compute_dtype(weights.dtype)) * -self.options.lr
            if self.options.weight_decay:
                change.add_(weights, alpha=self.decay - 1)
            self.kernels.add_rounded(weights, change, self.noise_key)

    # For a rule that calls kernels

    @property
    def kernels(self) -> Kernels:
        return kernels_for(self.group.get("backend", "torch"), self.param.device)

    @property
    def grad(self) -> Tensor:
        grad = self.param.grad
        assert grad is not None
        return grad if self.shard is None else local(grad)

    @property
    def noise_key(self) -> int:
        return noise_key(self.options.seed, self.steps_taken, self.index)

    @property
    def decay(self) -> float:
        return 1 - self.options.lr * self.options.weight_decay

    def adam_step(self, lr: float, betas: Betas, eps: float) -> AdamStep:
        return AdamStep(lr, *betas, eps, 1 - lr * self.options.weight_decay, self.noise_key)

    @contextmanager
    def flat_weights(self) -> Iterator[Tensor]:
        """Yield this rank's weights in row-major order, to be changed in place."""
        entries = flat(self.weights)
        yield entries
        write_back(self.weights, entries)


Members = Sequence[Member[Any]]


class Owner(Protocol):
    """The optimizer, as its parts see it."""

    defaults: dict[str, Any]
    param_groups: list[Group]
    state: dict[Tensor, State]
    replicated: bool
    process_group: "torch.distributed.ProcessGroup | None"

    @property
    def method(self) -> str: ...

    def members(self) -> Iterator[Member[Any]]: ...

    def checked_member(self, param: Tensor) -> Member[Any]: ...

    def checked_members(self, params: Iterable[Tensor]) -> list[Member[Any]]: ...

    def update_early(self, members: Members) -> None: ...

    def warn(self, message: str) -> None: ...


class Part:
    """A set of callbacks for the events of an optimizer's life. A copy of the optimizer gets new parts."""

    is_optimizer_state = False  # whether `state_bytes` counts the tensors that it holds

    def __init__(self, owner: Owner) -> None:
        self._owner = weakref.ref(owner)  # so that hooks go as soon as the optimizer does

    @property
    def owner(self) -> Owner:
        owner = self._owner()
        assert owner is not None
        return owner

    @property
    def owner_is_alive(self) -> bool:
        return self._owner() is not None

    def admit(self, members: Members) -> None:
        """Called with the parameters of new groups. An exception refuses them."""

    def attach(self, model: nn.Module) -> None:
        """Called with the model that the parameters belong to."""

    def remove_hooks(self) -> None:
        """Leave the model as it was before."""

    def restart(self) -> None:
        """Called when a load or a copy has replaced the groups and the state."""

    def prepare(self, members: Members) -> None:
        """Called before a step allocates any missing state. An exception refuses the step."""

    def before_update(self, members: Members) -> None:
        """Called before these weights first move in a step, which may be in a backward pass. It may refuse that."""

    def begin(self, members: Members) -> None:
        """Called as the step begins. The members' counts include it, and no weight has moved since the passes."""

    def end(self, members: Members) -> None:
        """Called when the step has ended."""

    def summary(self) -> str:
        """Return what this part adds to the line that integrations log at set-up."""
        return ""

    def before_saving(self) -> None:
        """Write to the groups whatever must outlast this process."""

    def check_loaded(self, members: Members) -> str | None:
        """Return what is wrong with the loaded state that belongs to no one parameter."""
        return None

    def shared_bytes(self, members: Members) -> int:
        """Return the size of that state, once these parameters have stepped."""
        return 0
