"""Checksums of tensors. Saved files hold them, so neither may ever change."""

import hashlib
import math

import torch
from torch import Tensor

_DIGEST_CHUNK, _CPU_CHUNK, _GPU_CHUNK = 1 << 20, 1 << 17, 1 << 22
_ODD = 0x2545F4914F6CDD1D, 0x5851F42D4C957F2D


def raw_bytes(tensor: Tensor) -> memoryview:
    return tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data


def digest(*tensors: Tensor, dtype: torch.dtype | None = None) -> str:
    """Hash the tensors. With a `dtype`, they are cast to it in chunks, so that no whole copy is made."""
    hashed = hashlib.sha256()
    for tensor in tensors:
        hashed.update(f"{dtype or tensor.dtype}{tuple(tensor.shape)}".encode())
        for chunk in tensor.reshape(-1).split(_DIGEST_CHUNK):
            hashed.update(raw_bytes(chunk.to(dtype or tensor.dtype)))
    return hashed.hexdigest()[:32]


def _sum(values: Tensor, marks: Tensor | None, origin: int, dtype: torch.dtype) -> Tensor:
    chunk, per_row = _CPU_CHUNK if values.is_cpu else _GPU_CHUNK, math.prod(values.shape[1:])
    total = torch.zeros((), dtype=torch.int64, device=values.device)
    if values.numel() > chunk:
        rows = chunk // per_row
        for start in range(0, len(values), rows or 1):
            part = slice(start, start + rows) if rows else start
            total += _sum(values[part], None if marks is None else marks[part], origin + start * per_row, dtype)
        return total
    factors = torch.arange(origin + 1, origin + 1 + values.numel(), device=values.device).mul_(_ODD[0])
    factors = factors.bitwise_xor_(factors >> 31).mul_(_ODD[1]).bitwise_or_(1).view(values.shape)
    terms = factors.mul_(values.to(dtype).float().view(torch.int32))
    return (terms if marks is None else terms.masked_fill_(marks, 0)).sum()


def checksum_of_rest(values: Tensor, marks: Tensor) -> int:
    """Return the checksum of the entries that are not marked. The marks are booleans that broadcast to the values.

    It is a weighted sum of their fp32 bits, so it runs on the tensor's own device and survives an upcast.
    """
    return 0 if marks.all() else int(_sum(values, marks.to(values.device).expand(values.shape), 0, values.dtype))


def checksum(values: Tensor, rounded_to: torch.dtype | None = None) -> int:
    """Return that checksum of all entries, or what it would be after a cast."""
    return int(_sum(values.detach(), None, 0, rounded_to or values.dtype))
