"""Others' methods, as peft and bitsandbytes lay them out. Neither needs to be installed."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from memopt_core.binding import Footprint, adamw_footprint
from memopt_integrations._sizing.quantised import Packing, linear_layers

LORA_RANK = 16
PEERS = {
    "adamw_8bit": "bitsandbytes' AdamW8bit",
    "lora": f"peft's LoRA at rank {LORA_RANK} on all linear layers but the head, with AdamW",
    "qlora": "the same on bitsandbytes' NF4 weights, with double quantisation",
}

_BLOCK_8BIT, _SMALLEST_8BIT = 256, 4096


def task_head(model: Any) -> list[Tensor]:
    if not hasattr(model, "base_model") or model.get_output_embeddings() is not None:
        return []
    inner = set(model.base_model.parameters())
    return [param for param in model.parameters() if param not in inner]


def _8bit_moment_bytes(count: int) -> int:
    return 4 * count if count < _SMALLEST_8BIT else count + 4 * -(-count // _BLOCK_8BIT)


def peer_footprint(name: str, model: nn.Module, shards: int) -> Footprint:
    dense = adamw_footprint(model, shards)
    if name == "adamw_8bit":
        state = 2 * sum(_8bit_moment_bytes(param.numel()) for param in model.parameters())
        return dense._replace(state_bytes=state // shards)
    matrices = [layer.weight for layer in linear_layers(model).values()]
    adapters = sum(4 * LORA_RANK * sum(matrix.shape) for matrix in matrices)  # peft keeps them in fp32
    trained = (adapters + sum(param.nbytes for param in task_head(model))) // shards
    saved = Packing.for_row(name, model).saved_bytes(model) if name == "qlora" else 0
    return Footprint(dense.weight_bytes - saved // shards + trained, trained, 2 * trained)


def _add_lora(layer: Any) -> None:
    inputs, outputs = layer.weight.shape if isinstance(layer, Conv1D) else layer.weight.shape[::-1]
    down, up = (
        layer.weight.new_empty(shape, dtype=torch.float32).requires_grad_()
        for shape in ((LORA_RANK, inputs), (outputs, LORA_RANK))
    )

    def add(_: nn.Module, args: tuple[Tensor, ...], result: Tensor) -> Tensor:
        linear = nn.functional.linear
        return (result + linear(linear(args[0].float(), down), up) * 2.0).to(result.dtype)

    layer.register_forward_hook(add)


@contextmanager
def with_lora(model: nn.Module) -> Iterator[Callable[[Tensor], Any]]:
    model.requires_grad_(False)
    for param in task_head(model):
        param.requires_grad_()
    for layer in linear_layers(model).values():
        _add_lora(layer)
    yield Tensor.backward
