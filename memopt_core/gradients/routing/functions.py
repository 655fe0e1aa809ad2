"""Autograd functions that compute only the selected entries of a weight's gradient."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge
from torch.nn import functional

from memopt_core._compat import (
    accumulates_into,
    accumulation_hooks,
    after_backward,
    assert_without_waiting,
    functorch_is_active,
    gradient_hooks,
    has_hooks,
    held_operands,
    may_recompute,
    version,
)
from memopt_core.gradients.entries import Entries
from memopt_core.gradients.owners import owner_of
from memopt_core.gradients.selection import Selection
from memopt_core.kernels.interface import SAME_SIZE_INTEGER

WHOLE_GRADIENT = (
    "The whole gradient of {} was asked for, by autograd.grad or create_graph=True, but the forward pass kept too "
    "little for that. Set compact_grads=False."
)
_RESHAPING_NODES = ("AliasBackward0", "ViewBackward0")

_waiting: list[tuple[Tensor, Tensor]] = []


def may_route() -> bool:
    """Whether this is an eager forward pass that autograd records, and that nothing traces or transforms."""
    if torch.compiler.is_compiling() or not torch.is_grad_enabled():
        return False
    return not (functorch_is_active() or torch.jit.is_tracing())  # type: ignore[attr-defined, no-untyped-call]


def has_users_hooks(weight: Tensor, node: Any = None) -> bool:
    """Whether this weight, or the node that accumulates its gradient, has hooks beside the store's two."""
    if len(gradient_hooks(weight)) != 1 or len(accumulation_hooks(weight)) != 1:
        return True
    return has_hooks(node or get_gradient_edge(weight).node)


def is_routed(weight: Any, dimensions: int = 2, node: Any = None) -> bool:
    """Whether this weight's gradient may bypass autograd. With the user's hooks or dense `.grad`, it may not."""
    return (
        (store := owner_of(weight)) is not None
        and store.routes(weight)
        and weight.requires_grad
        and weight.dim() == dimensions
        and weight.numel() > 0
        and type(weight.grad) is not Tensor
        and not has_users_hooks(weight, node)
    )


def next_selection(weight: Tensor, transposed: bool) -> Selection | None:
    """Return the coming step's selection, if it needs only some features of this layer's input."""
    store = owner_of(weight)
    return None if store is None else store.next_selection(weight, 0 if transposed else 1)


def needs_gradient(weight: Tensor, node: Any) -> bool:
    """Whether the running pass wants this weight's gradient, for `.grad` or for `autograd.grad`."""
    accumulates = accumulates_into(node)
    return accumulates is None or (accumulates and weight.requires_grad)


def own_entries(weight: Tensor, node: Any, shape: torch.Size) -> Entries | None:
    """Return the entries of `.grad` that the running pass adds to, or None if it must go through autograd."""
    store = owner_of(weight)
    is_plain_pass = accumulates_into(node) and not torch.is_grad_enabled()
    if store is None or not is_plain_pass or not is_routed(weight, len(shape), node):
        return None
    if weight.shape != shape:
        raise ValueError(f"{store.label(weight)} was resized between the forward pass and the backward pass.")
    entries: Entries = store.for_backward(weight)
    return entries


def temporary_entries(weight: Tensor, node: Any, selection: Selection | None) -> Entries:
    """Return new entries for a gradient that must go through autograd, such as to reach a hook that came late."""
    store = owner_of(weight)
    if store is None or accumulates_into(node) is None or torch.is_grad_enabled():
        raise RuntimeError(WHOLE_GRADIENT.format("a weight" if store is None else store.label(weight)))
    return Entries(weight, selection or store.choose(weight))


def token_rows(tensor: Tensor) -> Tensor:
    return tensor.reshape(-1, tensor.shape[-1])


def factors_for(
    selection: Selection, kept: Tensor, grad: Tensor, transposed: bool, narrowed_by: Selection | None
) -> tuple[Tensor, Tensor]:
    """Return the two factors of the weight gradient, from what the forward pass kept of the input."""
    if narrowed_by is not None and not selection.is_same(narrowed_by):
        raise RuntimeError("The optimizer stepped or was loaded between a forward pass and its backward pass.")
    side = 0 if transposed else 1
    kept = token_rows(kept.detach() if narrowed_by is not None else selection.narrowed(kept.detach(), side))
    grad = token_rows(selection.narrowed(grad.detach(), 1 - side))
    return (kept, grad) if transposed else (grad, kept)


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
    """Return two tensors that autograd already holds and whose product is `inputs`, which is read as `cast`.

    RMS norms and gated MLPs end in `a * b`. A layer that multiplies them again needs no more memory than a frozen one.
    """
    node = inputs.grad_fn
    while node is not None and node.name() in _RESHAPING_NODES:
        node = node.next_functions[0][0]
    if node is None or node.name() != "MulBackward0" or version(inputs) != 0:
        return None
    first, second = held_operands(node)
    return None if first is None or second is None else Factors((first, second), Check(cast))


