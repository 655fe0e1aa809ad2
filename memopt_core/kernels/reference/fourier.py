"""The steps on either side of the FFT in Makhoul's DCT."""

import torch
from torch import Tensor


def makhoul_order(rows: Tensor) -> Tensor:
    return torch.cat([rows[..., ::2], rows[..., 1::2].flip(-1)], -1)


def twiddled(spectrum: Tensor, twiddles: Tensor) -> Tensor:
    return torch.view_as_real(spectrum * torch.view_as_complex(twiddles))


def twiddled_l1_norms(spectrum: Tensor, twiddles: Tensor) -> Tensor:
    return twiddled(spectrum, twiddles).abs_().sum(0)
