"""Refusing operations whose backward pass carries no graph. autograd takes their second derivative for zero."""

import weakref
from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import get_gradient_edge

from memopt_core._compat import shape_of_input, tree_leaves

FUSED = (
    "AdaHessian needs second derivatives, and a fused or hand-written operation in this model or its loss has none. "
    "Use plain torch operations: without Liger's kernels, and in TRL's SFTTrainer with a compute_loss_func. Where a "
    "trainer offers none, use a first-order optimizer."
)
_REFUSED_BY_TORCH = ("CheckpointFunction", "CompiledFunction")  # with errors that have better remedies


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
