"""The autograd passes that give a gradient and a Hessian product.

Autograd takes a missing second derivative for zero. So attention runs on SDPA's math back end, and a custom operation
whose backward pass carries no graph is refused.
"""

import threading
import weakref
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import get_gradient_edge
from torch.nn.attention import SDPBackend, sdpa_kernel

from memopt_core._compat import gradient_hooks, never_compiled, shape_of_input, tree_leaves
from memopt_core.gradients.hooks import HookSet

FUSED = (
    "AdaHessian needs second derivatives, and a fused or hand-written operation in this model or its loss has none. "
    "Use plain torch operations: without Liger's kernels, and in TRL's SFTTrainer with a compute_loss_func. Where a "
    "trainer offers none, use a first-order optimizer."
)
_REFUSED_BY_TORCH = ("CheckpointFunction", "CompiledFunction")  # with errors that have better remedies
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
_entered = threading.local()


def _nodes_of(tensors: Iterable[Tensor | None]) -> list[Any]:
    return [get_gradient_edge(tensor).node for tensor in tensors if tensor is not None and tensor.requires_grad]


def nodes_behind(tensors: Iterable[Tensor], stops: Collection[Any] = ()) -> Iterator[Any]:
    """Yield each autograd node behind these tensors once, and none beyond the `stops`."""
    waiting = list(dict.fromkeys(_nodes_of(tensors)))
    seen = set(waiting)
    while waiting:
        yield (node := waiting.pop())
        for following, _ in () if node in stops else node.next_functions:
            if following is not None and following not in seen:
                seen.add(following)
                waiting.append(following)


def _saved_values(node: Any) -> tuple[bool, bool]:
    """Return whether a node saves any of its trainable inputs or outputs, and whether it saves intermediate values.

    The second kind has no graph. It shows as more such values than the operation has constant inputs.
    """
    try:
        kept = tree_leaves([node.saved_tensors, vars(node)])
    except RuntimeError:  # checkpointing gives each only once
        return True, False
    tensors = [each for each in kept if isinstance(each, Tensor) and each.is_floating_point()]
    plain = sum(not each.requires_grad for each in tensors) + sum(isinstance(each, np.ndarray) for each in kept)
    constants = sum(following is None for following, _ in node.next_functions)
    return any(each.requires_grad for each in tensors), plain > constants


def _saves_gradient(node: Any) -> bool:
    """Return whether a node saves a tensor in the shape of a trainable input, as a fused loss saves its gradient."""
    edges = [(following, place) for following, place in node.next_functions if following is not None]
    shapes = {shape_of_input(*edge) for edge in edges}
    kept = tree_leaves([node.saved_tensors, vars(node)])
    return any(isinstance(each, Tensor) and each.is_floating_point() and each.shape in shapes for each in kept)


def _check_graph(reference: Any, results: Sequence[Tensor | None], incoming: Sequence[Tensor | None]) -> None:
    if (node := reference()) is None or not torch.is_grad_enabled():
        return
    sources, inputs = set(_nodes_of(incoming)), {node, *(following for following, _ in node.next_functions)}
    reached = {id(each): set(nodes_behind([each], sources | inputs)) for each in results if each is not None}
    drops = sources and any(each is not None and not reached[id(each)] & sources and each.any() for each in results)
    # The gradient of a curved operation must depend on its inputs, and through nothing that lacks a graph.
    keeps_inputs, keeps_results = _saved_values(node)
    is_flat = not any(nodes & inputs - sources for nodes in reached.values())
    if drops or (reached and (keeps_results or (is_flat and (keeps_inputs or _saves_gradient(node))))):
        raise RuntimeError(f"{node.name()} carries no graph. {FUSED}")


def watch_custom_operations(outputs: Iterable[Tensor]) -> bool:
    """Hook the custom autograd functions behind `outputs`, to check for a graph. Return whether any exist."""
    custom: list[Any] = [node for node in nodes_behind(outputs) if isinstance(node, BackwardCFunction)]
    for node in custom:
        if "memopt" not in node.metadata and not node.name().startswith(_REFUSED_BY_TORCH):
            node.metadata["memopt"] = True
            node.register_hook(partial(_check_graph, weakref.ref(node)))
    return bool(custom)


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


def plain_attention() -> AbstractContextManager[Any]:
    return sdpa_kernel(SDPBackend.MATH)


@never_compiled
def _enter(module: nn.Module, args: Any) -> None:
    scope = ExitStack()
    if torch.is_grad_enabled():  # evaluation keeps its fast kernels
        scope.enter_context(plain_attention())
    vars(_entered).setdefault("scopes", []).append(scope)


@never_compiled
def _leave(module: nn.Module, args: Any, output: Any) -> None:
    if scopes := vars(_entered).get("scopes"):
        scopes.pop().close()
    if torch.is_grad_enabled():  # for `loss.backward(create_graph=True)`, which the optimizer does not see
        watch_custom_operations(each for each in tree_leaves(output) if isinstance(each, torch.Tensor))


def use_plain_attention(model: nn.Module, hooks: HookSet) -> None:
    hooks.add(model.register_forward_pre_hook(_enter, prepend=True))
    hooks.add(model.register_forward_hook(_leave, always_call=True))
