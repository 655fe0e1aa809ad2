"""Autograd functions that compute only the selected entries of a weight's gradient."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from memopt_core._compat import (
    accumulates_into,
    after_backward,
    assert_without_waiting,
    checkpointing_hooks,
    functorch_is_active,
    held_operands,
    is_tracing,
    keeps_graph,
    may_recompute,
    not_a_view,
    unwrapped_apply,
    version,
)
from memopt_core.gradients.entries import Entries
from memopt_core.gradients.owners import GradientOwner, owner_of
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
    return not (functorch_is_active() or is_tracing())


def router_of(weight: Any, dimensions: int = 2, node: Any = None) -> GradientOwner | None:
    """Return the store, if this weight's gradient may bypass autograd. With the user's hooks or `.grad`, it may not."""
    is_routed = (
        (store := owner_of(weight)) is not None
        and weight.requires_grad
        and weight.dim() == dimensions
        and type(weight.grad) is not Tensor
        and store.can_bypass_autograd(weight, node)
    )
    return store if is_routed else None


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
    if not accumulates_into(node) or torch.is_grad_enabled() or (store := router_of(weight, len(shape), node)) is None:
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
    return tensor.flatten(0, -2) if tensor.dim() > 1 else tensor[None]


def factors_for(
    selection: Selection, kept: Tensor, grad: Tensor, transposed: bool, narrowed_by: Selection | None
) -> tuple[Tensor, Tensor]:
    """Return the two factors of the weight gradient, from what the forward pass kept of the input."""
    if narrowed_by is not None and not selection.is_same(narrowed_by):
        raise RuntimeError("The optimizer stepped or was loaded between a forward pass and its backward pass.")
    side = 0 if transposed else 1
    kept = token_rows(kept if narrowed_by is not None else selection.narrowed(kept.detach(), side))
    grad = token_rows(selection.narrowed(grad.detach() if grad.requires_grad else grad, 1 - side))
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
        self._expected, self._shape, self._dtype = _checksum(inputs), inputs.shape, inputs.dtype

    def multiply_again(self, first: Tensor, second: Tensor) -> Tensor:
        inputs = (first * second).to(self._dtype).reshape(self._shape)
        _waiting.append((_checksum(inputs), self._expected))
        after_backward(_compare_all)
        return inputs


def held_factors(inputs: Tensor, cast: Tensor) -> tuple[list[Tensor], Check] | None:
    """Return two tensors that autograd already holds and whose product is `inputs`, which is read as `cast`.

    RMS norms and gated MLPs end in `a * b`. A layer that multiplies them again needs no more memory than a frozen one.
    """
    node = inputs.grad_fn
    while node is not None and node.name() in _RESHAPING_NODES:
        node = node.next_functions[0][0]
    if node is None or node.name() != "MulBackward0" or version(inputs) != 0:
        return None
    first, second = held_operands(node)
    return None if first is None or second is None else ([first, second], Check(cast))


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


def linear(
    store: GradientOwner, weight: Tensor, inputs: Tensor, bias: Tensor | None, transposed: bool, uncast: Tensor
) -> Tensor:
    """Return `F.linear` in the dtype of `inputs`. The weight is outputs by inputs, or the reverse if `transposed`.

    Under checkpointing it saves before it multiplies, since recomputing stops once a block's last saved tensor is back.
    """
    if (narrowing := store.next_selection(weight, side := 0 if transposed else 1)) is None:
        inputs = inputs.as_subclass(Tensor)
        operands, check = held_factors(uncast, inputs) or ([inputs], None)
    elif hooks := checkpointing_hooks():
        return _apply_linear(weight, inputs, bias, hooks, (transposed, narrowing, None))
    else:
        operands, check = [narrowing.narrowed(token_rows(inputs.detach()), side)], None
    saved = _Save.apply(weight, operands) if may_recompute() else operands
    return _apply_linear(weight, inputs, bias, saved, (transposed, narrowing, check))


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any,
        weight: Tensor,
        inputs: Tensor,
        bias: Tensor | None,
        saved: list[Tensor] | Tensor | tuple[Any, Any],  # what to save; the result of `_Save`; or checkpointing's hooks
        how: tuple[bool, Any, Check | None],
    ) -> Tensor:
        (transposed, narrowing, _), context.packed = how, None
        if type(saved) is tuple:  # this spares `_Save`. The weight would only be recomputed as itself
            pack, unpack = saved
            context.packed = unpack, pack(narrowing.narrowed(token_rows(inputs), 0 if transposed else 1))
        elif type(saved) is list:
            context.save_for_backward(weight, *saved)
        context.weight, context.shape, context.how = weight, weight.shape, how  # offloading saves a copy
        matrix = weight if weight.dtype is inputs.dtype else weight.to(inputs.dtype)
        # Autograd forbids changing a custom function's result in place if it is a view, as this may be.
        return not_a_view(functional.linear(inputs, matrix.T if transposed else matrix, bias))

    @staticmethod
    def backward(context: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (transposed, narrowing, check), edges = context.how, context.next_functions
        saved, param, node = context.saved_tensors, context.weight, edges[0][0]
        if context.packed is not None:
            unpack, packed = context.packed
            saved, context.packed = (param, unpack(packed)), context.packed if keeps_graph() else None
        weight, *operands = saved or edges[-1][0].saved_tensors
        weight_grad = input_grad = None
        if context.needs_input_grad[1]:
            # Cast again, so that no half copy of the model waits for this pass.
            matrix = weight if weight.dtype is grad.dtype else weight.to(grad.dtype)
            input_grad = grad.matmul(matrix.T if transposed else matrix)
        grad = token_rows(grad)
        if (own := own_entries(param, node, context.shape)) or needs_gradient(param, node):
            kept = check.multiply_again(*operands) if check else operands[0]
            if own or narrowing is not None:
                entries = own or temporary_entries(param, node, narrowing)
                pair = factors_for(entries.selection, kept, grad, transposed, narrowing)
                entries.selection.add_product(entries.values, *pair)
                weight_grad = None if own else entries.dense()
            else:
                weight_grad = token_rows(kept).T @ grad if transposed else grad.T @ token_rows(kept)
        return weight_grad, input_grad, grad.sum(0) if context.needs_input_grad[2] else None, None, None


_apply_linear: Callable[..., Tensor] = unwrapped_apply(_Linear)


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
