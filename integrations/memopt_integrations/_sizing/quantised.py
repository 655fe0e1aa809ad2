"""A base in 4 or 8 bits, as bitsandbytes lays it out, and the rows that train over one."""

import copy
from typing import Any, NamedTuple

from torch import nn
from transformers.pytorch_utils import Conv1D

from memopt_core import REGISTRY
from memopt_core.binding import lookup
from memopt_integrations._meta.diffusion import is_diffusion_model
from memopt_integrations._meta.model import with_parts

# Each row's name, with its method and its bits.
QUANTISED = {
    f"{name}_{bits}bit": (name, bits) for name, entry in REGISTRY.items() if entry.prepare_quantised for bits in (4, 8)
}

_BLOCK, _BLOCKS_PER_SCALE = 64, 256


def method_of(row: str) -> str:
    return QUANTISED[row][0] if row in QUANTISED else row


def bits_of(row: str) -> int | None:
    return QUANTISED[row][1] if row in QUANTISED else 4 if row == "qlora" else None


def linear_layers(model: Any) -> dict[str, Any]:
    """Return all linear layers but the head."""
    head = model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None
    inner = set(getattr(model, "base_model", model).modules()) - {head}
    return {
        name: each for name, each in model.named_modules() if isinstance(each, nn.Linear | Conv1D) and each in inner
    }


class Packing(NamedTuple):
    bits: int | None  # None for a checkpoint whose configuration does not say
    double_quantised: bool = True
    skipped: tuple[str, ...] = ()
    library: str = "bitsandbytes"

    def is_trained_by(self, row: str) -> bool:
        return bool(self.bits) and bits_of(row) == self.bits

    @classmethod
    def of_checkpoint(cls, model: Any) -> "Packing | None":
        configs = [model.config] if is_diffusion_model(model) else with_parts(model.config)
        if not (saved := next(filter(None, (getattr(each, "quantization_config", None) for each in configs)), None)):
            return None
        bits = 4 if saved.get("load_in_4bit") else 8 if saved.get("load_in_8bit") else saved.get("bits")
        skipped = saved.get("llm_int8_skip_modules") or saved.get("modules_to_not_convert") or ()
        library = saved.get("quant_method", "bitsandbytes")
        return cls(bits, bool(saved.get("bnb_4bit_use_double_quant")), tuple(skipped), library)

    @classmethod
    def for_row(cls, row: str, model: Any) -> "Packing":
        saved = cls.of_checkpoint(model)
        return saved if saved and saved.bits == bits_of(row) else cls(bits_of(row))

    def layers(self, model: Any) -> list[Any]:
        named = linear_layers(model).items()
        return [layer for name, layer in named if not any(f".{part}." in f".{name}." for part in self.skipped)]

    def _bytes(self, layer: Any) -> int:
        count: int = layer.weight.numel()
        if self.bits == 8:
            return count + 4 * int(layer.nf if isinstance(layer, Conv1D) else layer.out_features)
        blocks = -(-count // _BLOCK)
        return -(-count // 2) + (blocks + 4 * -(-blocks // _BLOCKS_PER_SCALE) if self.double_quantised else 4 * blocks)

    def saved_bytes(self, model: Any) -> int:
        return sum(int(layer.weight.nbytes) - self._bytes(layer) for layer in self.layers(model))

    def passing_bytes(self, model: Any) -> int:
        """Return the size of the largest quantised matrix in the model's dtype, since one at a time is unpacked."""
        return max((int(layer.weight.nbytes) for layer in self.layers(model)), default=0)


def prepared_copy(row: str, model: nn.Module, options: dict[str, Any]) -> nn.Module:
    """Return a copy with the parameters that this row would train. Its weights stay in the model's dtype."""
    entry, model = lookup(method_of(row)), copy.deepcopy(model)
    assert entry.prepare_quantised is not None
    entry.prepare_quantised(model, entry.schema.validated(options), Packing.for_row(row, model).layers(model))
    return model
