"""torch takes a grouped convolution's second derivative one group at a time, which takes minutes to trace."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.nn import functional

from memopt_core.binding import Overrides


def _groups_in_the_batch(
    plain: Callable[..., Tensor], input: Tensor, weight: Tensor, bias: Tensor | None = None,
    stride: Any = 1, padding: Any = 0, dilation: Any = 1, groups: int = 1,
) -> Tensor:  # fmt: skip
    if groups == 1 or input.dim() != weight.dim():
        return plain(input, weight, bias, stride, padding, dilation, groups)
    outputs, rows = len(weight) // groups, input.unflatten(1, (groups, -1)).flatten(0, 1)
    result = plain(rows, weight[:outputs], None if bias is None else bias[:outputs], stride, padding, dilation)
    return result.view(len(input), -1, *result.shape[2:])


def without_groups() -> Overrides:
    """Patch torch to run every group with the first one's weights, which gives tensors of the same sizes."""
    return Overrides().add(functional, "conv1d", _groups_in_the_batch).add(functional, "conv2d", _groups_in_the_batch)
