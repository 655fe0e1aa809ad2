"""Each method's memory on one model, with its peak if there is a workload."""

import copy
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import cached_property, partial
from typing import Any, NamedTuple, cast

from torch import Tensor, nn

from memopt_core import REGISTRY
from memopt_core.binding import changes_few_columns, lookup
from memopt_core.binding.dry_run import dry_run
from memopt_core.binding.sizes import Footprint, Plan, adamw_footprint, plan
from memopt_integrations.estimate.fake_tensors import without_groups
from memopt_integrations.estimate.peers import PEERS, QUANTISED, Packing, bits_of, method_of, peer_footprint, with_lora
from memopt_integrations.estimate.trace import Method, Probe, Workload, layer_list, pass_bytes, probe, shortened

Options = dict[str, Any]


class Row(NamedTuple):
    footprint: Footprint
    peak_bytes: int | None = None
    passing_bytes: int = 0  # without a peak, what is known to come on top of the total

    @property
    def needed_bytes(self) -> int:
        return self.footprint.total_bytes + self.passing_bytes if self.peak_bytes is None else self.peak_bytes


def _bytes(module: nn.Module) -> int:
    return sum(param.nbytes for param in module.parameters())


def _forward_only(model: nn.Module) -> AbstractContextManager[Callable[[Tensor], Any]]:
    model.requires_grad_(False)
    return nullcontext(id)


