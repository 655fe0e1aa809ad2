"""Each method's memory on one model, with its peak if there is a workload."""

from contextlib import nullcontext
from functools import cached_property, partial
from typing import Any, NamedTuple

from torch import Tensor, nn

from memopt_core import REGISTRY
from memopt_core.binding import Footprint, adamw_footprint
from memopt_core.binding.dry_run import dry_run
from memopt_core.binding.sizes import Plan, plan
from memopt_integrations._sizing.convolutions import without_groups
from memopt_integrations._sizing.depth import layer_list
from memopt_integrations._sizing.peers import PEERS, peer_footprint, with_lora
from memopt_integrations._sizing.quantised import QUANTISED, Packing, bits_of, method_of, prepared_copy
from memopt_integrations._sizing.trace import Method, loops_over_tokens, pass_bytes
from memopt_integrations._sizing.workload import Workload


class Row(NamedTuple):
    footprint: Footprint
    peak_bytes: int | None = None
    passing_bytes: int = 0  # without a peak, what is known to come on top of the total

    @property
    def needed_bytes(self) -> int:
        return self.footprint.total_bytes + self.passing_bytes if self.peak_bytes is None else self.peak_bytes


def _bytes(module: nn.Module) -> int:
    return sum(param.nbytes for param in module.parameters())


class Sizer:
    """Sizes methods on one model. Those whose passes are alike share one trace."""

    def __init__(self, model: nn.Module, shards: int) -> None:
        self.model, self.shards = model, shards
        self.dtype = next(model.parameters()).dtype
        self._plans: dict[str, Plan] = {}
        self._passes: dict[tuple[Workload, str, frozenset[tuple[str, float]]], int] = {}

    @cached_property
    def _is_recurrent(self) -> bool:
        return loops_over_tokens(self.model)

    def _plan(self, name: str, options: dict[str, Any]) -> Plan:
        if name in PEERS:
            return Plan(peer_footprint(name, self.model, self.shards))
        if name == "adamw":
            return Plan(adamw_footprint(self.model, self.shards))
        planned = plan(method_of(name), self._model_for(name, options), self.shards, **options)
        saved = Packing.for_row(name, self.model).saved_bytes(self.model) if name in QUANTISED else 0
        return planned._replace(
            footprint=planned.footprint._replace(weight_bytes=planned.footprint.weight_bytes - saved)
        )

    def _model_for(self, name: str, options: dict[str, Any]) -> nn.Module:
        return prepared_copy(name, self.model, options) if name in QUANTISED else self.model

    def plan(self, name: str, options: dict[str, Any]) -> Plan:
        if (key := f"{name} {options}") not in self._plans:
            self._plans[key] = self._plan(name, options)
        return self._plans[key]

    def footprint(self, name: str, options: dict[str, Any]) -> Footprint:
        return self.plan(name, options).footprint

    def _gradient_shares(self, name: str, options: dict[str, Any]) -> dict[str, float]:
        """Return how much of each dense gradient stays once it is complete, where that is less than all."""
        kept = self.plan(name, options).gradient_bytes
        shares = {
            label: round(kept.get(label, param.nbytes / self.shards) / max(1, param.nbytes), 3)
            for label, param in self.model.named_parameters()
        }
        return {label: share for label, share in shares.items() if share < 1}

    def _passing_gradient_bytes(self, name: str, options: dict[str, Any]) -> int:
        """Return the largest dense gradient that `grad_storage` frees. No total has it, since it does not stay."""
        if options.get("grad_storage", "dense") == "dense":
            return 0
        unfreed = self.plan(name, options | {"grad_storage": "dense"}).gradient_bytes
        kept = self.plan(name, options).gradient_bytes
        return max((size * self.shards for label, size in unfreed.items() if kept[label] < size), default=0)

    def _gathered_bytes(self, gradient_share: float) -> int:
        """Return what FSDP2 holds whole, of a method whose gradients take this share of the weights' memory.

        That is what lies outside the layers, the running layer, and the next with the buffer that gathers it. The first
        two also have their gradients, and the buffer that reduces them.
        """
        layers = (layer_list(self.model) or ("", nn.ModuleList()))[1]
        outside, layer = _bytes(self.model) - _bytes(layers), max(map(_bytes, layers), default=0)
        return round(outside + 3 * layer + 2 * gradient_share * (outside + layer))

    def _pass_bytes(self, name: str, options: dict[str, Any], workload: Workload) -> int:
        method: Method
        shares: dict[str, float] = {}
        can = REGISTRY[name].capabilities if name in REGISTRY else None
        if name in ("lora", "qlora"):
            kind, method = "lora", with_lora
        elif name in QUANTISED or (can and (can.second_order or (can.compact and self.shards == 1))):
            kind, method = f"{name} {options}", partial(dry_run, method_of(name), **options)
        else:
            kind, shares, method = "dense", self._gradient_shares(name, options), lambda _: nullcontext(Tensor.backward)
        if (key := (workload, kind, frozenset(shares.items()))) not in self._passes:
            with without_groups() if can and can.second_order else nullcontext():
                model = self._model_for(name, options)
                self._passes[key] = pass_bytes(model, workload, method, shares, self._is_recurrent)
        return self._passes[key]

    def row(self, name: str, options: dict[str, Any], workload: Workload | None) -> Row:
        held = self.footprint(name, options)
        if workload is None:
            return Row(held, None, self._passing_gradient_bytes(name, options))
        peak = held.weight_bytes + held.state_bytes + self._pass_bytes(name, options, workload)
        peak += sum(buffer.nbytes for buffer in self.model.buffers())
        peak += Packing.for_row(name, self.model).passing_bytes(self.model) if bits_of(name) else 0
        if self.shards > 1 and not held.unsharded_because:
            wide = options | {"grad_storage": "dense"} if "grad_storage" in options else options  # as they are reduced
            peak += self._gathered_bytes(self.footprint(name, wide).grad_bytes * self.shards / _bytes(self.model))
        return Row(held, max(peak, held.total_bytes))
