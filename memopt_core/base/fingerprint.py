"""Telling one base's tensor from another's, in whichever dtype either is loaded, and quantised or not."""

import math
from dataclasses import dataclass, field

import torch
from torch import Tensor

from memopt_core.base.checksum import checksum
from memopt_core.base.origin import SAMPLED_ROWS
from memopt_core.kernels.reference.rounding import noise_bits

_HALVES = (torch.bfloat16, torch.float16)
_CHECKED_ENTRIES = 1 << 18  # of a quantised layer. To read all would take as long as loading the model
_ALIKE, _QUANTISED_APART = 0.01, 0.7  # how far two sketches may differ. Unrelated ones differ by 1.4


def _checksums(values: Tensor) -> list[int]:
    halves = [half for half in _HALVES if half != values.dtype and values.is_floating_point()]
    return sorted({checksum(values, dtype) for dtype in (values.dtype, *halves)})


def sketch_of(weight: Tensor) -> list[float]:
    """Return products of a weight's first rows with random signs. The largest rows are shrunk, so that none decides."""
    rows = weight[torch.arange(SAMPLED_ROWS) % len(weight)].cpu().float()
    signs = (noise_bits(0, torch.arange(rows.numel(), device="cpu")) >> 31).view_as(rows) * 2.0 - 1
    norms = rows.norm(dim=1)
    products = (rows * signs).sum(1) * (norms.quantile(0.75) / norms).nan_to_num(1).clamp(max=1)
    return [float(f"{each:.4g}") for each in products.tolist()]


@dataclass
class Fingerprint:
    """Saved files hold these, so what they are computed from may never change."""

    shape: list[int]
    checksums: list[int] = field(default_factory=list)  # as it is, and in each half precision
    is_from_files: bool = False
    sketch: list[float] = field(default_factory=list)  # only for a quantised layer
    quantiser: str = ""  # what the sketch was made through

    @classmethod
    def of(cls, values: Tensor, is_from_files: bool) -> "Fingerprint":
        return cls(list(values.shape), _checksums(values), is_from_files)

    @classmethod
    def of_layer(cls, weight: Tensor) -> "Fingerprint":
        """Describe the unquantised weight of a quantised layer. It has a row for each output."""
        rows = weight.detach()[:: math.ceil(weight.numel() / _CHECKED_ENTRIES)]
        return cls(list(weight.shape), _checksums(rows), True, sketch_of(weight.detach()))

    def describes(self, values: Tensor) -> bool:
        """Return whether these are the very values, or those that a cast to half precision leaves."""
        return self.shape == list(values.shape) and checksum(values) in self.checksums

    def agrees(self, other: "Fingerprint") -> bool:
        are_known = self.checksums and other.checksums
        if self.shape != other.shape or (are_known and set(self.checksums).isdisjoint(other.checksums)):
            return False
        tolerance = _ALIKE if self.quantiser == other.quantiser and not are_known else _QUANTISED_APART
        if len(self.sketch) != len(other.sketch):
            return False
        return math.dist(self.sketch, other.sketch) <= tolerance * math.hypot(*self.sketch)
