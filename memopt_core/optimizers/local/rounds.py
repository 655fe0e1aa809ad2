"""The rounds of local training: their length, the averaging at their end, and each worker's checkpoint.

Gu and others, "A Quadratic Synchronization Rule", arXiv 2310.14423.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from memopt_core._compat import StepsOnOverflow
from memopt_core._logs import logger
from memopt_core.base.checksum import checksum
from memopt_core.distributed.averaging import average_, rank, world_size
from memopt_core.engine.adam import MOMENTS
from memopt_core.optimizers.local.batchnorm import running_statistics
from memopt_core.options import Options, option
from memopt_core.state.buffers import Scalar, mismatch
from memopt_core.state.checkpoint import CheckpointError, check_outline, damaged
from memopt_core.state.member import Members
from memopt_core.stats.norms import total_norm
from memopt_core.stats.recording import Observer, Record, Reporting

_whole = partial(option, per_group=False)
_START = {"steps_done": 0, "length": 0, "steps_left": 0, "bytes_sent": 0}


@dataclass(frozen=True)
class RoundOptions(Options):
    warmup_steps: int | None = _whole(
        None, "Steps during which rounds last `init_h`; integrations supply it", at_least=0
    )
    total_steps: int | None = _whole(None, "Length of the run, which ends averaged; integrations supply it", at_least=1)
    alpha: float = _whole(0.0, "A round lasts `(alpha / lr) ** power` steps; 0 keeps it at `init_h`", at_least=0)
    power: float = _whole(2.0, "Exponent of the rule", above=0)
    min_h: int = _whole(1, "Shortest round under the rule", at_least=1)
    init_h: int = _whole(1, "Steps in a round during warm-up, or always if `alpha` is 0", by_name=4, at_least=1)

    @property
    def averaged_fields(self) -> Sequence[str]:
        """The state that is averaged with the weights."""
        return ()

    def sharding_obstacle(self) -> str | None:
        return "local rounds need a whole model on each worker; use DDP, or ldadamw"

    def round_length(self, steps_done: int) -> int:
        remaining = math.inf if self.total_steps is None else self.total_steps - steps_done
        length: float = self.init_h
        if self.alpha and steps_done >= (self.warmup_steps or 0):
            exponent = self.power * (math.log(self.alpha) - math.log(self.lr)) if self.lr > 0 else math.inf
            # The small factor keeps (0.3 / 0.1) ** 2, which is 8.999..., from becoming 8.
            length = max(math.exp(exponent) * (1 + 1e-12), self.min_h) if exponent < 40 else math.inf
        length = min(length, remaining)
        return max(1, self.min_h if length == math.inf else int(length))


class GradientNorm(Observer):
    def measure(self, members: Members, record: Record) -> None:
        record.set("grad_norm", total_norm(member.grad for member in members))


def record_norms(record: Record, params: Iterable[Tensor], states: Mapping[Tensor, Mapping[str, Any]]) -> None:
    trained = [param for param in params if param.requires_grad]
    record.set("weight_norm", total_norm(param.detach() for param in trained))
    for name in (*MOMENTS, "momentum_buffer"):
        held = (states.get(param, {}).get(name) for param in trained)
        if moments := [moment for moment in held if isinstance(moment, Tensor) and moment.is_floating_point()]:
            record.set(f"{name}_l1", total_norm(moments, 1))
            record.set(f"{name}_l2", total_norm(moments))


class LocalTraining(Reporting, StepsOnOverflow):
    """A mix-in that runs an optimizer in rounds. The position lives in its first group, and so in its checkpoints.

    It steps even when a loss scaler finds an overflow, so that this worker's count keeps pace with the others.
    """

    param_groups: list[dict[str, Any]]
    state: Any
    process_group: "dist.ProcessGroup | None" = None

    _model: nn.Module | None = None
    _own_weights: "_OwnWeights | None" = None
    _start_checksum = 0.0
    _trained: frozenset[Tensor] = frozenset()  # in the latest step

    def _round_options(self) -> RoundOptions:
        raise NotImplementedError

    def _moments_to_average(self) -> Iterator[Tensor]:
        raise NotImplementedError

    @property
    def needs_integration(self) -> bool:
        return True

    @property
    def _position(self) -> dict[str, int]:
        position: dict[str, int] = self.param_groups[0].setdefault("rounds", dict(_START))
        return position

    @property
    def is_averaged(self) -> bool:
        """Whether the model holds the same weights on every worker."""
        alone = world_size(self.process_group) == 1
        return alone or self._own_weights is not None or self._position["steps_left"] == 0

    def get_local_step(self) -> int:
        """Return `H`, the length of this round or, between rounds, of one that starts at the current learning rate."""
        if self._position["steps_left"]:
            return self._position["length"]
        return self._round_options().round_length(self._position["steps_done"])

    def _weights(self) -> list[Tensor]:
        params = [param for param in self._params() if param.requires_grad or param in self._trained]
        return [param.detach() for param in params] + ([] if self._model is None else running_statistics(self._model))

    def _params(self) -> list[Tensor]:
        return [param for group in self.param_groups for param in group["params"]]

    def _average_newly_frozen(self) -> None:
        """Average the parameters that were frozen since the last step, which the round's end will skip."""
        frozen = [param.detach() for param in self._params() if param in self._trained and not param.requires_grad]
        if self._position["steps_left"]:
            self._position["bytes_sent"] += average_(frozen, self.process_group)
        self._trained = frozenset(param for param in self._params() if param.requires_grad)

    def _local_step(self, take_step: Callable[[], Any]) -> bool:
        if self._own_weights is not None:
            raise RuntimeError("step() cannot run inside `with optimizer.averaged():`.")
        self._average_newly_frozen()
        position = self._position
        length, earlier_record = self.get_local_step(), self.latest_record
        if position["steps_done"] == 0 and world_size(self.process_group) > 1:
            self._start_checksum = _checksum([param.detach() for param in self._params() if param.requires_grad])
        if not getattr(self, "found_inf", False):
            if (scale := getattr(self, "grad_scale", None)) is not None:
                self.scale_gradients_(1 / scale)  # type: ignore[attr-defined]
            take_step()
        position.update(length=length, steps_left=(position["steps_left"] or length) - 1)
        position["steps_done"] += 1
        if position["steps_left"] == 0:
            self._end_round()
        if self.latest_record is not None and self.latest_record is not earlier_record:
            self._record_round(self.latest_record)
        return position["steps_left"] == 0

    def _check_workers_agree(self, device: torch.device) -> None:
        mine = torch.tensor([self._position["steps_done"], self._start_checksum], dtype=torch.float64, device=device)
        extremes = torch.cat([mine, -mine])
        dist.all_reduce(extremes, dist.ReduceOp.MAX, self.process_group)
        steps_differ, starts_differ = (extremes[:2] + extremes[2:] > 0).tolist()
        if steps_differ:
            raise RuntimeError(
                "The workers ended their rounds at different steps. Give them all the same learning-rate schedule, "
                "and call step() on each for every batch."
            )
        if starts_differ:
            raise RuntimeError("The workers started from different weights. Seed them alike, or use wrap_ddp().")

    @torch.no_grad()
    def _end_round(self) -> None:
        self._position["steps_left"] = 0
        if world_size(self.process_group) > 1:
            weights = self._weights()
            self._check_workers_agree(weights[0].device)
            self._position["bytes_sent"] += average_([*weights, *self._moments_to_average()], self.process_group)
        self._trained = frozenset()

    def finish_round(self) -> None:
        """Average the weights now, for a run that stops before `total_steps`. Every worker must call it."""
        if not self.is_averaged:
            self._end_round()

    @contextmanager
    def averaged(self) -> Iterator[None]:
        """Give the model the workers' average inside the block, to evaluate or save it. Every worker must enter."""
        if self._own_weights is not None:
            yield
            return
        weights = self._weights()
        # Between rounds the parameters agree already, but BatchNorm's statistics may be re-estimated in here.
        changing = weights if not self.is_averaged else [] if self._model is None else running_statistics(self._model)
        own = [tensor.to("cpu", copy=True) for tensor in changing]
        if not self.is_averaged:
            average_(weights, self.process_group)
        self._own_weights = _OwnWeights(own)
        try:
            yield
        finally:
            self._own_weights = None
            for tensor, value in zip(changing, own, strict=True):
                tensor.copy_(value)

    def _record_round(self, record: Record) -> None:
        record.set("local_steps", self._position["length"])
        record.set("bytes_sent", self._position["bytes_sent"])
        record_norms(record, self._params(), self.state)

    def _add_worker_state(self, state_dict: dict[str, Any]) -> dict[str, Any]:
        workers, position = world_size(self.process_group), dict(self._position)
        worker: dict[str, Any] = {"rank": rank(self.process_group), "workers": workers}
        if workers > 1 and position["steps_left"]:
            worker["weights"] = self._weights() if self._own_weights is None else self._own_weights.tensors
            if self._own_weights is not None:
                worker["average"] = list(map(checksum, self._weights()))
        first, *others = state_dict["param_groups"]
        return state_dict | {"param_groups": [first | {"rounds": position}, *others], "worker": worker}

    def _check_worker(self, state_dict: dict[str, Any]) -> Callable[[], None]:
        """Refuse another worker's state. Return a function that restores this worker once the rest has loaded."""
        workers, own_rank = world_size(self.process_group), rank(self.process_group)
        check_outline(state_dict)
        position = state_dict["param_groups"][0].get("rounds", _START)
        problem = mismatch(position, dict.fromkeys(_START, Scalar())) if isinstance(position, dict) else "no rounds"
        if problem:
            raise damaged(problem)
        in_mid_round = position["steps_left"] > 0
        if in_mid_round and workers > 1 and "worker" not in state_dict:
            raise CheckpointError(
                "This state is from the middle of a round, but lacks the worker's own weights. "
                "Save this optimizer's whole state_dict() on each worker, with torch.save."
            )
        saved = state_dict.get("worker", {"rank": own_rank, "workers": workers})
        same_workers = saved["workers"] == workers
        if same_workers and saved["rank"] != own_rank:
            raise CheckpointError(
                f"Worker {own_rank} was given the state of worker {saved['rank']}. "
                "In local training, each worker saves and loads its own optimizer state."
            )
        own: Sequence[Tensor] = saved.get("weights", ()) if same_workers else ()
        if own and [value.shape for value in own] != [tensor.shape for tensor in self._weights()]:
            raise CheckpointError("This worker's saved weights do not fit the model. Build it as it was when saved.")
        # An integration has loaded the model by now. If that is not the average that was saved, someone has edited it.
        is_loaded = own and "average" in saved and getattr(self, "takes_loaded_tensors", False)
        is_edited = is_loaded and list(saved["average"]) != list(map(checksum, self._weights()))
        return lambda: self._restore_worker(() if is_edited else own, saved["workers"])

    def _restore_worker(self, own: Sequence[Tensor], saved_workers: int) -> None:
        workers = world_size(self.process_group)
        for tensor, value in zip(self._weights(), own, strict=False):
            tensor.copy_(value)
        if saved_workers != workers:
            self._position["steps_left"] = 0
            logger.warning(
                "This checkpoint was written by %d workers and there are now %d. Resuming from the averaged model, "
                "with a new round.", saved_workers, workers,
            )  # fmt: skip


class _OwnWeights:
    """A worker's own weights, in host memory while the model holds the average."""

    is_optimizer_state = False

    def __init__(self, tensors: list[Tensor]) -> None:
        self.tensors = tensors


def _checksum(params: list[Tensor]) -> float:
    """Sum a few entries of each parameter, on the host so that every kind of device gives the same."""
    return float(sum(sum(param[(0,) * (param.dim() - 1)].flatten()[:8].tolist()) for param in params if param.numel()))
