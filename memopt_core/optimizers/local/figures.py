"""The norms that local training reports, for any optimizer's state."""

from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor

from memopt_core.engine.adam import MOMENTS
from memopt_core.state.part import Members
from memopt_core.stats.norms import total_norm
from memopt_core.stats.recording import Observer, Record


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
