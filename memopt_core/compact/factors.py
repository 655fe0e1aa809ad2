"""Keeping a layer's input for the backward pass at no cost, where it is a product that autograd can redo.

RMS norms and gated MLPs end in `a * b`, and autograd holds both factors for their own gradients. A layer
that multiplies them again needs no more activation memory than a frozen one.
"""

import torch
from torch import Tensor

_RESHAPING_NODES = ("AliasBackward0", "ViewBackward0")


def held_factors(inputs: Tensor) -> tuple[Tensor, ...]:
    """Two tensors that autograd already holds and whose product is `inputs`; otherwise none."""
    node = inputs.grad_fn
    while node is not None and node.name() in _RESHAPING_NODES:
        node = node.next_functions[0][0]
    if node is None or node.name() != "MulBackward0" or inputs._version != 0:
        return ()
    # Under checkpointing or offloading the factors are not held, and reading one would bring it back.
    if any(getattr(getattr(node, f"_raw_saved_{side}"), "unpack_hook", True) for side in ("self", "other")):
        return ()
    try:
        factors = getattr(node, "_saved_self"), getattr(node, "_saved_other")  # noqa: B009
    except RuntimeError:  # an earlier backward pass has freed them
        return ()
    return () if any(factor is None for factor in factors) else factors


def witness(inputs: Tensor) -> Tensor:
    return inputs.detach()[(slice(0, 1),) * (inputs.dim() - 1)].clone()


def multiply_again(first: Tensor, second: Tensor, expected: Tensor, shape: torch.Size) -> Tensor:
    """`expected` is the input's `witness`, which exposes a rewrite that autograd was not told about."""
    inputs = (first * second).to(expected.dtype).reshape(shape)
    torch._assert_async(
        torch.isclose(witness(inputs), expected, rtol=0, atol=0, equal_nan=True).all(),
        "A layer's input was changed through .data, which compact gradients cannot follow. Set compact_grads=False.",
    )
    return inputs
