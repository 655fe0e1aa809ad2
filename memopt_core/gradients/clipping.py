"""Clipping by the norm of gradients, wherever they are held."""

from collections import defaultdict
from collections.abc import Iterable

from torch import Tensor

from memopt_core._compat import foreach_mul_


def clip_factor(norm: Tensor, max_norm: float) -> Tensor:
    """Return torch's clipping factor, kept on the device so that nothing waits for the host."""
    return (max_norm / (norm + 1e-6)).clamp(max=1.0)


def scale_(tensors: Iterable[Tensor], factor: Tensor | float) -> None:
    if isinstance(factor, Tensor) and factor.is_cpu:
        factor = factor.item()
    if isinstance(factor, Tensor) or factor != 1:
        alike = defaultdict(list)
        for tensor in tensors:
            alike[tensor.device, tensor.dtype].append(tensor)
        for (device, _), some in alike.items():
            if isinstance(factor, Tensor):
                foreach_mul_(some, factor.to(device).reshape(()))
            elif device.type == "cpu":  # where the foreach form would first round the factor to half precision
                for tensor in some:
                    tensor.mul_(factor)
            else:
                foreach_mul_(some, factor)
