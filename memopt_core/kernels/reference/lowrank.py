"""Thin products with a gradient plus its error, and low-rank updates of an error or a weight."""

import torch
from torch import Tensor
from torch.nn import functional

from memopt_core.kernels.layout import chunks
from memopt_core.kernels.matrices import INT8_LIMIT, RUN, RUN_NOISE_STEP, SMALLEST_SCALE, MatrixSum, runs_in
from memopt_core.kernels.reference.rounding import noise_bits, rounded


def _values(part: Tensor, scales: Tensor | None, rows: slice, columns: slice, dtype: torch.dtype) -> Tensor:
    values = part[rows, columns].to(dtype)
    if scales is None:
        return values
    return values * scales[rows][:, torch.arange(part.shape[1], device=part.device)[columns] // RUN]


def _band(matrix: MatrixSum, rows: slice, columns: slice = slice(None), factor: float = 1.0) -> Tensor:
    band = torch.zeros_like(matrix.like[rows, columns], dtype=matrix.dtype)
    for part, scales, weight in ((matrix.stored, matrix.scales, factor), (matrix.grad, matrix.grad_scales, 1)):
        if part is not None:
            band.add_(_values(part, scales, rows, columns, band.dtype), alpha=weight)
    return band


def read_sum(matrix: MatrixSum, rows: slice, columns: slice) -> Tensor:
    return _band(matrix, rows, columns)


def project(matrix: MatrixSum, thin: Tensor, over_rows: bool, with_squares: bool = False) -> Tensor:
    (height, width), rank = matrix.like.shape, len(thin)
    out = thin.new_zeros(rank + with_squares, width if over_rows else height)
    for rows in chunks(height, width, beside=thin):
        band, kept = (_band(matrix, rows), slice(None)) if over_rows else (_band(matrix, rows).T, rows)
        out[:rank, kept] += (thin[:, rows] if over_rows else thin) @ band
        if with_squares:
            out[rank, kept] += band.square_().sum(0)
    return out


def _store(weights: Tensor, rows: slice, values: Tensor, first_row: int, key: int) -> None:
    start = (first_row + rows.start) * weights.shape[1]
    weights[rows] = rounded(values.view(-1), weights.dtype, key, slice(start, start + values.numel())).view_as(values)


def add_scaled(weights: Tensor, matrix: MatrixSum, factors: Tensor, by_row: bool, decay: float, key: int) -> None:
    for rows in chunks(*weights.shape, beside=weights):
        values = _band(matrix, rows).mul_(factors[rows, None] if by_row else factors).add_(weights[rows], alpha=decay)
        _store(weights, rows, values, matrix.first_row, key)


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
    for rows in chunks(height, runs_in(width) * RUN, beside=left):
        values = _band(matrix, rows, factor=factor).addmm_(left[:, rows].T, right)
        if matrix.scales is None:
            _store(matrix.stored, rows, values, matrix.first_row, key)
        else:
            matrix.stored[rows], matrix.scales[rows] = _quantised(values, matrix.first_row + rows.start, key)
