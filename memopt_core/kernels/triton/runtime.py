"""Launching Triton kernels, on one tensor or on a table of many.

With a table, each program finds its job's row there, and its tensors by their addresses.
"""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from numpy.typing import NDArray
from torch import Tensor

from memopt_core._logs import announce_compiling
from memopt_core.kernels import jobs as job_table
from memopt_core.kernels.interface import gradient_limit
from memopt_core.kernels.jobs import AdamJob, integers_of, reals_of
from memopt_core.kernels.matrices import MatrixSum

TILE = 1024
_FAN = 32
MOST_JOBS = _FAN**3


def compute_type(values: Tensor | MatrixSum) -> Any:
    return tl.float64 if values.dtype == torch.float64 else tl.float32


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


_INTEGERS = tl.constexpr(job_table.INTEGERS)
_ROW = tl.constexpr(job_table.INTEGERS + job_table.REALS)
_WAYS = tl.constexpr(_FAN)


def type_of(tensor: Tensor) -> Any:
    return getattr(tl, str(tensor.dtype).removeprefix("torch."))


def on_device(integers: NDArray[Any], device: torch.device) -> Tensor:
    """Copy a table without waiting for the device."""
    table = torch.from_numpy(integers)
    return table.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else table


def device_table(integers: NDArray[Any], reals: NDArray[Any], tiles: NDArray[Any], device: torch.device) -> Tensor:
    """Return each job's first tile, and then each job's row of int64 and float64."""
    rows = np.hstack([integers, reals.view(np.int64)]).ravel()
    return on_device(np.concatenate([tiles.cumsum() - tiles, rows]), device)


def launch_jobs(kernel: Any, jobs: Sequence[AdamJob], size: int, aligned: int = 0, **keywords: Any) -> None:
    """Run a kernel over AdamW jobs. `size` is the place in a job's row of its number of entries.

    With `aligned`, the kernel is told whether that many addresses of each row allow wide loads.
    """
    for start in range(0, len(jobs), MOST_JOBS):
        some = jobs[start : start + MOST_JOBS]
        device, limit = some[0].weights.device, gradient_limit(some[0].weights.dtype)
        integers = np.array([integers_of(job) for job in some], np.int64)
        reals = np.array([reals_of(job, limit) for job in some], np.float64)
        tiles = np.where(integers[:, job_table.NUMEL] > 0, -(-integers[:, size] // TILE), 0)
        table = device_table(integers, reals, tiles, device)
        hint: dict[str, Any] = {"ALIGNED": not (integers[:, :aligned] % 16).any()} if aligned else {}
        launch(kernel, int(tiles.sum()), table, len(some), TILE=TILE, **hint, **keywords)


@triton.jit
def _narrowed(table: tl.tensor, jobs: tl.tensor, job: tl.tensor, STRIDE: tl.constexpr) -> tl.tensor:
    candidates = job + tl.arange(0, _WAYS) * STRIDE
    first_tiles = tl.load(table + candidates, mask=candidates < jobs, other=1 << 62)
    return tl.max(tl.where(first_tiles <= tl.program_id(0), candidates, 0))


@triton.jit
def own_tile(table: tl.tensor, jobs: tl.tensor, ROW: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Return this program's row, and its tile's number in that job. A wide search needs only three loads in series."""
    job = tl.full((), 0, tl.int32)
    if jobs > _WAYS * _WAYS:
        job = _narrowed(table, jobs, job, _WAYS * _WAYS)
    job = _narrowed(table, jobs, _narrowed(table, jobs, job, _WAYS), 1)
    return table + jobs + job * ROW, tl.program_id(0) - tl.load(table + job)


@triton.jit
def own_job(table: tl.tensor, jobs: tl.tensor, TILE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Return this program's row among AdamW jobs, and the first entry of its tile."""
    row, tile = own_tile(table, jobs, _ROW)
    return row, tile * TILE


@triton.jit
def address(row: tl.tensor, PLACE: tl.constexpr, DTYPE: tl.constexpr, ALIGNED: tl.constexpr) -> tl.tensor:
    pointer = tl.load(row + PLACE).to(tl.pointer_type(DTYPE))
    if ALIGNED:
        pointer = tl.multiple_of(pointer, 16)
    return pointer


@triton.jit
def real_at(place: tl.tensor, REAL: tl.constexpr) -> tl.tensor:
    return tl.load(place).to(tl.float64, bitcast=True).to(REAL)


@triton.jit
def real(row: tl.tensor, PLACE: tl.constexpr, REAL: tl.constexpr) -> tl.tensor:
    return real_at(row + _INTEGERS + PLACE, REAL)
