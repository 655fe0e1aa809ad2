"""The largest entries of several tensors taken as one vector, without joining them."""

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

MAX_ENTRIES = 1 << 32

_MIN_CHUNK = 1 << 12


def _ranked_chunks(tensors: Iterable[tuple[int, Tensor]], size: int) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield sort keys and values. A key is the magnitude's bits above the inverted position, so the lower wins ties."""
    for origin, tensor in tensors:
        for start in range(0, len(tensor), size):
            values = tensor[start : start + size]
            positions = torch.arange(origin + start, origin + start + len(values), device=values.device)
            magnitudes = values.float().view(torch.int32) & 0x7FFFFFFF
            yield magnitudes.long() << 32 | (MAX_ENTRIES - 1 - positions), values


def largest_entries(tensors: Iterable[tuple[int, Tensor]], count: int) -> tuple[Tensor, Tensor]:
    """Return the ascending positions and the values of the top `count`. Each tensor comes with its first position."""
    held: list[tuple[Tensor, Tensor]] = []

    def best() -> tuple[Tensor, Tensor]:
        keys, values = (torch.cat(column) for column in zip(*held, strict=True))
        top = keys.topk(min(count, len(keys)), sorted=False)
        return top.values, values[top.indices]

    size = max(2 * count, _MIN_CHUNK)
    for chunk in _ranked_chunks(tensors, size):
        held.append(chunk)
        if sum(len(keys) for keys, _ in held) >= count + size:
            held = [best()]
    keys, values = best()
    positions, order = (MAX_ENTRIES - 1 - keys % MAX_ENTRIES).sort()
    return positions, values[order]
