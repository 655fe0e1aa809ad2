"""Local SGD and Local AdamW. Gu and others, "A Quadratic Synchronization Rule", arXiv 2310.14423."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from torch import Tensor, nn

from memopt_core.base import MemoptOptimizer
from memopt_core.clipping import total_norm
from memopt_core.dense import MOMENTS, AdamOptions, declare_dense, dense_update
from memopt_core.kernels.interface import compute_dtype
from memopt_core.local.rounds import LocalTraining
from memopt_core.local.schedule import RoundOptions
from memopt_core.member import Member
from memopt_core.options import KernelOptions, OptionError, option
from memopt_core.recording import Record
from memopt_core.state import Buffer, Declaration, allocate, flat, write_back

RoundsT = TypeVar("RoundsT", bound=RoundOptions)


class _NamedLocal(LocalTraining, MemoptOptimizer[RoundsT]):
    replicated = False

    def _averaged_fields(self, options: RoundsT) -> Sequence[str]:
        return ()

    def _update_one(self, member: Member[RoundsT]) -> None:
        raise NotImplementedError

    def sharding_obstacle(self, member: Member[RoundsT]) -> str | None:
        return "local rounds need a whole model on each worker; use DDP, or ldadamw"

    def attach(self, model: nn.Module) -> None:
        self._model = model

    def _round_options(self) -> RoundOptions:
        return self.schema.of_group(self.param_groups[0])

    def _moments_to_average(self) -> Iterator[Tensor]:
        """A worker that has never had a gradient for a parameter counts as zero."""
        for member in self.members():
            if member.param.requires_grad and (fields := self._averaged_fields(member.options)):
                state = member.state or allocate(self._declare(member), member.param.device)
                yield from (state[field] for field in fields)

    def _update(self, members: Sequence[Member[RoundsT]]) -> None:
        for member in members:
            self._update_one(member)

    def _measure(self, members: Sequence[Member[RoundsT]], record: Record) -> None:
        record.set("grad_norm", total_norm(member.grad for member in members))

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Returns the closure's loss if there is a closure, and otherwise whether the weights were averaged."""
        losses = []
        averaged = self._local_step(lambda: losses.append(self._run_step(closure)))
        return averaged if closure is None or not losses else losses[0]

    def state_dict(self) -> dict[str, Any]:
        return self._with_worker(super().state_dict())

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        restore: list[Callable[[], None]] = []
        with self.register_load_state_dict_pre_hook(lambda _, loading: restore.append(self._checked_worker(loading))):
            super().load_state_dict(state_dict)
        restore[0]()


@dataclass(frozen=True)
class LocalAdamWOptions(RoundOptions, AdamOptions):
    avg_m: bool = option(False, "Average the first moments with the weights")
    avg_v: bool = option(False, "Average the second moments with the weights")


class LocalAdamW(_NamedLocal[LocalAdamWOptions]):
    """AdamW on each worker alone, with the weights averaged between rounds."""

    method = "local_adamw"
    schema = LocalAdamWOptions

    def _averaged_fields(self, options: LocalAdamWOptions) -> Sequence[str]:
        return [name for name, wanted in zip(MOMENTS, (options.avg_m, options.avg_v), strict=True) if wanted]

    def _declare(self, member: Member[LocalAdamWOptions]) -> Declaration:
        return declare_dense(member)

    def _update_one(self, member: Member[LocalAdamWOptions]) -> None:
        dense_update(self._kernels(member), member)


@dataclass(frozen=True)
class LocalSGDOptions(RoundOptions, KernelOptions):
    momentum: float = option(0.0, "Momentum, as in torch's SGD", at_least=0, below=1)
    nesterov: bool = option(False, "Use Nesterov's form of the momentum")

    def check_combination(self) -> None:
        if self.nesterov and not self.momentum:
            raise OptionError("nesterov needs a momentum above 0.")


class LocalSGD(_NamedLocal[LocalSGDOptions]):
    """SGD with decoupled weight decay on each worker alone, with the weights averaged between rounds."""

    method = "local_sgd"
    schema = LocalSGDOptions

    def _declare(self, member: Member[LocalSGDOptions]) -> Declaration:
        buffer = Buffer(tuple(member.param.shape), compute_dtype(member.param.dtype))
        return {"momentum_buffer": buffer} if member.options.momentum else {}

    def _update_one(self, member: Member[LocalSGDOptions]) -> None:
        options, weights = member.options, flat(member.param)
        direction = flat(member.grad).to(compute_dtype(weights.dtype))
        if options.momentum:
            buffer = member.state["momentum_buffer"].view(-1).mul_(options.momentum).add_(direction)
            direction = direction.add(buffer, alpha=options.momentum) if options.nesterov else buffer
        change = direction * -options.lr
        if options.weight_decay:
            change.add_(weights, alpha=member.decay - 1)
        self._kernels(member).add_rounded(weights, change, member.noise_key)
        write_back(member.param, weights)
