"""The two ways to choose and hold the window's rows."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from memopt_core.kernels.layout import BlockLayout, BlockSelection, Window
from memopt_core.optimizers.sparse_mfac.global_selection import largest_entries
from memopt_core.state import State
from memopt_core.state.member import Member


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
