"""What peft and bitsandbytes allocate: a base in 4 or 8 bits, LoRA and 8-bit AdamW. Neither needs to be installed."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D
from transformers.quantizers import HfQuantizer, quantizers_utils

from memopt_core import REGISTRY
from memopt_core.binding.sizes import Footprint, adamw_footprint
from memopt_integrations.base.config import with_parts
from memopt_integrations.base.model import is_diffusion_model

LORA_RANK = 16
PEERS = {
    "adamw_8bit": "bitsandbytes' AdamW8bit",
    "lora": f"peft's LoRA at rank {LORA_RANK} on all linear layers but the head, with AdamW",
    "qlora": "the same on bitsandbytes' NF4 weights, with double quantisation",
}
# The rows of memopt's methods over a quantised base, each with its method and its bits.
QUANTISED = {
    f"{name}_{bits}bit": (name, bits) for name, entry in REGISTRY.items() if entry.prepare_quantised for bits in (4, 8)
}

_BLOCK, _BLOCKS_PER_SCALE = 64, 256  # of 4-bit weights
_BLOCK_8BIT, _SMALLEST_8BIT = 256, 4096  # of 8-bit moments


def method_of(row: str) -> str:
    return QUANTISED[row][0] if row in QUANTISED else row


def bits_of(row: str) -> int | None:
    return QUANTISED[row][1] if row in QUANTISED else 4 if row == "qlora" else None


def _linear_layers(model: Any) -> dict[str, Any]:
    """Return all linear layers but the head."""
    head = model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None
    inner = set(getattr(model, "base_model", model).modules()) - {head}
    return {
        name: each for name, each in model.named_modules() if isinstance(each, nn.Linear | Conv1D) and each in inner
    }


def _converts_in_transformers_4(name: str, left: list[str]) -> bool:
    return not any(f".{part}." in f".{name}." for part in left)


class Packing(NamedTuple):
    """How a base's linear layers are quantised."""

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
        """Return the layers that Transformers quantises. It passes over subclasses of `nn.Linear`, such as Falcon's."""
        if is_diffusion_model(model):
            return list(_linear_layers(model).values())
        left = HfQuantizer.get_modules_to_not_convert(model, list(self.skipped) or None, model._keep_in_fp32_modules)
        converts = getattr(quantizers_utils, "should_convert_module", _converts_in_transformers_4)
        named = (pair for pair in model.named_modules() if type(pair[1]) is nn.Linear or isinstance(pair[1], Conv1D))
        return [layer for name, layer in named if converts(name, left)]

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


def task_head(model: Any) -> list[Tensor]:
    if not hasattr(model, "base_model") or model.get_output_embeddings() is not None:
        return []
    inner = set(model.base_model.parameters())
    return [param for param in model.parameters() if param not in inner]


def _8bit_moment_bytes(count: int) -> int:
    return 4 * count if count < _SMALLEST_8BIT else count + 4 * -(-count // _BLOCK_8BIT)


def peer_footprint(name: str, model: nn.Module, shards: int, rank: int = LORA_RANK) -> Footprint:
    dense = adamw_footprint(model, shards)
    if name == "adamw_8bit":
        state = 2 * sum(_8bit_moment_bytes(param.numel()) for param in model.parameters())
        return dense._replace(state_bytes=state // shards)
    matrices = [layer.weight for layer in _linear_layers(model).values()]
    adapters = sum(4 * rank * sum(matrix.shape) for matrix in matrices)  # peft keeps them in fp32
    trained = (adapters + sum(param.nbytes for param in task_head(model))) // shards
    saved = Packing.for_row(name, model).saved_bytes(model) if name == "qlora" else 0
    return Footprint(dense.weight_bytes - saved // shards + trained, trained, 2 * trained)


def _add_lora(layer: Any, rank: int) -> None:
    inputs, outputs = layer.weight.shape if isinstance(layer, Conv1D) else layer.weight.shape[::-1]
    down, up = (
        layer.weight.new_empty(shape, dtype=torch.float32).requires_grad_()
        for shape in ((rank, inputs), (outputs, rank))
    )

    def add(_: nn.Module, args: tuple[Tensor, ...], result: Tensor) -> Tensor:
        linear = nn.functional.linear
        return (result + linear(linear(args[0].float(), down), up) * 2.0).to(result.dtype)

    layer.register_forward_hook(add)


@contextmanager
def with_lora(model: nn.Module, rank: int = LORA_RANK) -> Iterator[Callable[[Tensor], Any]]:
    model.requires_grad_(False)
    for param in task_head(model):
        param.requires_grad_()
    for layer in _linear_layers(model).values():
        _add_lora(layer, rank)
    yield Tensor.backward
