"""Choosing and holding the window's rows: by block within each parameter, or globally over all of them."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from memopt_core.kernels.layout import BlockLayout, BlockSelection, Window
from memopt_core.state import State
from memopt_core.state.member import Member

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


def layout_of(member: Member[Any]) -> BlockLayout:
    return BlockLayout(member.weights.numel(), member.options.block_size, member.options.k_init)


def window_of(member: Member[Any], shared: State) -> Window:
    holder = shared if "window_starts" in member.state else member.state
    tensors = holder["window_values"].view(-1), holder["window_offsets"].view(-1)
    return Window(*tensors, member.options.m, layout_of(member), member.state.get("window_starts"))


def is_valid(window: Window) -> bool:
    """Return whether every offset lies within its block, so that kernels can follow them."""
    offsets, limit = window.offsets, min(window.layout.block_size, window.layout.numel)
    if window.starts is None:
        return not len(offsets) or (bool(offsets.min() >= 0) and int(offsets.max()) < limit)
    if window.starts.min() < 0 or window.starts.max() > len(offsets) or (window.starts.diff() < 0).any():
        return False
    rows = (offsets[first:last] for first, last in window.starts[:, [0, -1]].tolist() if last > first)
    return all(row.min() >= 0 and int(row.max()) < limit for row in rows)


def clear_row(member: Member[Any], shared: State, row: int) -> None:
    window = window_of(member, shared)
    if window.starts is not None:
        window.starts[row] = 0
    else:
        window.write_row(row, *(tensor.new_zeros(window.layout.count) for tensor in window[:2]))


def move_by_blocks(members: Sequence[Member[Any]], shared: State, row: int) -> None:
    """Move each block's largest errors into this row."""
    for member in members:
        error, window = member.state["error"].view(-1), window_of(member, shared)
        selection: BlockSelection = member.kernels.select_blocks(error, window.layout, largest=True)
        positions = selection.positions()
        window.write_row(row, error[positions], selection.offsets)
        error.index_fill_(0, positions, 0)


def move_globally(members: Sequence[Member[Any]], shared: State, row: int) -> None:
    """Move the largest errors of all parameters into this row."""
    width, block_size = shared["window_values"].shape[1], members[0].options.block_size
    origins = [0]
    for member in members:  # each starts a block, so that an offset is a position modulo the block size
        origins.append(origins[-1] + layout_of(member).blocks * block_size)
    errors: list[Tensor] = [member.state["error"].view(-1) for member in members]
    positions, values = largest_entries(zip(origins, errors, strict=False), width)
    shared["window_values"][row, : len(values)] = values
    shared["window_offsets"][row, : len(values)] = positions % block_size
    minus_one = values.new_full((1,), -1, dtype=torch.float64)
    for member, error, first, last in zip(members, errors, origins, origins[1:], strict=False):
        edges = torch.arange(first, last + 1, block_size, device=positions.device)
        member.state["window_starts"][row] = torch.searchsorted(positions, edges) + row * width
        member.kernels.add_combination(error, window_of(member, shared), row, minus_one, 1.0, 0)


def widen(members: Sequence[Member[Any]], shared: State, width: int) -> None:
    """Make room in a global window for parameters that joined later."""
    more = width - shared["window_values"].shape[1]
    if more > 0:
        for name in ("window_values", "window_offsets"):
            shared[name] = torch.constant_pad_nd(shared[name], (0, more))
        for member in members:
            starts = member.state["window_starts"]
            starts += torch.arange(len(starts), device=starts.device)[:, None] * more
