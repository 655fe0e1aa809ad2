"""Others' methods, as peft and bitsandbytes lay them out. Neither needs to be installed."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from memopt_core.binding import Footprint, adamw_footprint

LORA_RANK = 16
PEERS = {
    "adamw_8bit": "bitsandbytes' AdamW8bit",
    "lora": f"peft's LoRA at rank {LORA_RANK} on all linear layers but the head, with AdamW",
    "qlora": "the same on bitsandbytes' NF4 weights, with double quantisation",
}

_BLOCK_8BIT, _SMALLEST_8BIT = 256, 4096
_BLOCK_NF4, _BLOCKS_PER_SCALE = 64, 256


def _lora_layers(model: Any) -> list[Any]:
    inner = set(model.base_model.modules()) - {model.get_output_embeddings()}
    return [module for module in model.modules() if isinstance(module, nn.Linear | Conv1D) and module in inner]


def task_head(model: Any) -> list[Tensor]:
    if model.get_output_embeddings() is not None:
        return []
    inner = set(model.base_model.parameters())
    return [param for param in model.parameters() if param not in inner]


def _nf4_bytes(count: int) -> int:
    blocks = -(-count // _BLOCK_NF4)
    return -(-count // 2) + blocks + 4 * -(-blocks // _BLOCKS_PER_SCALE)


def _8bit_moment_bytes(count: int) -> int:
    return 4 * count if count < _SMALLEST_8BIT else count + 4 * -(-count // _BLOCK_8BIT)


def dequantised_bytes(model: nn.Module) -> int:
    """Return the size of the largest adapted matrix, since QLoRA dequantises one at a time."""
    return max((int(layer.weight.nbytes) for layer in _lora_layers(model)), default=0)


def peer_footprint(name: str, model: nn.Module, shards: int) -> Footprint:
    dense = adamw_footprint(model, shards)
    if name == "adamw_8bit":
        state = 2 * sum(_8bit_moment_bytes(param.numel()) for param in model.parameters())
        return dense._replace(state_bytes=state // shards)
    matrices = [layer.weight for layer in _lora_layers(model)]
    adapters = sum(4 * LORA_RANK * sum(matrix.shape) for matrix in matrices)  # peft keeps them in fp32
    trained = (adapters + sum(param.nbytes for param in task_head(model))) // shards
    saved = sum(matrix.nbytes - _nf4_bytes(matrix.numel()) for matrix in matrices) if name == "qlora" else 0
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
    for layer in _lora_layers(model):
        _add_lora(layer)
    yield Tensor.backward
