"""Keeping a layer's input for the backward pass at no cost, where it is a product that autograd can redo.

RMS norms and gated MLPs end in `a * b`, and autograd holds both factors for their own gradients. A layer
that multiplies them again needs no more activation memory than a frozen one.
"""

import torch
from torch import Tensor

from memopt_core._compat import assert_without_waiting, held_operands, version
from memopt_core.kernels.interface import SAME_SIZE_INTEGER

_RESHAPING_NODES = ("AliasBackward0", "ViewBackward0")


def held_factors(inputs: Tensor) -> tuple[Tensor, ...]:
    """Two tensors that autograd already holds and whose product is `inputs`; otherwise none."""
    node = inputs.grad_fn
    while node is not None and node.name() in _RESHAPING_NODES:
        node = node.next_functions[0][0]
    if node is None or node.name() != "MulBackward0" or version(inputs) != 0:
        return ()
    first, second = held_operands(node)
    return () if first is None or second is None else (first, second)


def witness(inputs: Tensor) -> Tensor:
    """A checksum of each token's bits. Integers wrap round, so the order of the sum cannot matter."""
    integer = SAME_SIZE_INTEGER[inputs.element_size()]
    return inputs.detach().view(integer).sum(-1, dtype=integer)


def multiply_again(first: Tensor, second: Tensor, expected: Tensor, shape: torch.Size, dtype: torch.dtype) -> Tensor:
    """`expected` is the input's `witness`, which exposes a rewrite that autograd was not told about."""
    inputs = (first * second).to(dtype).reshape(shape)
    assert_without_waiting(
        (witness(inputs) == expected).all(),
        "A layer's input was changed through .data, which compact gradients cannot follow. Set compact_grads=False.",
    )
    return inputs