class _Save(torch.autograd.Function):
    """Saves tensors for a later function, which reads them from the node of this one's empty result."""

    @staticmethod
    def forward(context: Any, weight: Tensor, others: Sequence[Tensor]) -> Tensor:
        context.save_for_backward(weight, *others)
        context.set_materialize_grads(False)
        return weight.new_empty(0)

    @staticmethod
    def backward(context: Any, grad: Tensor | None) -> tuple[None, None]:
        return None, None


def linear(weight: Tensor, inputs: Tensor, bias: Tensor | None, transposed: bool, uncast: Tensor) -> Tensor:
    """Return `F.linear` in the dtype of `inputs`. The weight is outputs by inputs, or the reverse if `transposed`.

    Under checkpointing it saves before it multiplies, since recomputing stops once a block's last saved tensor is back.
    """
    narrowing = next_selection(weight, transposed)
    factors = None if narrowing else held_factors(uncast, inputs)
    kept = narrowing.narrowed(token_rows(inputs.detach()), 0 if transposed else 1) if narrowing else inputs
    operands = factors.operands if factors else [kept]
    saved = _Save.apply(weight, operands) if may_recompute() else operands
    output: Tensor = _Linear.apply(weight, inputs, bias, saved, transposed, narrowing, factors and factors.check)
    return output


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any,
        weight: Tensor,
        inputs: Tensor,
        bias: Tensor | None,
        saved: Tensor | Sequence[Tensor],
        transposed: bool,
        narrowing: Selection | None,
        check: Check | None,
    ) -> Tensor:
        if not isinstance(saved, Tensor):
            context.save_for_backward(weight, *saved)
        context.input_shape, context.narrowing, context.check = inputs.shape, narrowing, check
        context.weight, context.shape, context.transposed = weight, weight.shape, transposed  # offloading saves a copy
        matrix = weight.to(inputs.dtype)
        # Autograd forbids changing a custom function's result in place if it is a view, as this may be.
        return functional.linear(inputs, matrix.T if transposed else matrix, bias).detach()

    @staticmethod
    def backward(context: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        weight, *saved = context.saved_tensors or context.next_functions[-1][0].saved_tensors
        grad_rows, transposed, node = token_rows(grad), context.transposed, context.next_functions[0][0]
        weight_grad = input_grad = bias_grad = None
        if context.needs_input_grad[1]:
            matrix = weight.to(grad.dtype)  # cast again, so that no half copy of the model waits for this pass
            input_grad = (grad_rows @ (matrix.T if transposed else matrix)).view(context.input_shape)
        if context.needs_input_grad[2]:
            bias_grad = grad_rows.sum(0)
        if needs_gradient(context.weight, node):
            own = own_entries(context.weight, node, context.shape)
            kept = context.check.multiply_again(*saved, context.input_shape, grad.dtype) if context.check else saved[0]
            if own or context.narrowing is not None:
                entries = own or temporary_entries(context.weight, node, context.narrowing)
                pair = factors_for(entries.selection, kept, grad_rows, transposed, context.narrowing)
                entries.selection.add_product(entries.values, *pair)
                weight_grad = None if own else entries.dense()
            else:
                weight_grad = token_rows(kept).T @ grad_rows if transposed else grad_rows.T @ token_rows(kept)
        return weight_grad, input_grad, bias_grad, None, None, None, None


class Embedding(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, weight: Tensor, ids: Tensor, padding_idx: int | None) -> Tensor:
        context.save_for_backward(ids)
        context.weight, context.shape, context.padding_idx = weight, weight.shape, padding_idx
        return functional.embedding(ids, weight, padding_idx).detach()

    @staticmethod
    def backward(context: Any, grad: Tensor) -> tuple[Tensor | None, None, None]:
        (ids,), weight, padding_idx = context.saved_tensors, context.weight, context.padding_idx
        weight_grad, node = None, context.next_functions[0][0]
        if own := own_entries(weight, node, context.shape):
            own.selection.add_embedding(own.values, ids.reshape(-1), token_rows(grad.detach()), padding_idx)
        elif needs_gradient(weight, node):
            padding = -1 if padding_idx is None else padding_idx % len(weight)
            weight_grad = torch.ops.aten.embedding_dense_backward(grad, ids, len(weight), padding, False)
        return weight_grad, None, None