class Sizer:
    """Sizes methods on one model. Those whose passes are alike share one trace."""

    def __init__(self, model: nn.Module, shards: int, has_reference: bool = False) -> None:
        self.model, self.shards, self.has_reference = model, shards, has_reference
        self.dtype = next(model.parameters()).dtype
        self._plans: dict[str, Plan] = {}
        self._unpacked_plans: dict[str, Plan] = {}
        self._with_overlays: dict[str, nn.Module] = {}
        self._passes: dict[tuple[Workload, str, frozenset[tuple[str, float]]], int] = {}

    @cached_property
    def _probe(self) -> Probe:
        return probe(self.model)

    def _key(self, name: str, options: Options) -> str:
        """Return what decides a row's optimizer. Rows over 4 and 8 bits have the same, if their layers are."""
        layers = len(Packing.for_row(name, self.model).layers(self.model)) if name in QUANTISED else None
        return f"{method_of(name)} {layers} {options}"

    def _plan(self, name: str, options: Options) -> Plan:
        if name in PEERS:
            return Plan(peer_footprint(name, self.model, self.shards, **options))
        if name == "adamw":
            return Plan(adamw_footprint(self.model, self.shards))
        if (key := self._key(name, options)) not in self._unpacked_plans:
            self._unpacked_plans[key] = plan(method_of(name), self._model_for(name, options), self.shards, **options)
        planned = self._unpacked_plans[key]
        saved = Packing.for_row(name, self.model).saved_bytes(self.model) if name in QUANTISED else 0
        held = planned.footprint
        return planned._replace(footprint=held._replace(weight_bytes=held.weight_bytes - saved))

    def _model_for(self, name: str, options: Options) -> nn.Module:
        """Return the model, or for a quantised row a copy with overlays. Its weights stay in the model's dtype."""
        if name not in QUANTISED:
            return self.model
        if (key := self._key(name, options)) not in self._with_overlays:
            entry, model = lookup(method_of(name)), copy.deepcopy(self.model)
            assert entry.prepare_quantised is not None
            layers = Packing.for_row(name, model).layers(model)
            entry.prepare_quantised(model, entry.schema.validated(options), quantised=layers)
            self._with_overlays[key] = model
        return self._with_overlays[key]

    def _reference_bytes(self, name: str, options: Options, held: Footprint) -> tuple[int, int]:
        """Return what the reference of DPO or GRPO holds, and the matrix that it forms for a moment."""
        if not self.has_reference or name in ("lora", "qlora", *QUANTISED):
            return 0, 0
        schema = name in REGISTRY and self.shards == 1 and REGISTRY[name].schema.validated(options)
        if not (schema and changes_few_columns(schema)):
            return held.weight_bytes, 0
        params, columns = list(self.model.parameters()), cast(Any, schema).columns_among
        kept = (
            each.nbytes * columns(each.shape[-1]) // each.shape[-1] if each.dim() > 1 else each.nbytes
            for each in params
        )
        return sum(kept), max(each.nbytes for each in params)

    def plan(self, name: str, options: Options) -> Plan:
        if (key := f"{name} {options}") not in self._plans:
            held = (planned := self._plan(name, options)).footprint
            weight_bytes = held.weight_bytes + self._reference_bytes(name, options, held)[0]
            self._plans[key] = planned._replace(footprint=held._replace(weight_bytes=weight_bytes))
        return self._plans[key]

    def footprint(self, name: str, options: Options) -> Footprint:
        return self.plan(name, options).footprint

    def _gradient_shares(self, name: str, options: Options) -> dict[str, float]:
        """Return how much of each dense gradient stays once it is complete, where that is less than all."""
        kept = self.plan(name, options).gradient_bytes
        shares = {
            label: round(kept.get(label, param.nbytes / self.shards) / max(1, param.nbytes), 3)
            for label, param in self.model.named_parameters()
        }
        return {label: share for label, share in shares.items() if share < 1}

    def _gathered_bytes(self, gradient_share: float) -> int:
        """Return the bytes that FSDP2 holds unsharded, if gradients take this share of the weights' memory.

        It gathers the weights outside the layers, the running layer, and the next layer with a buffer for it. The first
        two also have gradients, and a buffer that reduces those.
        """
        layers = (layer_list(self.model) or ("", nn.ModuleList()))[1]
        outside, layer = _bytes(self.model) - _bytes(layers), max(map(_bytes, layers), default=0)
        return round(outside + 3 * layer + 2 * gradient_share * (outside + layer))

    def _traced(self, model: nn.Module, workload: Workload, method: Method, shares: dict[str, float]) -> int:
        is_recurrent, idle_lists = self._probe
        with ExitStack() as cuts:
            for path in idle_lists:
                cuts.enter_context(shortened(model, path, 0))
            return pass_bytes(model, workload, method, shares, is_recurrent)

    def _pass_bytes(self, name: str, options: Options, workload: Workload) -> int:
        method: Method
        shares: dict[str, float] = {}
        can = REGISTRY[name].capabilities if name in REGISTRY else None
        streams = method_of(name) in REGISTRY and lookup(method_of(name)).capabilities.streams
        traced = options | {"accumulation_steps": 2} if streams and workload.accumulates else options
        if name in ("lora", "qlora"):
            kind, method = f"lora {options}", partial(with_lora, **options)
        elif name in QUANTISED or (can and (can.second_order or (can.compact and self.shards == 1))):
            kind, method = self._key(name, traced), partial(dry_run, method_of(name), **traced)
        else:
            kind, shares, method = "dense", self._gradient_shares(name, options), lambda _: nullcontext(Tensor.backward)
        if (key := (workload, kind, frozenset(shares.items()))) not in self._passes:
            with without_groups() if can and can.second_order else nullcontext():
                self._passes[key] = self._traced(self._model_for(name, options), workload, method, shares)
        return self._passes[key]

    def forward_bytes(self, workload: Workload | None) -> int:
        """Return the peak of the frozen model's forward pass, which no method on unquantised weights stays below."""
        weights = adamw_footprint(self.model, self.shards).weight_bytes
        return weights + (self._traced(self.model, workload, _forward_only, {}) if workload else 0)

    def row(self, name: str, options: Options, workload: Workload | None) -> Row:
        held = self.footprint(name, options)
        if workload is None:
            return Row(held, None, self.plan(name, options).passing_bytes)
        peak = held.weight_bytes + held.state_bytes + self._pass_bytes(name, options, workload)
        peak += self._reference_bytes(name, options, held)[1]
        peak += sum(buffer.nbytes for buffer in self.model.buffers())
        peak += Packing.for_row(name, self.model).passing_bytes(self.model) if bits_of(name) else 0
        if self.shards > 1 and not held.unsharded_because:
            wide = options | {"grad_storage": "dense"} if "grad_storage" in options else options  # as they are reduced
            peak += self._gathered_bytes(self.footprint(name, wide).grad_bytes * self.shards / _bytes(self.model))
        return Row(held, max(peak, held.total_bytes))
