"""Routing another library's backward pass that sums a head's gradient, chunk by chunk, into zeros of its shape.

Those zeros become a compact gradient. A product that is added to some of its rows goes to the selected entries, and
anything else is as right as it is for any compact gradient.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from memopt_core.gradients.entries import CompactGradient, Entries, entries_of
from memopt_core.gradients.routing.functions import own_entries, router_of


def _add_to_rows(rows: Any, first: Tensor, second: Tensor) -> bool:
    selection, width = rows.contents.selection, rows.contents.selection.shape[1]
    whole_rows = (
        rows.dim() == 2 and rows.shape[1] == width and rows.is_contiguous() and not rows.storage_offset() % width
    )
    if whole_rows and not selection.narrows(0):
        selection.add_product(
            rows.contents.values, first.T, selection.narrowed(second, 1), rows.storage_offset() // width
        )
        return True
    return False


class _Sink(TorchFunctionMode):
    def __init__(self, weight: Tensor, target: Entries) -> None:
        super().__init__()
        self._weight, self.entries = weight, Entries(weight, target.selection)
        self.was_taken = False

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function is torch.zeros and args == (self._weight.shape,) and not self.was_taken:
            self.was_taken = True
            return CompactGradient(self.entries, self._weight)
        if function in (Tensor.addmm_, torch.addmm) and len(args) == 3 and type(args[0]) is CompactGradient:
            in_place = function is Tensor.addmm_ or kwargs.get("out") is args[0]
            if in_place and kwargs.keys() <= {"out", "out_dtype"} and _add_to_rows(*args):
                return args[0]
        return function(*args, **kwargs)


def routed_backward(backward: Callable[..., Any], context: Any, *grads: Any) -> Any:
    """Run `backward(context, *grads)`, for an autograd function with one weight matrix among its inputs."""
    nodes = [node for node, _ in context.next_functions if router_of(getattr(node, "variable", None), node=node)]
    if len(nodes) != 1:
        return backward(context, *grads)
    weight = nodes[0].variable
    # With as many tokens as words, the zeros for the hidden states' gradient would look the same.
    is_ambiguous = any(grad is not None and grad.shape[:1] == weight.shape[:1] for grad in grads)
    target = None if is_ambiguous else own_entries(weight, nodes[0], weight.shape)
    if target is None:
        return backward(context, *grads)
    with _Sink(weight, target) as sink:
        results = backward(context, *grads)
    if any(entries_of(result) is sink.entries for result in results):
        target.values += sink.entries.values
    return tuple(None if entries_of(result) is sink.entries else result for result in results)
