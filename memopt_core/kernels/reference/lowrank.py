"""Thin products with a gradient plus its error, and low-rank updates of an error or a weight."""

from collections.abc import Sequence
from itertools import product

import torch
from torch import Tensor
from torch.nn import functional

from memopt_core.kernels.layout import chunks
from memopt_core.kernels.matrices import INT8_LIMIT, RUN, RUN_NOISE_STEP, SMALLEST_SCALE, LowRank, MatrixSum, runs_in
from memopt_core.kernels.reference.rounding import noise_bits, rounded

_EVERY = slice(None)


def _values(part: Tensor, scales: Tensor | None, rows: slice, columns: slice, dtype: torch.dtype) -> Tensor:
    values = part[rows, columns].to(dtype)
    if scales is None:
        return values
    return values * scales[rows][:, torch.arange(part.shape[1], device=part.device)[columns] // RUN]


def _gradient(matrix: MatrixSum, rows: slice, columns: slice = _EVERY) -> Tensor:
    """Return a new tensor that holds this part of the gradient, or zeros."""
    band = torch.zeros_like(matrix.like[rows, columns], dtype=matrix.dtype)
    return (
        band if matrix.grad is None else band.add_(_values(matrix.grad, matrix.grad_scales, rows, columns, band.dtype))
    )


def _add_stored(band: Tensor, matrix: MatrixSum, rows: slice, columns: slice = _EVERY, factor: float = 1.0) -> Tensor:
    if matrix.stored is not None:
        band.add_(_values(matrix.stored, matrix.scales, rows, columns, band.dtype), alpha=factor)
    return band


def read_sum(matrix: MatrixSum, rows: slice, columns: slice) -> Tensor:
    return _add_stored(_gradient(matrix, rows, columns), matrix, rows, columns)


def project(sums: Sequence[MatrixSum], thin: Tensor, over_rows: bool, squares: Tensor | None = None) -> Tensor:
    height, width = sums[0].like.shape
    out = thin.new_zeros(*thin.shape[:2], width if over_rows else height)
    for (index, matrix), rows in product(enumerate(sums), chunks(height, width, beside=thin)):
        band, kept = _gradient(matrix, rows), _EVERY if over_rows else rows
        if squares is not None:
            squares[index, kept] += band.square().sum(0 if over_rows else 1)
        _add_stored(band, matrix, rows)
        out[index, :, kept] += thin[index, :, rows] @ band if over_rows else thin[index] @ band.T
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


def store_sums(
    sums: Sequence[MatrixSum],
    keys: Sequence[int],
    decay: float = 1.0,
    factors: Tensor | None = None,
    lowrank: LowRank | None = None,
) -> None:
    height, width = sums[0].like.shape
    bands = chunks(height, runs_in(width) * RUN, beside=sums[0].like)
    for (index, matrix), rows in product(enumerate(sums), bands):
        assert matrix.stored is not None
        values, first_row = _gradient(matrix, rows), matrix.first_row + rows.start
        if factors is not None:
            values *= factors[index].expand(height, width)[rows]
        _add_stored(values, matrix, rows, factor=decay)
        if lowrank is not None:
            values.addmm_(lowrank[0][index, :, rows].T, lowrank[1][index])
        if matrix.scales is None:
            positions = slice(first_row * width, first_row * width + values.numel())
            matrix.stored[rows] = rounded(values.view(-1), matrix.stored.dtype, keys[index], positions).view_as(values)
        else:
            matrix.stored[rows], matrix.scales[rows] = _quantised(values, first_row, keys[index])


def dct_l1_norms(sums: Sequence[MatrixSum], over_rows: bool) -> None:
    """Return None: this back end has no kernel for it, so the caller uses torch's FFT."""
