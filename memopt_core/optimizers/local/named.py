"""Local SGD and Local AdamW. Gu and others, "A Quadratic Synchronization Rule", arXiv 2310.14423."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from torch import Tensor, nn

from memopt_core.engine.adam import MOMENTS, declare_dense, dense_job, run_adamw
from memopt_core.engine.method import Parts
from memopt_core.engine.optimizer import MemoptOptimizer
from memopt_core.optimizers.local.rounds import GradientNorm, LocalTraining, RoundOptions
from memopt_core.options import AdamOptions, KernelOptions, OptionError, option
from memopt_core.state import Declaration, allocate
from memopt_core.state.member import Member

RoundsT = TypeVar("RoundsT", bound=RoundOptions)


class _LocalMethod(LocalTraining, MemoptOptimizer[RoundsT]):
    """The base of the registered local methods: it runs their steps in rounds."""

    replicated = False
    parts = Parts(others=(GradientNorm,))

    def attach(self, model: nn.Module) -> None:
        super().attach(model)
        self._model = model

    def _round_options(self) -> RoundOptions:
        return self.schema.of_group(self.param_groups[0])

    def _moments_to_average(self) -> Iterator[Tensor]:
        """Yield the state to average. A worker that has never had a gradient for a parameter gives zeros."""
        for member in self.members():
            if member.param.requires_grad and (fields := member.options.averaged_fields):
                state = member.state or allocate(self._declare(member), member.param.device)
                yield from (state[field] for field in fields)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Take one step. Return the closure's loss if there is one, and otherwise whether the weights were averaged."""
        losses = []
        averaged = self._local_step(lambda: losses.append(self._run_step(closure)))
        return averaged if closure is None or not losses else losses[0]

    def state_dict(self) -> dict[str, Any]:
        return self._add_worker_state(super().state_dict())

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        restore: list[Callable[[], None]] = []
        with self.register_load_state_dict_pre_hook(lambda _, loading: restore.append(self._check_worker(loading))):
            super().load_state_dict(state_dict)
        restore[0]()


@dataclass(frozen=True)
class LocalAdamWOptions(RoundOptions, AdamOptions):
    avg_m: bool = option(False, "Average the first moments with the weights")
    avg_v: bool = option(False, "Average the second moments with the weights")

    @property
    def averaged_fields(self) -> Sequence[str]:
        return [name for name, wanted in zip(MOMENTS, (self.avg_m, self.avg_v), strict=True) if wanted]


class LocalAdamW(_LocalMethod[LocalAdamWOptions]):
    """AdamW on each worker alone, with the weights averaged between rounds.

    Args:
        params: Parameters, `(name, parameter)` pairs or groups.
        lr: The learning rate.
        **options: Any of the method's options, which `memopt list` and its page describe.
    """

    method = "local_adamw"
    schema = LocalAdamWOptions
    updates_all_at_once = True

    def declare(self, member: Member[LocalAdamWOptions]) -> Declaration:
        return declare_dense(member)

    def update(self, bucket: Sequence[Member[LocalAdamWOptions]]) -> None:
        run_adamw(bucket, dense_job)


@dataclass(frozen=True)
class LocalSGDOptions(RoundOptions, KernelOptions):
    lr: float = option(0.3, "Learning rate; AdamW's is far too low", at_least=0)
    momentum: float = option(0.0, "Momentum, as in torch's SGD", at_least=0, below=1)
    nesterov: bool = option(False, "Use Nesterov's form of the momentum")

    def check_combination(self) -> None:
        if self.nesterov and not self.momentum:
            raise OptionError("nesterov needs a momentum above 0.")


class LocalSGD(_LocalMethod[LocalSGDOptions]):
    """SGD with decoupled weight decay on each worker alone, with the weights averaged between rounds.

    Args:
        params: Parameters, `(name, parameter)` pairs or groups.
        lr: The learning rate.
        **options: Any of the method's options, which `memopt list` and its page describe.
    """

    method = "local_sgd"
    schema = LocalSGDOptions

    def declare(self, member: Member[LocalSGDOptions]) -> Declaration:
        return {"momentum_buffer": member.like_weights()} if member.options.momentum else {}

    def update(self, bucket: Sequence[Member[LocalSGDOptions]]) -> None:
        for member in bucket:
            options, direction = member.options, member.read_grad()
            if options.momentum:
                buffer = member.state["momentum_buffer"].mul_(options.momentum).add_(direction)
                direction = direction.add(buffer, alpha=options.momentum) if options.nesterov else buffer
            member.apply(direction)
