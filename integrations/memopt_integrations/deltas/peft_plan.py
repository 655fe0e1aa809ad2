"""Which layers an adapter wraps and which it holds whole, so that no change is left out."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from memopt_integrations._meta.tensors import FakeMemoryMode, suppress_logs
from memopt_integrations.deltas.files import DeltaError
from memopt_integrations.deltas.peft_layers import ADAPTABLE, Extent

_OTHER_WAY = "Write memopt's own format, without --format peft."


@dataclass
class Plan:
    wrapped: list[str]
    whole: list[str]  # peft's `modules_to_save`
    nbytes: int
    shira_rank: int = 0  # or else LoRA


def called_layers(model: nn.Module) -> set[str] | None:
    """Return the layers that a forward pass calls, or None if it fails. The rest would bypass peft's wrapper."""
    mode, called = FakeMemoryMode(), set()
    fake: Any = mode.copy_of(model).eval()
    for name, module in fake.named_modules():
        module.register_forward_pre_hook(lambda *_, name=name: called.add(name))
    config, ids = fake.config, torch.ones(1, 8, dtype=torch.long)
    try:
        with suppress_logs(), mode, torch.no_grad():
            if fake.main_input_name == "pixel_values":
                fake(torch.zeros(1, config.num_channels, config.image_size, config.image_size))
            else:
                fake(input_ids=ids, **({"decoder_input_ids": ids} if config.is_encoder_decoder else {}))
    except Exception:  # it takes other inputs, or reads its activations' values
        return None
    return called


def _owner(name: str) -> str:
    return name.rpartition(".")[0]


def _is_inside(name: str, modules: set[str]) -> bool:
    return any(name.startswith(f"{module}.") for module in modules)


class Planner:
    def __init__(
        self, model: nn.Module, changed: dict[str, int], extents: dict[str, Extent], called: set[str] | None
    ) -> None:
        """`changed` has each changed tensor's bytes, and `extents` each matrix that the base has in its shape."""
        self._tensors, self._changed = model.state_dict(keep_vars=True), changed
        self._modules = dict(model.named_modules(remove_duplicate=False))
        self._extents = {
            _owner(name): extent
            for name, extent in extents.items()
            if type(self._modules[_owner(name)]) in ADAPTABLE and (called is None or _owner(name) in called)
        }
        if stranded := [name for name in changed if not _owner(name)]:
            raise DeltaError(f"peft cannot hold {', '.join(stranded)}, which belong to no layer. {_OTHER_WAY}")

    def _whole(self, wrapped: list[str], wraps_biases: bool) -> set[str]:
        covered = {f"{layer}.{part}" for layer in wrapped for part in ("weight", "bias")[: 1 + wraps_biases]}
        whole = {_owner(name) for name in self._changed.keys() - covered}
        whole = {name for name in self._modules if name.endswith(tuple(whole))}  # peft matches them by their ends
        return {name for name in whole if not _is_inside(name, whole)}

    def _plan(self, sizes: dict[str, int], merges: bool, shira_rank: int = 0) -> Plan | None:
        wrapped = list(sizes)
        if merges:  # two layers that share a weight would each add their change to it
            wrapped = list({self._tensors[f"{layer}.weight"]: layer for layer in wrapped}.values())
        whole = self._whole(wrapped, wraps_biases=not shira_rank)
        wrapped = [layer for layer in wrapped if not _is_inside(f"{layer}.", whole)]
        held = sum(size for name, size in self._changed.items() if _is_inside(name, whole))
        return (
            Plan(wrapped, sorted(whole), held + sum(map(sizes.__getitem__, wrapped)), shira_rank) if wrapped else None
        )

    def _shira(self, touched: dict[str, Extent], merges: bool) -> Plan | None:
        linear = {layer: each for layer, each in touched.items() if type(self._modules[layer]) is nn.Linear}
        ranks = [each.shira_rank for each in linear.values() if each.shira_bytes(each.shira_rank) < each.nbytes]
        if not (rank := max(ranks, default=0)):
            return None
        sizes = {layer: each.shira_bytes(rank) for layer, each in linear.items() if each.shira_rank <= rank}
        return self._plan({layer: size for layer, size in sizes.items() if size < linear[layer].nbytes}, merges, rank)

    def best(self, merges: bool) -> Plan:
        touched = {
            layer: extent
            for layer, extent in self._extents.items()
            if extent.differing or f"{layer}.bias" in self._changed
        }
        # A small matrix's factors may outweigh it, but a server would refuse it whole. So the others' rank decides.
        rank = max((each.rank for each in touched.values() if each.lora_bytes < each.nbytes), default=0)
        thin = {layer: each.lora_bytes for layer, each in touched.items() if each.rank <= rank}
        lora, shira = self._plan(thin, merges), self._shira(touched, merges)
        if shira and (lora is None or 2 * shira.nbytes < lora.nbytes):  # more tools read LoRA
            return shira
        for layer, extent in sorted(self._extents.items(), key=lambda item: item[1].lora_bytes):
            lora = lora or self._plan({layer: extent.lora_bytes}, merges)  # peft insists on wrapping something
        if lora is None:
            raise DeltaError(f"This model has no linear layer or embedding that peft could wrap. {_OTHER_WAY}")
        return lora

    def held_whole(self, plan: Plan) -> list[str]:
        return [name for name in self._tensors if _is_inside(name, set(plan.whole))]
