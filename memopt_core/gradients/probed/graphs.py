"""Refusing operations whose backward pass carries no graph. autograd takes their second derivative for zero."""

import weakref
from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import get_gradient_edge

FUSED = (
    "AdaHessian needs second derivatives, and a fused operation in this model or its loss has none. Use the plain "
    "one: turn Liger's kernels off, and with TRL's SFTTrainer pass a compute_loss_func."
)
_REFUSED_BY_TORCH = ("CheckpointFunction", "CompiledFunction")  # with errors that have better remedies


def _nodes_of(tensors: Iterable[Tensor | None]) -> list[Any]:
    return [get_gradient_edge(tensor).node for tensor in tensors if tensor is not None and tensor.requires_grad]


def nodes_behind(tensors: Iterable[Tensor], stops: Collection[Any] = ()) -> Iterator[Any]:
    """Each node once, and none beyond the `stops`."""
    waiting = list(dict.fromkeys(_nodes_of(tensors)))
    seen = set(waiting)
    while waiting:
        yield (node := waiting.pop())
        for following, _ in () if node in stops else node.next_functions:
            if following is not None and following not in seen:
                seen.add(following)
                waiting.append(following)


def _keeps_values(node: Any) -> bool:
    """An operation that keeps none for its backward pass, or only masks and frozen weights, is linear."""
    try:
        kept = [*node.saved_tensors, *vars(node).values()]
    except RuntimeError:  # checkpointing gives each only once
        return True
    return any(
        isinstance(each, Tensor) and each.is_floating_point() and (each.requires_grad or type(each) is not nn.Parameter)
        for each in kept
    )


def _check(reference: Any, results: Sequence[Tensor | None], incoming: Sequence[Tensor | None]) -> None:
    if (node := reference()) is None or not torch.is_grad_enabled():
        return
    sources, inputs = set(_nodes_of(incoming)), {node, *(following for following, _ in node.next_functions)}
    reached = {id(each): set(nodes_behind([each], sources | inputs)) for each in results if each is not None}
    drops = sources and any(each is not None and not reached[id(each)] & sources and each.any() for each in results)
    # The gradient of a curved operation must depend on its inputs.
    flattens = reached and not any(nodes & inputs - sources for nodes in reached.values()) and _keeps_values(node)
    if drops or flattens:
        raise RuntimeError(f"{node.name()} carries no graph. {FUSED}")


def watch_custom_operations(outputs: Iterable[Tensor]) -> bool:
    """Check those behind these outputs in any pass that builds a graph. Returns whether there are any."""
    custom: list[Any] = [node for node in nodes_behind(outputs) if isinstance(node, BackwardCFunction)]
    for node in custom:
        if "memopt" not in node.metadata and not node.name().startswith(_REFUSED_BY_TORCH):
            node.metadata["memopt"] = True
            node.register_hook(partial(_check, weakref.ref(node)))
    return bool(custom)
