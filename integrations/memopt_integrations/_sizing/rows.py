"""Each method's memory on one model, with its peak if there is a workload."""

from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor, nn

from memopt_core import REGISTRY
from memopt_core.binding import Footprint, adamw_footprint, footprint
from memopt_core.binding.sizes import rehearsal
from memopt_integrations._sizing.depth import layer_list
from memopt_integrations._sizing.peers import PEERS, dequantised_bytes, peer_footprint, with_lora
from memopt_integrations._sizing.trace import Method, pass_bytes
from memopt_integrations._sizing.workload import Workload


class Row(NamedTuple):
    footprint: Footprint
    peak_bytes: int | None = None

    @property
    def needed_bytes(self) -> int:
        return self.footprint.total_bytes if self.peak_bytes is None else self.peak_bytes


def _bytes(module: nn.Module) -> int:
    return sum(param.nbytes for param in module.parameters())


class Sizer:
    """Methods whose passes are alike share one trace."""

    def __init__(self, model: nn.Module, shards: int) -> None:
        self.model, self.shards = model, shards
        self._passes: dict[tuple[Workload, str, float], int] = {}

    def footprint(self, name: str, options: dict[str, Any]) -> Footprint:
        if name in PEERS:
            return peer_footprint(name, self.model, self.shards)
        if name == "adamw":
            return adamw_footprint(self.model, self.shards)
        return footprint(name, self.model, self.shards, **options)

    def _gathered_bytes(self) -> int:
        """FSDP2 holds whole what lies outside the layers, the running layer and the next."""
        layers = (layer_list(self.model) or ("", nn.ModuleList()))[1]
        return _bytes(self.model) - _bytes(layers) + 2 * max(map(_bytes, layers), default=0)

    def _pass_bytes(self, name: str, options: dict[str, Any], held: Footprint, workload: Workload) -> int:
        method: Method
        can = REGISTRY[name].capabilities if name in REGISTRY else None
        if name in ("lora", "qlora"):
            kind, share, method = "lora", 1.0, with_lora
        elif can and (can.second_order or (can.compact and self.shards == 1)):
            kind, share, method = f"{name} {options}", 1.0, partial(rehearsal, name, **options)
        else:
            trained = sum(param.nbytes for param in self.model.parameters() if param.requires_grad)
            kind, share, method = "dense", held.grad_bytes / trained, lambda _: nullcontext(Tensor.backward)
        if (key := (workload, kind, round(share, 3))) not in self._passes:
            self._passes[key] = pass_bytes(self.model, workload, method, share)
        return self._passes[key]

    def row(self, name: str, options: dict[str, Any], workload: Workload | None) -> Row:
        held = self.footprint(name, options)
        if workload is None:
            return Row(held)
        peak = held.weight_bytes + held.state_bytes + self._pass_bytes(name, options, held, workload)
        peak += sum(buffer.nbytes for buffer in self.model.buffers())
        peak += dequantised_bytes(self.model) if name == "qlora" else 0
        peak += self._gathered_bytes() if self.shards > 1 and not held.unsharded_because else 0
        return Row(held, max(peak, held.total_bytes))
