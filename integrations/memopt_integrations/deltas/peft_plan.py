"""Deciding how an adapter holds each change, so that none is left out.

A layer is wrapped by LoRA or SHiRA, or else copied whole, in peft's `modules_to_save`. A tensor for which neither would
be right goes in under its own name, and peft then writes it into the base.
"""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor, nn

from memopt_core.binding import DeltaError
from memopt_integrations.deltas.forms import lines_with
from memopt_integrations.deltas.peft_trace import OTHER_WAY

_SHIRA_ENTRY_BYTES = 12  # a value, a row and a column


class Extent(NamedTuple):
    """How much of a matrix changed."""

    shape: tuple[int, ...]
    nbytes: int
    differing: int
    rank: int

    @classmethod
    def of(cls, changed: Tensor, nbytes: int) -> "Extent":
        rank = min(len(lines_with(changed, dim)) for dim in (0, 1))
        return cls(tuple(changed.shape), nbytes, int(changed.count_nonzero()), max(1, rank))

    def lora_bytes(self, rank: int) -> int:
        return 4 * rank * sum(self.shape)

    @property
    def shira_rank(self) -> int:
        return -(-self.differing // sum(self.shape))

    def shira_bytes(self, rank: int) -> int:
        return _SHIRA_ENTRY_BYTES * rank * sum(self.shape)


@dataclass
class Plan:
    wrapped: list[str]
    whole: list[str]  # peft's `modules_to_save`
    nbytes: int
    rank: int  # of every wrapped layer
    is_shira: bool = False


def _owner(name: str) -> str:
    return name.rpartition(".")[0]


def _is_in_mamba(model: Any, layer: str) -> bool:
    """peft refuses to wrap the output of a Mamba mixer, which its fused kernel reads directly."""
    return layer.endswith("out_proj") and hasattr(model.get_submodule(_owner(layer)), "conv1d")


class Planner:
    """Finds the smallest plan, given each `changed` tensor's bytes and the `extents` of the unresized matrices."""

    def __init__(
        self, model: Any, changed: dict[str, int], extents: dict[str, Extent], wrappable: set[str], merges: bool
    ) -> None:
        self._tensors: dict[str, Tensor] = model.state_dict(keep_vars=True)
        self._modules, self._merges = dict(model.named_modules(remove_duplicate=False)), merges
        self._by_ending = defaultdict(list)  # peft matches `modules_to_save` by their ends
        for name in self._modules:
            for start in range(len(name)):
                if name[start:] in self._modules:
                    self._by_ending[name[start:]].append(name)
        names_of = defaultdict(list)
        for name, tensor in self._tensors.items():
            names_of[tensor].append(name)
        ties = [names for names in names_of.values() if len(names) > 1]
        # Merging unties whatever peft has touched. Only a head that is tied to its embedding is sure to survive that.
        is_safe = not merges or (list(map(len, ties)) == [2] and not model.config.is_encoder_decoder)
        is_shared = len(set(self._modules.values())) < len(self._modules)
        self._untouchable = {_owner(name) for names in ties for name in names} if is_shared or not is_safe else set()
        self._extents = {
            layer: extent
            for layer, extent in zip(map(_owner, extents), extents.values(), strict=True)
            if layer in wrappable and layer not in self._untouchable and not _is_in_mamba(model, layer)
        }
        stuck = {self._tensors[name]: name for name in changed if not self._can_copy(_owner(name))}
        self._in_place = [name for name in stuck.values() if _owner(name) not in self._extents]
        in_place = {self._tensors[name] for name in self._in_place}
        self._extents = {key: each for key, each in self._extents.items() if self._modules[key].weight not in in_place}
        self._changed = {name: size for name, size in changed.items() if self._tensors[name] not in in_place}

    def _can_copy(self, layer: str) -> bool:
        def is_plain(name: str) -> bool:
            module = self._modules[name]
            is_leaf = not [*module.children()] and not isinstance(module, nn.ParameterList | nn.ParameterDict)
            return is_leaf and name not in self._untouchable

        return bool(layer) and all(map(is_plain, self._by_ending[layer]))

    def _plan(self, sizes: dict[str, int], rank: int, is_shira: bool = False) -> Plan | None:
        wrapped = list(sizes)
        if self._merges:  # two layers that share a weight would each add their change to it
            wrapped = list({self._tensors[f"{layer}.weight"]: layer for layer in wrapped}.values())
        covered = {f"{layer}.{part}" for layer in wrapped for part in ("weight", "bias")[: 2 - is_shira]}
        copied = {_owner(name) for name in self._changed.keys() - covered}
        whole = {name for layer in copied if self._can_copy(layer) for name in self._by_ending[layer]}
        wrapped = [layer for layer in wrapped if layer not in whole]
        held = sum(size for name, size in self._changed.items() if _owner(name) in whole or _owner(name) in copied)
        nbytes = held + sum(map(sizes.__getitem__, wrapped))
        return Plan(wrapped, sorted(whole), nbytes, rank, is_shira) if wrapped else None

    def _shira(self, touched: dict[str, Extent]) -> Plan | None:
        linear = {layer: each for layer, each in touched.items() if type(self._modules[layer]) is nn.Linear}
        ranks = [each.shira_rank for each in linear.values() if each.shira_bytes(each.shira_rank) < each.nbytes]
        if not (rank := max(ranks, default=0)):
            return None
        sizes = {layer: each.shira_bytes(rank) for layer, each in linear.items() if each.shira_rank <= rank}
        return self._plan({layer: size for layer, size in sizes.items() if size < linear[layer].nbytes}, rank, True)

    def best(self, most_rank: int | None) -> Plan:
        """Return the smallest exact plan, or with `most_rank` the one that has LoRA wherever it can."""
        touched = {
            layer: extent
            for layer, extent in self._extents.items()
            if extent.differing or f"{layer}.bias" in self._changed
        }
        # A small matrix's factors may outweigh it, but a server would refuse it whole. So the others' rank decides.
        ranks = [each.rank for each in touched.values() if most_rank or each.lora_bytes(each.rank) < each.nbytes]
        widest = max(ranks, default=0)
        rank = min(widest, most_rank or widest)
        lora = self._plan({key: each.lora_bytes(rank) for key, each in touched.items() if each.rank <= widest}, rank)
        shira = None if most_rank else self._shira(touched)
        if shira and (lora is None or 2 * shira.nbytes < lora.nbytes):  # more tools read LoRA
            return shira
        for layer, extent in sorted(self._extents.items(), key=lambda item: item[1].lora_bytes(item[1].rank)):
            lora = lora or self._plan({layer: extent.lora_bytes(extent.rank)}, extent.rank)  # peft must wrap something
        if lora is None:
            raise DeltaError(f"This model has no linear layer or embedding that peft could wrap. {OTHER_WAY}")
        return lora

    def held_whole(self, plan: Plan) -> list[str]:
        whole = set(plan.whole)
        return [name for name in self._tensors if _owner(name) in whole]

    def written_in_place(self, plan: Plan) -> list[str]:
        """Return the changed tensors of the layers that are neither wrapped nor copied."""
        taken = {*plan.wrapped, *plan.whole}
        return [*self._in_place, *(name for name in self._changed if _owner(name) not in taken)]
