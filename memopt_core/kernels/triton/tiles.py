"""Moving a tile between registers and a `MatrixSum`, which is given by its tensors or by a row of a table."""

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from memopt_core.kernels import matrices, noise, sweeps
from memopt_core.kernels.matrices import MatrixSum
from memopt_core.kernels.sweeps import Targets, table_of
from memopt_core.kernels.triton.formats import load, noise_bits, store
from memopt_core.kernels.triton.runtime import address, on_device, type_of

RUN, ROWS = tl.constexpr(matrices.RUN), tl.constexpr(32)
_INT8_LIMIT = tl.constexpr(matrices.INT8_LIMIT)
_RUN_NOISE_STEP = tl.constexpr(matrices.RUN_NOISE_STEP)
_SMALLEST_SCALE = tl.constexpr(matrices.SMALLEST_SCALE)
_GRAD, _STORED, _SCALES, _GRAD_SCALES = map(
    tl.constexpr, (sweeps.GRAD, sweeps.STORED, sweeps.SCALES, sweeps.GRAD_SCALES)
)
_WEIGHTS, _FIRST_ROW, _KEY = map(tl.constexpr, (sweeps.WEIGHTS, sweeps.FIRST_ROW, sweeps.KEY))
_ERROR_STREAM = tl.constexpr(noise.ERROR_STREAM)
INTEGERS = tl.constexpr(sweeps.INTEGERS)


def precision() -> str:
    """Choose `tl.dot`'s precision. Three TF32 products are as exact as fp32, and AMD's matrix cores take fp32."""
    return "ieee" if torch.version.hip else "tf32x3"


def listed(sums: Sequence[MatrixSum], targets: Targets | None = None) -> tuple[Tensor, dict[str, Any]]:
    """Return the table on the matrices' device, and the constants that say how to read it."""
    table, (grad, stored, _, _) = table_of(sums, targets), sums[0].parts
    tensors = {"GRAD": grad, "STORED": stored} | ({} if targets is None else {"WEIGHTS": targets.weights[0]})
    types = {name: None if tensor is None else type_of(tensor) for name, tensor in tensors.items()}
    is_aligned = not (table[:, [sweeps.GRAD, sweeps.STORED, sweeps.WEIGHTS]] % 16).any()
    return on_device(table, sums[0].like.device), types | {"ALIGNED": is_aligned}


@triton.jit
def product(left: tl.tensor, right: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    if left.dtype == tl.float64:
        result = tl.sum(left[:, :, None] * right[None, :, :], 1)
    else:
        result = tl.dot(left, right, input_precision=PRECISION)
    return result


@triton.jit
def values_at(
    part: tl.tensor, scales: tl.tensor,
    rows: tl.tensor, columns: tl.tensor, valid: tl.tensor, width: tl.tensor,
    REAL: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Read floats, or codes with their scales."""
    if part.dtype.element_ty == tl.int8:
        values = tl.load(part + rows * width + columns, mask=valid, other=0).to(REAL)
        values *= load(scales + rows * tl.cdiv(width, RUN) + columns // RUN, valid, REAL)
    else:
        values = load(part + rows * width + columns, valid, REAL)
    return values


@triton.jit
def write_tile(
    stored: tl.tensor, scales: tl.tensor, values: tl.tensor,
    rows: tl.tensor, columns: tl.tensor, valid: tl.tensor, width: tl.tensor,
    key: tl.tensor, first_row: tl.tensor,
    ALONG_ROW: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Round or quantise a tile that is one run wide. `ALONG_ROW` is the axis on which the columns change."""
    if stored.dtype.element_ty == tl.int8:
        narrow = tl.where(valid, values, 0).to(tl.float32)
        largest = tl.max(narrow.to(tl.int32, bitcast=True) & 0x7FFFFFFF, ALONG_ROW, keep_dims=True)  # lets a NaN win
        scale = largest.to(tl.float32, bitcast=True) / _INT8_LIMIT
        runs, run = tl.cdiv(width, RUN), tl.min(columns) // RUN
        bits = noise_bits(key, (first_row + rows) * runs + run) + (columns % RUN).to(tl.uint32) * _RUN_NOISE_STEP
        steps = narrow * tl.where(scale > _SMALLEST_SCALE, 1 / scale, 0) + (bits >> 16).to(tl.float32) / 65536
        codes = tl.minimum(tl.maximum(tl.floor(steps), -_INT8_LIMIT), _INT8_LIMIT)
        tl.debug_barrier()  # other warps may still be reading the old scale
        tl.store(stored + rows * width + columns, codes.to(tl.int8), mask=valid)
        tl.store(scales + rows * runs + run, scale, mask=tl.max(valid.to(tl.int32), ALONG_ROW, keep_dims=True) > 0)
    else:
        store(stored + rows * width + columns, values, valid, noise_bits(key, (first_row + rows) * width + columns))
    return values


@triton.jit
def listed_sum(
    job: tl.tensor, rows: tl.tensor, columns: tl.tensor, valid: tl.tensor, width: tl.tensor,
    GRAD: tl.constexpr, STORED: tl.constexpr, ALIGNED: tl.constexpr, REAL: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Dequantise and add a tile of the matrix in this row of the table."""
    total = tl.zeros(valid.shape, REAL)
    if STORED is not None:
        scales = address(job, _SCALES, tl.float32, False)
        total = values_at(address(job, _STORED, STORED, ALIGNED), scales, rows, columns, valid, width, REAL)
    if GRAD is not None:
        grad_scales = address(job, _GRAD_SCALES, tl.float32, False)
        total += values_at(address(job, _GRAD, GRAD, ALIGNED), grad_scales, rows, columns, valid, width, REAL)
    return total


@triton.jit
def write_error(
    job: tl.tensor, values: tl.tensor, rows: tl.tensor, columns: tl.tensor, valid: tl.tensor, width: tl.tensor,
    STORED: tl.constexpr, ALIGNED: tl.constexpr, ALONG_ROW: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    stored, scales = address(job, _STORED, STORED, ALIGNED), address(job, _SCALES, tl.float32, False)
    key, first_row = tl.load(job + _KEY).to(tl.int32) ^ _ERROR_STREAM, tl.load(job + _FIRST_ROW)
    return write_tile(stored, scales, values, rows, columns, valid, width, key, first_row, ALONG_ROW)


@triton.jit
def add_to_weights(
    job: tl.tensor, change: tl.tensor, decay: tl.tensor,
    rows: tl.tensor, columns: tl.tensor, valid: tl.tensor, width: tl.tensor,
    WEIGHTS: tl.constexpr, ALIGNED: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    weights, key = address(job, _WEIGHTS, WEIGHTS, ALIGNED), tl.load(job + _KEY).to(tl.int32)
    values = change + load(weights + rows * width + columns, valid, change.dtype) * decay
    return write_tile(weights, None, values, rows, columns, valid, width, key, tl.load(job + _FIRST_ROW), 1)
