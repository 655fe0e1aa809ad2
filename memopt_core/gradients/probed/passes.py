"""The passes through autograd that give a gradient and a Hessian product."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from memopt_core._compat import gradient_hooks
from memopt_core.gradients.probed.graphs import FUSED, nodes_behind, watch_custom_operations

_REMEDIES = {
    "out=... arguments": FUSED,
    "once_differentiable": FUSED,
    "attention": (
        "Fused attention has no second derivative. Build the optimizer with create_optimizer('adahessian', model), "
        "or run the forward pass under torch.nn.attention.sdpa_kernel(SDPBackend.MATH)."
    ),
    "use_reentrant": "AdaHessian needs activation checkpointing with use_reentrant=False.",
    "double backward": "AdaHessian needs second derivatives, which a compiled model does not give. Do not compile it.",
}


def leaves_of(loss: Tensor) -> list[Tensor]:
    """Return every tensor that `loss.backward()` would give a gradient, whichever optimizer has it."""
    return [node.variable for node in nodes_behind([loss]) if hasattr(node, "variable")]


@contextmanager
def _hooks_suspended(leaves: Sequence[Tensor]) -> Iterator[None]:
    """Suspend users' gradient hooks, which must act only once, and add remedies to autograd's errors."""
    hooked = [(hooks, dict(hooks)) for leaf in leaves if (hooks := gradient_hooks(leaf))]
    for hooks, _ in hooked:
        hooks.clear()
    try:
        yield
    except RuntimeError as error:
        for symptom, remedy in _REMEDIES.items():
            if symptom in str(error):
                raise RuntimeError(remedy) from error
        raise
    finally:
        for hooks, saved in hooked:
            hooks.update(saved)


def gradients_with_graph(loss: Tensor, leaves: Sequence[Tensor]) -> dict[Tensor, Tensor]:
    with _hooks_suspended(leaves):
        # With a graph behind the first gradient, even the loss's own operation has one to carry.
        seed = torch.ones_like(loss, requires_grad=watch_custom_operations([loss]))
        grads = torch.autograd.grad(loss, leaves, seed, create_graph=True, allow_unused=True)
    return {leaf: grad for leaf, grad in zip(leaves, grads, strict=True) if grad is not None}


def hessian_products(
    grads: Mapping[Tensor, Tensor], probes: Mapping[Tensor, Tensor], loss: Tensor | None
) -> Sequence[Tensor | None]:
    """Return `H·z` for each probed parameter, or None where it is zero. This frees the graph."""
    pairs = [(grads[param], probe) for param, probe in probes.items() if grads[param].requires_grad]
    if loss is not None:  # adds nothing, but takes the pass through every node, which frees what it saved
        pairs.append((loss, torch.zeros_like(loss)))
    if not pairs or not probes:
        return [None] * len(probes)
    outputs, weights = zip(*pairs, strict=True)
    with _hooks_suspended(list(probes)):
        return torch.autograd.grad(outputs, list(probes), weights, allow_unused=True)
