"""Where CUDA keeps other tensors than a CPU does. A CPU build of torch cannot trace fake CUDA tensors."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from memopt_core.binding import Overrides


def _attention(plain: Callable[..., Tensor], query: Tensor, key: Tensor, *args: Any, **options: Any) -> Tensor:
    """CUDA's fused kernels do dropout themselves, but share key heads only in half precision."""
    is_half = query.element_size() == 2 or torch.is_autocast_enabled("cpu")
    if options.get("enable_gqa") and query.shape[-3] != key.shape[-3] and not is_half:
        with sdpa_kernel(SDPBackend.MATH):
            return plain(query, key, *args, **options)
    if torch.backends.cuda.flash_sdp_enabled():  # a method that needs second derivatives turns it off
        options.pop("dropout_p", None)
    return plain(query, key, *args, **options)


def _dropout(
    plain: Callable[..., Tensor], input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False
) -> Tensor:
    """CUDA keeps a mask of bytes, and a CPU one of floats."""
    is_fused = training and 0 < p < 1 and not inplace
    return torch.native_dropout(input, p, True)[0] if is_fused else plain(input, p, training, inplace)


def _widened(plain: Callable[..., Tensor], input: Any, *args: Any, **options: Any) -> Tensor:
    """CUDA's autocast runs these in fp32."""
    if not torch.is_autocast_enabled("cpu"):
        return plain(input, *args, **options)
    wide = [each.float() if torch.is_tensor(each) and each.is_floating_point() else each for each in (input, *args)]
    return plain(*wide, **options)


def like_cuda() -> Overrides:
    """Patch torch to keep what CUDA would. A torch function mode would be off while checkpointing recomputes."""
    overrides = Overrides().add(functional, "scaled_dot_product_attention", _attention)
    overrides.add(functional, "dropout", _dropout)
    for home, name in ((functional, "layer_norm"), (functional, "softmax"), (torch, "pow")):
        overrides.add(home, name, _widened)
    return overrides
