"""The steps on either side of the FFT in Makhoul's DCT."""

import torch
from torch import Tensor

from memopt_core.kernels.matrices import MatrixSum


def makhoul_order(rows: Tensor) -> Tensor:
    return torch.cat([rows[..., ::2], rows[..., 1::2].flip(-1)], -1)


def twiddled(spectrum: Tensor, twiddles: Tensor) -> Tensor:
    return torch.view_as_real(spectrum * torch.view_as_complex(twiddles))


def twiddled_l1_norms(spectrum: Tensor, twiddles: Tensor) -> Tensor:
    return twiddled(spectrum, twiddles).abs_().sum(0)


def dct_l1_norms(matrix: MatrixSum, over_rows: bool) -> None:
    """Return None: this back end has no fused kernel, so the caller uses torch's FFT."""
