"""Local training around any torch optimizer."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from memopt_core.distributed.shards import is_sharded
from memopt_core.engine.optimizer import MemoptOptimizer
from memopt_core.gradients.scaling import scale_
from memopt_core.optimizers.local.rounds import LocalTraining, RoundOptions
from memopt_core.options import OptionError, suggestion
from memopt_core.stats.norms import total_norm
from memopt_core.stats.recording import Record

_FIELD_REMEDY = "Take it out of optim_fields_to_average."


class LocalOptimizer(LocalTraining, torch.optim.Optimizer):
    """Steps `optim` on this worker alone, and averages the workers' weights at the end of each round.

    Args:
        optim: Any torch optimizer. Its groups and state are shared, so a scheduler may be built on either.
        warmup_steps: Steps during which rounds last `init_h`.
        total_steps: Length of the run, which ends averaged.
        alpha, power: A round lasts `(alpha / lr) ** power` steps. An `alpha` of 0 keeps it at `init_h`.
        min_h: Shortest round under that rule.
        init_h: Steps in a round during warm-up.
        step_ctr: Steps already taken.
        optim_fields_to_average: Keys of `optim`'s state to average with the weights, such as `exp_avg`.
        process_group: The workers; by default all.
        log_every: Steps between records for `stats()`.
    """

    method = "LocalOptimizer"

    def __init__(
        self,
        optim: torch.optim.Optimizer,
        warmup_steps: int,
        total_steps: int,
        alpha: float = 0,
        power: float = 2,
        min_h: int = 1,
        init_h: int = 1,
        step_ctr: int = 0,
        optim_fields_to_average: Sequence[str] | None = None,
        process_group: "torch.distributed.ProcessGroup | None" = None,
        log_every: int | None = None,
    ) -> None:
        schedule = {"warmup_steps": warmup_steps, "total_steps": total_steps, "alpha": alpha, "power": power}
        schedule |= {} if log_every is None else {"log_every": log_every}
        self._options = RoundOptions.validated(schedule | {"min_h": min_h, "init_h": init_h})
        if not isinstance(step_ctr, int) or step_ctr < 0:
            raise OptionError(f"step_ctr must be a whole number, at least 0; got {step_ctr!r}.")
        fields = optim_fields_to_average or ()
        self.optim, self.process_group = optim, process_group
        self._fields = (fields,) if isinstance(fields, str) else tuple(fields)
        if any(is_sharded(param) for param in self._params()):
            raise OptionError("Local rounds need a whole model on each worker. Do not shard it.")
        if isinstance(optim, MemoptOptimizer):
            if self._fields and not optim.averageable_state and any(member.compressed for member in optim.members()):
                raise OptionError(
                    f"{optim.method}'s {self._fields[0]} means something else on each worker. {_FIELD_REMEDY}"
                )
            optim.replicated = False
            if log_every is not None:
                optim.set_options(log_every=log_every)
        self._position["steps_done"] = step_ctr
        self.__setstate__({})  # gives this object torch's hook tables

    @property
    def param_groups(self) -> list[dict[str, Any]]:  # type: ignore[override]
        return self.optim.param_groups

    @property
    def state(self) -> Any:  # type: ignore[override]
        return self.optim.state

    @property
    def defaults(self) -> dict[str, Any]:  # type: ignore[override]
        return dict(self.optim.defaults)

    def __getstate__(self) -> dict[str, Any]:
        return {name: vars(self)[name] for name in ("optim", "process_group", "_options", "_fields")}

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self.optim.add_param_group(param_group)

    def zero_grad(self, set_to_none: bool = True) -> None:
        self.optim.zero_grad(set_to_none)

    def attach(self, model: nn.Module) -> None:
        """Register the model, so that its BatchNorm statistics are averaged with the weights."""
        self._model = model
        if isinstance(self.optim, MemoptOptimizer):
            self.optim.attach(model)

    def _gradients(self) -> list[Tensor]:
        return [param.grad for param in self._params() if param.grad is not None]

    def backward(self, loss: Tensor) -> None:
        self.optim.backward(loss) if isinstance(self.optim, MemoptOptimizer) else loss.backward()

    def scale_gradients_(self, factor: Tensor | float) -> None:
        if isinstance(self.optim, MemoptOptimizer):
            self.optim.scale_gradients_(factor)
        else:
            scale_(self._gradients(), factor)

    def clip_grad_norm_(self, max_norm: float, norm_type: float = 2.0) -> Tensor:
        if isinstance(self.optim, MemoptOptimizer):
            return self.optim.clip_grad_norm_(max_norm, norm_type)
        return torch.nn.utils.clip_grad_norm_(self._params(), max_norm, norm_type)

    def _round_options(self) -> RoundOptions:
        return dataclasses.replace(self._options, lr=float(self.param_groups[0]["lr"]))

    def _moments_to_average(self) -> Iterator[Tensor]:
        """Yield the state to average. A worker that has never had a gradient for a parameter gives zeros."""
        for param in (param for param in self._params() if param.requires_grad):
            for field in self._fields:
                value = self.state.get(param, {}).get(field)
                yield torch.zeros_like(param) if value is None else value

    def _check_fields(self) -> None:
        for param, state in self.state.items():
            for field in self._fields if state else ():
                if field not in state:
                    raise OptionError(f"{type(self.optim).__name__} keeps no {field!r}. {suggestion(field, state)}")
                value = state[field]
                if not (isinstance(value, Tensor) and value.numel() == param.numel() and value.is_floating_point()):
                    raise OptionError(
                        f"{field} does not hold one float per weight, so it cannot be averaged. {_FIELD_REMEDY}"
                    )

    def step(self, closure: Callable[[], Any] | None = None) -> bool:  # type: ignore[override]
        """Step `optim`, with `closure` if given. Return whether this ended a round, and so averaged the weights."""

        def take_step() -> None:
            record = self._start_record()
            self.optim.step() if closure is None else self.optim.step(closure)
            self._check_fields()
            if isinstance(self.optim, MemoptOptimizer):
                self.latest_record = self.optim.latest_record
            elif record is not None:
                record.finish(self._position["steps_done"] + 1)
                record.set("grad_norm", total_norm(self._gradients()))
                self.latest_record = record

        return self._local_step(take_step)

    def _start_record(self) -> Record | None:
        """Start a record if one is due. A memopt optimizer makes its own, to which the round's metrics are added."""
        log_every = 0 if isinstance(self.optim, MemoptOptimizer) else self._options.log_every
        due = log_every and (self._position["steps_done"] + 1) % log_every == 0
        return Record(param.device for param in self._params()) if due else None

    def state_dict(self) -> dict[str, Any]:
        return self._add_worker_state(self.optim.state_dict())

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        position, restore = self._position, self._check_worker(state_dict)
        self.optim.load_state_dict(state_dict)
        restore()
        if "rounds" not in state_dict["param_groups"][0]:  # the inner optimizer's own: `step_ctr` says where we are
            self._position.update(position)
