"""Fixed orthonormal transforms: the DCT and the Walsh-Hadamard transform.

Their tables are built once per size, dtype and device, from float64 angles, and last while anything holds them.
"""

import math
import weakref
from collections.abc import Callable, Iterator
from typing import Literal

import torch
from torch import Tensor

from memopt_core.kernels.interface import compute_dtype

Table = Literal["cosines", "twiddles", "dct", "hadamard"]

_HADAMARD_RADIX = 32

_shared: "weakref.WeakValueDictionary[tuple[object, ...], Tensor]" = weakref.WeakValueDictionary()


def _cosines(size: int) -> Tensor:
    """Tabulate every value that an entry of the DCT matrix can take, outside its constant vector."""
    return torch.cos(torch.arange(4 * size, dtype=torch.float64) * (math.pi / (2 * size))) * math.sqrt(2 / size)


def _twiddles(size: int) -> Tensor:
    angles = torch.arange(size // 2 + 1, dtype=torch.float64) * (-math.pi / (2 * size))
    factors = torch.stack([angles.cos(), angles.sin()], -1) * math.sqrt(2 / size)
    factors[0] /= math.sqrt(2)
    return factors


def dct_vectors(cosines: Tensor, frequencies: Tensor) -> Tensor:
    """Look up the DCT-II vectors of these frequencies in the `cosines` table."""
    size, frequencies = len(cosines) // 4, frequencies.long()[..., None]
    phases = frequencies * torch.arange(1, 2 * size, 2, device=cosines.device) % (4 * size)
    return cosines[phases].masked_fill_(frequencies == 0, math.sqrt(1 / size))


_BUILDERS: dict[str, Callable[[int], Tensor]] = {
    "cosines": _cosines,
    "twiddles": _twiddles,
    "dct": lambda size: dct_vectors(_cosines(size), torch.arange(size)).T.contiguous(),
    "hadamard": lambda size: hadamard_transform(torch.eye(size, dtype=torch.float64)),
}


def table_entries(kind: Table, size: int) -> int:
    return {"cosines": 4 * size, "twiddles": 2 * (size // 2 + 1)}.get(kind, size * size)


def table(kind: Table, size: int, dtype: torch.dtype, device: torch.device | str) -> Tensor:
    """Return the cached table, which is shared and must not be changed."""
    if size < 1:
        raise ValueError(f"A transform needs a size of at least 1; got {size}.")
    key = (kind, size, dtype, torch.device(device))
    if (tensor := _shared.get(key)) is None:
        with torch.device("cpu"), torch.inference_mode(False):
            tensor = _shared[key] = _BUILDERS[kind](size).to(device, dtype)
    return tensor


def dct3_matrix(size: int, dtype: torch.dtype = torch.float32, device: torch.device | str = "cpu") -> Tensor:
    """Return `Q`, whose columns are the DCT-II vectors: `x @ Q` is the DCT-II of x's rows, and `Q @ s` the DCT-III.

    Args:
        size: The number of rows and of columns.
        dtype, device: Those of the result.
    """
    return table("dct", size, dtype, device).clone()


def _twiddled_spectrum(rows: Tensor) -> Tensor:
    """Return, as pairs, each row's DCT coefficients k and minus those of n - k."""
    reordered = torch.cat([rows[..., ::2], rows[..., 1::2].flip(-1)], -1)
    twiddles = torch.view_as_complex(table("twiddles", rows.shape[-1], rows.dtype, rows.device))
    return torch.view_as_real(torch.fft.rfft(reordered) * twiddles)


def _unfolded(real: Tensor, imaginary: Tensor, size: int) -> Tensor:
    return torch.cat([real, imaginary[..., 1 : (size + 1) // 2].flip(-1)], -1)


def dct_l1_norms(rows: Tensor) -> Tensor:
    """Return `dct2(rows).abs().sum(0)` for a matrix, with fewer passes over it."""
    norms = _twiddled_spectrum(rows).abs_().sum(0)
    return _unfolded(norms[:, 0], norms[:, 1], rows.shape[1])


def dct2(values: Tensor, dim: int = -1) -> Tensor:
    """Compute the orthonormal DCT-II in fp32 or better, by Makhoul's method: one real FFT of the same length.

    Args:
        values: A real tensor.
        dim: The dimension to transform.
    """
    rows = values.movedim(dim, -1).to(compute_dtype(values.dtype))
    spectrum = _twiddled_spectrum(rows)
    return _unfolded(spectrum[..., 0], -spectrum[..., 1], rows.shape[-1]).movedim(-1, dim)


def _powers_of_two(size: int) -> Iterator[int]:
    return (1 << bit for bit in reversed(range(size.bit_length())) if size >> bit & 1)


def _sylvester(size: int, like: Tensor) -> Tensor:
    index = torch.arange(size, device=like.device)
    common = index[:, None] & index
    parity = sum((common >> bit) & 1 for bit in range(size.bit_length()))
    return (1 - 2 * (torch.as_tensor(parity) % 2)).to(like.dtype) / math.sqrt(size)


def _hadamard_block(rows: Tensor) -> Tensor:
    """Transform rows whose length is a power of two, as a Kronecker product of small Hadamard matrices."""
    shape, inner = rows.shape, 1
    while inner < shape[-1]:
        radix = min(_HADAMARD_RADIX, shape[-1] // inner)
        small = _sylvester(radix, rows)
        rows = rows.reshape(-1, radix) @ small if inner == 1 else small @ rows.reshape(-1, radix, inner)
        inner *= radix
    return rows.reshape(shape)


def hadamard_transform(values: Tensor, dim: int = -1) -> Tensor:
    """Compute the orthonormal Walsh-Hadamard transform, which is its own inverse, in fp32 or better.

    Args:
        values: A real tensor.
        dim: The dimension to transform. Its length is split into powers of two, largest first, each transformed alone.
    """
    rows = values.movedim(dim, -1).to(compute_dtype(values.dtype))
    blocks = rows.split(list(_powers_of_two(rows.shape[-1])), -1)
    return torch.cat([_hadamard_block(block) for block in blocks], -1).movedim(-1, dim)
