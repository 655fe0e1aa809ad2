"""Clipping by the norm of gradients, wherever they are held."""

from collections.abc import Iterable

import torch
from torch import Tensor

from memopt_core.kernels.interface import compute_dtype


def total_norm(tensors: Iterable[Tensor], norm_type: float = 2.0, device: torch.device | None = None) -> Tensor:
    """`device` is where the zero goes if there are no entries."""
    norms = [
        torch.linalg.vector_norm(tensor, norm_type, dtype=compute_dtype(tensor.dtype))
        for tensor in tensors
        if tensor.numel()
    ]
    if not norms:
        return torch.zeros((), device=device)
    total: Tensor = torch.linalg.vector_norm(torch.stack([norm.to(norms[0].device) for norm in norms]), norm_type)
    return total


def clip_factor(norm: Tensor, max_norm: float) -> Tensor:
    """torch's factor, kept on the device so that nothing waits for the host."""
    return (max_norm / (norm + 1e-6)).clamp(max=1.0)


def scale_(tensors: Iterable[Tensor], factor: Tensor | float) -> None:
    if isinstance(factor, Tensor) and factor.is_cpu:
        factor = factor.item()
    if isinstance(factor, Tensor) or factor != 1:
        for tensor in tensors:
            tensor.mul_(factor.to(tensor.device) if isinstance(factor, Tensor) else factor)
