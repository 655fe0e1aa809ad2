"""Launching Triton kernels."""

from contextlib import nullcontext
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from memopt_core._logs import announce_compiling

TILE = 1024


def compute_type(tensor: Tensor) -> Any:
    return tl.float64 if tensor.dtype == torch.float64 else tl.float32


def launch(kernel: Any, programs: int, *arguments: Any, writes: tuple[Tensor, ...] = (), **constants: Any) -> None:
    """Run a kernel on the device of its first argument."""
    if programs == 0:
        return
    device = arguments[0].device
    if device.type == "cuda":
        announce_compiling("GPU")
    with torch.cuda.device(device) if device.type == "cuda" else nullcontext():
        kernel[(programs,)](*arguments, **constants)
    torch.autograd.graph.increment_version(writes)


def launch_tiles(kernel: Any, count: int, *arguments: Any, **keywords: Any) -> None:
    """Run a kernel that handles `TILE` of `count` entries in each program."""
    launch(kernel, triton.cdiv(count, TILE), *arguments, TILE=TILE, **keywords)


@triton.jit
def tile_indices(TILE: tl.constexpr) -> tl.tensor:
    return tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)


@triton.jit
def slot_positions(
    offsets: tl.tensor, slots: tl.tensor, valid: tl.tensor, block_size: tl.tensor, per_block: tl.tensor
) -> tl.tensor:
    return slots // per_block * block_size + tl.load(offsets + slots, mask=valid, other=0)
