"""A deep model repeats its layers, so two shallow ones tell what each further layer adds."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from torch import nn

_FEWEST_LAYERS = 2  # the first layer and the last each differ from the rest in the backward pass


class Stack(NamedTuple):
    name: str
    depth: int
    shallow_depths: tuple[int, ...]  # two, or none if the whole stack must be traced


def layer_list(model: nn.Module) -> tuple[str, nn.ModuleList] | None:
    lists = [(name, module) for name, module in model.named_modules() if isinstance(module, nn.ModuleList)]
    return max(lists, key=lambda item: sum(param.numel() for param in item[1].parameters()), default=None)


def stack_of(model: Any) -> Stack:
    if (found := layer_list(model)) is None:
        return Stack("", 0, ())
    name, layers = found
    kinds = getattr(model.config.get_text_config(), "layer_types", None) or [None]
    looks = [
        (kinds[index % len(kinds)], [param.shape for param in layer.parameters()]) for index, layer in enumerate(layers)
    ]
    depth = len(layers)
    for period in range(1, depth // 3 + 1):
        # A few leading layers may be special, such as the dense ones before a mixture of experts.
        for start in range(min(4, depth - 3 * period) + 1):
            if looks[start:-period] == looks[start + period :]:
                first = start + max(period, _FEWEST_LAYERS)
                first += (depth - first) % period
                return Stack(name, depth, (first, first + period) if first + period < depth else ())
    return Stack(name, depth, ())


@contextmanager
def shortened(model: nn.Module, stack: Stack, depth: int) -> Iterator[None]:
    parent, _, name = stack.name.rpartition(".")
    owner = model.get_submodule(parent)
    layers = getattr(owner, name)
    setattr(owner, name, layers[:depth])
    try:
        yield
    finally:
        setattr(owner, name, layers)
