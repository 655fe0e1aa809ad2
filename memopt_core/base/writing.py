"""Putting saved tensors into a loaded model, which may have other tokens or ties than the one that was saved."""

from collections.abc import Collection, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from memopt_core.base.names import tensors_of
from memopt_core.distributed.shards import is_sharded, write_whole_values


def text_config(model: nn.Module) -> Any:
    config: Any = getattr(model, "config", None)
    return config.get_text_config() if hasattr(config, "get_text_config") else None


def can_take(model: nn.Module, tensor: Tensor, shape: Sequence[int]) -> bool:
    """Return whether a tensor has this shape, or would have it with another number of tokens."""
    differing = [own for own, other in zip(tensor.shape, shape, strict=False) if own != other]
    is_resizable = differing == [getattr(text_config(model), "vocab_size", None)] and not is_sharded(tensor)
    return tensor.dim() == len(shape) and (not differing or is_resizable)


@torch.no_grad()
def overwrite(model: nn.Module, tensor: Tensor, values: Tensor) -> None:
    """Give a tensor these values, resizing the vocabulary if need be. It stays the same object, so that ties hold."""
    if tensor.shape == values.shape:
        write_whole_values(tensor, values)
        return
    tokens = next(new for old, new in zip(tensor.shape, values.shape, strict=True) if old != new)
    tensor.data, tensor.grad = values.to(tensor, copy=True), None
    for module in model.modules():
        if isinstance(module, nn.Embedding | nn.Linear) and module.weight is tensor:
            setattr(module, "num_embeddings" if isinstance(module, nn.Embedding) else "out_features", tokens)
    for holder in (text_config(model), model):  # the loss reads one or the other
        if hasattr(holder, "vocab_size"):
            holder.vocab_size = tokens


def tie(model: nn.Module, names: Collection[str], ties: Iterable[Sequence[str]]) -> None:
    """Among these tensors, tie those that `ties` lists together, and no others."""
    tensors, taken = tensors_of(model), set[Tensor]()
    first = {name: own[0] for tied in ties for own in [[each for each in tied if each in tensors]] for name in own}
    for name in (name for name in tensors if name in names or name in first):
        tensor = tensors[first.get(name, name)]
        if tensor in taken and first.get(name, name) == name:
            copy = tensor.detach().clone()
            tensor = nn.Parameter(copy, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else copy
        taken.add(tensor)
        if tensor is not tensors[name]:
            path, _, attribute = name.rpartition(".")
            setattr(model.get_submodule(path), attribute, tensor)
            tensors[name] = tensor
