"""Clipping by the norm of gradients, wherever they are held."""

from collections.abc import Iterable

from torch import Tensor


def clip_factor(norm: Tensor, max_norm: float) -> Tensor:
    """torch's factor, kept on the device so that nothing waits for the host."""
    return (max_norm / (norm + 1e-6)).clamp(max=1.0)


def scale_(tensors: Iterable[Tensor], factor: Tensor | float) -> None:
    if isinstance(factor, Tensor) and factor.is_cpu:
        factor = factor.item()
    if isinstance(factor, Tensor) or factor != 1:
        for tensor in tensors:
            tensor.mul_(factor.to(tensor.device) if isinstance(factor, Tensor) else factor)
