"""Keeping a layer's input for the backward pass at no cost, where it is a product that autograd can redo.

RMS norms and gated MLPs end in `a * b`, and autograd holds both factors for their own gradients. A layer
that multiplies them again needs no more activation memory than a frozen one.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from memopt_core._compat import assert_without_waiting, held_operands, version
from memopt_core.kernels.interface import SAME_SIZE_INTEGER

_RESHAPING_NODES = ("AliasBackward0", "ViewBackward0")


def _witness(inputs: Tensor) -> Tensor:
    """A checksum of each token's bits. Integers wrap round, so the order of the sum cannot matter."""
    integer = SAME_SIZE_INTEGER[inputs.element_size()]
    return inputs.detach().view(integer).sum(-1, dtype=integer)


class Check:
    """Exposes a rewrite of a layer's input that autograd was not told about."""

    def __init__(self, inputs: Tensor) -> None:
        self._expected = _witness(inputs)

    def multiply_again(self, first: Tensor, second: Tensor, shape: torch.Size, dtype: torch.dtype) -> Tensor:
        inputs = (first * second).to(dtype).reshape(shape)
        assert_without_waiting(
            (_witness(inputs) == self._expected).all(),
            "A layer's input was changed through .data, unseen by compact gradients. Set compact_grads=False.",
        )
        return inputs


class Factors(NamedTuple):
    operands: tuple[Tensor, Tensor]
    check: Check


def held_factors(inputs: Tensor, cast: Tensor) -> Factors | None:
    """Two tensors that autograd already holds and whose product is `inputs`, which the layer reads as `cast`."""
    node = inputs.grad_fn
    while node is not None and node.name() in _RESHAPING_NODES:
        node = node.next_functions[0][0]
    if node is None or node.name() != "MulBackward0" or version(inputs) != 0:
        return None
    first, second = held_operands(node)
    return None if first is None or second is None else Factors((first, second), Check(cast))
