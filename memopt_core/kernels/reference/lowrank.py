"""Thin products with a gradient plus its error, and low-rank updates of an error or a weight."""

import torch
from torch import Tensor
from torch.nn import functional

from memopt_core.kernels.matrices import INT8_LIMIT, RUN, RUN_NOISE_STEP, SMALLEST_SCALE, MatrixSum, runs_in
from memopt_core.kernels.reference.chunks import chunks
from memopt_core.kernels.reference.rounding import noise_bits, rounded


def _band(matrix: MatrixSum, rows: slice, columns: slice = slice(None), factor: float = 1.0) -> Tensor:
    band = torch.zeros_like(matrix.like[rows, columns], dtype=matrix.dtype)
    if matrix.stored is not None:
        band += matrix.stored[rows, columns]
        if matrix.scales is not None:
            band *= matrix.scales[rows][:, torch.arange(matrix.stored.shape[1], device=band.device)[columns] // RUN]
        band *= factor
    return band if matrix.grad is None else band + matrix.grad[rows, columns]


def read_sum(matrix: MatrixSum, rows: slice, columns: slice) -> Tensor:
    return _band(matrix, rows, columns)


def project(matrix: MatrixSum, thin: Tensor, over_rows: bool) -> Tensor:
    height, width = matrix.like.shape
    out = thin.new_zeros(len(thin), width if over_rows else height)
    for rows in chunks(height, width, beside=thin):
        if over_rows:
            out += thin[:, rows] @ _band(matrix, rows)
        else:
            out[:, rows] = thin @ _band(matrix, rows).T
    return out


def _quantised(values: Tensor, first_row: int, key: int) -> tuple[Tensor, Tensor]:
    height, width = values.shape
    runs = functional.pad(values.float(), (0, -width % RUN)).view(-1, RUN)
    scales = runs.abs().amax(1, keepdim=True) / INT8_LIMIT
    numbers = torch.arange(len(runs), device=runs.device) + first_row * runs_in(width)
    noise = noise_bits(key, numbers)[:, None] + torch.arange(RUN, device=runs.device) * RUN_NOISE_STEP
    steps = runs * torch.where(scales > SMALLEST_SCALE, 1 / scales, 0) + ((noise >> 16) & 0xFFFF) / 65536
    codes = steps.floor().nan_to_num().clamp(-INT8_LIMIT, INT8_LIMIT).to(torch.int8)
    return codes.view(height, -1)[:, :width], scales.view(height, -1)


def add_lowrank(matrix: MatrixSum, left: Tensor, right: Tensor, factor: float, key: int) -> None:
    assert matrix.stored is not None
    height, width = matrix.stored.shape
    for rows in chunks(height, width, beside=left):
        values = _band(matrix, rows, factor=factor).addmm_(left[:, rows].T, right)
        first_row = matrix.first_row + rows.start
        if matrix.scales is None:
            where = slice(first_row * width, first_row * width + values.numel())
            matrix.stored[rows] = rounded(values.view(-1), matrix.stored.dtype, key, where).view_as(values)
        else:
            matrix.stored[rows], matrix.scales[rows] = _quantised(values, first_row, key)
