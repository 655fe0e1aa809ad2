"""Keeping a layer's input for the backward pass at no cost, where it is a product that autograd can redo.

RMS norms and gated MLPs end in `a * b`, and autograd holds both factors for their own gradients. A layer
that multiplies them again needs no more activation memory than a frozen one.
"""

from collections import defaultdict
from typing import NamedTuple

import torch
from torch import Tensor

from memopt_core._compat import after_backward, assert_without_waiting, held_operands, version
from memopt_core.kernels.interface import SAME_SIZE_INTEGER

_RESHAPING_NODES = ("AliasBackward0", "ViewBackward0")

_waiting: list[tuple[Tensor, Tensor]] = []


def _checksum(inputs: Tensor) -> Tensor:
    """Return a checksum of each token's bits. Integers wrap round, so the order of the sum cannot matter."""
    integer = SAME_SIZE_INTEGER[inputs.element_size()]
    return inputs.detach().view(integer).sum(-1, dtype=integer)


def _compare_all() -> None:
    """Compare all the checksums of a pass at once."""
    alike = defaultdict(list)
    while _waiting:
        found, expected = _waiting.pop()
        alike[found.device, found.dtype].append((found.reshape(-1), expected.reshape(-1)))
    for pairs in alike.values():
        found, expected = map(torch.cat, zip(*pairs, strict=True))
        assert_without_waiting(
            (found == expected).all(),
            "A layer's input was changed through .data, unseen by compact gradients. Set compact_grads=False.",
        )


class Check:
    """Exposes a rewrite of a layer's input that autograd was not told about."""

    def __init__(self, inputs: Tensor) -> None:
        self._expected = _checksum(inputs)

    def multiply_again(self, first: Tensor, second: Tensor, shape: torch.Size, dtype: torch.dtype) -> Tensor:
        inputs = (first * second).to(dtype).reshape(shape)
        _waiting.append((_checksum(inputs), self._expected))
        after_backward(_compare_all)
        return inputs


class Factors(NamedTuple):
    operands: tuple[Tensor, Tensor]
    check: Check


def held_factors(inputs: Tensor, cast: Tensor) -> Factors | None:
    """Return two tensors that autograd already holds and whose product is `inputs`, which is read as `cast`."""
    node = inputs.grad_fn
    while node is not None and node.name() in _RESHAPING_NODES:
        node = node.next_functions[0][0]
    if node is None or node.name() != "MulBackward0" or version(inputs) != 0:
        return None
    first, second = held_operands(node)
    return None if first is None or second is None else Factors((first, second), Check(cast))
