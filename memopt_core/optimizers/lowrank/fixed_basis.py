"""A fixed transform as DCT-AdamW uses it: to rank all its vectors, and to fetch a few."""

from dataclasses import dataclass

import torch
from torch import Tensor

from memopt_core import transforms
from memopt_core.kernels import Kernels
from memopt_core.transforms import Table


def tables_for(hadamard: bool, by_matrix: bool) -> tuple[Table, ...]:
    if by_matrix:
        return ("hadamard",) if hadamard else ("dct",)
    return () if hadamard else ("cosines", "twiddles")


@dataclass
class FixedBasis:
    kernels: Kernels
    size: int
    dtype: torch.dtype
    tables: dict[Table, Tensor]

    @property
    def _matrix(self) -> Tensor | None:
        return self.tables.get("dct", self.tables.get("hadamard"))

    def l1_norms(self, rows: Tensor) -> Tensor:
        """Return, for each basis vector, the L1 norm of its coefficients over `rows`."""
        if self._matrix is not None:
            return (rows @ self._matrix).abs_().sum(0)
        if "twiddles" not in self.tables:
            return transforms.hadamard_transform(rows).abs_().sum(0)
        spectrum = torch.fft.rfft(self.kernels.makhoul_order(rows))
        norms = self.kernels.twiddled_l1_norms(spectrum, self.tables["twiddles"])
        return transforms.unfold_spectrum(norms[:, 0], norms[:, 1], self.size)

    def vectors(self, indices: Tensor) -> Tensor:
        if self._matrix is not None:
            return self._matrix.T[indices]
        if "cosines" in self.tables:
            return transforms.dct_vectors(self.tables["cosines"], indices)
        units = indices[..., None] == torch.arange(self.size, device=indices.device)
        return transforms.hadamard_transform(units.to(self.dtype))
