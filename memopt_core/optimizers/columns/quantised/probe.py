"""What can be learnt about a linear layer by calling it: whether it passes a gradient, and its weights' size."""

import math

import torch
from torch import Tensor, nn

from memopt_core.options import OptionError

_PROBES = 64
_TOLERANCE = 0.25  # a quantiser may round its input too
_REMEDY = "Use a weight-only quantiser that can be trained through, such as bitsandbytes' NF4."


def checked_rms(layer: nn.Module, name: str, sides: tuple[int, int], like: Tensor) -> Tensor:
    """Return the RMS of a layer's weights, from random signs in the dtype and on the device of `like`.

    A layer is refused unless the gradient that it gives one set of inputs predicts its output for the other.
    """
    bits = torch.randint(2, (2 * _PROBES + 1, sides[1]), generator=torch.Generator().manual_seed(0), device="cpu")
    signs = (2 * bits - 1).to(like)
    signs[0] = 0  # which gives the bias
    refusal = f"{name} ({type(layer).__name__}) passes {{}} to its input, so the layers before it could not train. "
    try:
        with torch.enable_grad():
            outputs = layer(signs.requires_grad_()).float()
            first, second = (outputs[1:] - outputs[:1].detach()).chunk(2)
            (grad,) = torch.autograd.grad(first, signs, second.detach())
    except (RuntimeError, AssertionError) as error:
        raise OptionError(f"{refusal.format('no gradient')}{_REMEDY} The error was: {error}") from error
    squares: Tensor = second.detach().square().sum()
    predicted = (grad[1 : _PROBES + 1].float() * signs[_PROBES + 1 :].detach()).sum()
    if not math.isclose(float(squares), float(predicted), rel_tol=_TOLERANCE):
        raise OptionError(refusal.format("a wrong gradient") + _REMEDY)
    return (squares / (_PROBES * math.prod(sides))).sqrt()
