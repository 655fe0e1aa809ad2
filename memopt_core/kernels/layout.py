"""Where entries lie: blocks and their selected entries, columns, Sparse M-FAC's window, and chunks of any tensor."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

CHUNK_ENTRIES = 1 << 20
_GPU_CHUNK_ENTRIES = 1 << 24  # there, each operation costs a launch

MAX_BLOCK_SIZE = 32768


def selected_count(size: int, density: float) -> int:
    # 100 * 0.07 is 7.000000000000001 in floating point, and must not become 8.
    return math.ceil(size * density * (1 - 1e-12))


@dataclass(frozen=True)
class BlockLayout:
    """A flat tensor cut into blocks, and how many entries each block contributes.

    Selected entries are numbered by *slot*, block after block: slot `s` lies in block `s // per_block`.
    """

    numel: int
    block_size: int
    density: float

    def __post_init__(self) -> None:
        if not (0 < self.block_size <= MAX_BLOCK_SIZE and 0 < self.density <= 1):
            raise ValueError(f"{self} needs a block size from 1 to {MAX_BLOCK_SIZE} and a density in (0, 1]")

    @property
    def blocks(self) -> int:
        return -(-self.numel // self.block_size)

    @property
    def per_block(self) -> int:
        return selected_count(self.block_size, self.density)

    @property
    def count(self) -> int:
        full_blocks, rest = divmod(self.numel, self.block_size)
        return full_blocks * self.per_block + selected_count(rest, self.density)


@dataclass(frozen=True)
class BlockSelection:
    """The selected entries of each block: one int16 offset per slot, ascending within each block."""

    layout: BlockLayout
    offsets: Tensor

    def positions(self, start: int = 0, stop: int | None = None) -> Tensor:
        """Return the flat int64 positions of a range of slots."""
        offsets = self.offsets[start:stop]
        slots = torch.arange(start, start + len(offsets), device=offsets.device)
        return slots // self.layout.per_block * self.layout.block_size + offsets

    def of_blocks(self, blocks: slice) -> tuple[slice, slice, "BlockSelection"]:
        """Return the slots and the entries of a range of blocks, and their selection as a tensor of its own."""
        size, per_block = self.layout.block_size, self.layout.per_block
        slots = slice(blocks.start * per_block, blocks.stop * per_block)
        entries = slice(blocks.start * size, min(blocks.stop * size, self.layout.numel))
        layout = BlockLayout(entries.stop - entries.start, size, self.layout.density)
        return slots, entries, BlockSelection(layout, self.offsets[slots])

    def is_valid(self) -> bool:
        """Whether kernels can follow these offsets without leaving the tensor."""
        if len(self.offsets) != self.layout.count:
            return False
        positions = self.positions()
        in_block = (self.offsets >= 0) & (self.offsets <= self.layout.block_size - 1)
        return bool((in_block & (positions < self.layout.numel)).all() & (positions.diff() > 0).all())


@dataclass(frozen=True)
class ColumnLayout:
    """Some columns of a tensor that is seen as `outer` by `width` by `inner`. Slots run in that order too.

    A shard that is cut across the columns holds those from `first_column` on, and its slots for the others idle.
    """

    outer: int
    width: int
    inner: int
    columns: Tensor  # int32, ascending
    first_column: int = 0
    origin: int = 0  # where a shard starts in its parameter, which sets its rounding noise
    is_cut: bool = False

    @property
    def thin_shape(self) -> tuple[int, int, int]:
        return self.outer, self.columns.numel(), self.inner

    @property
    def count(self) -> int:
        return self.outer * self.columns.numel() * self.inner


class Window(NamedTuple):
    """One tensor's part of `rows` sparse vectors, as flat values and their int16 offsets within a block.

    Without `starts`, every row has the layout's count in each block, and the order is block, row, entry, so
    that a kernel reads straight through. With it, row r's entries of block b lie from `starts[r, b]` to
    `starts[r, b + 1]`.
    """

    values: Tensor
    offsets: Tensor
    rows: int
    layout: BlockLayout
    starts: Tensor | None = None

    def write_row(self, row: int, values: Tensor, offsets: Tensor) -> None:
        """Overwrite a row with one value and offset per slot, in a window without `starts`."""
        per_block = self.layout.per_block
        whole = self.layout.count // per_block * per_block
        for stored, new in ((self.values, values), (self.offsets, offsets)):
            stored[: whole * self.rows].view(-1, self.rows, per_block)[:, row] = new[:whole].view(-1, per_block)
            stored[whole * self.rows :].view(self.rows, len(new) - whole)[row] = new[whole:]


def chunks(count: int, entries_each: int = 1, *, beside: Tensor) -> Iterator[slice]:
    """Cut `count` items into slices whose temporaries are small on the device of `beside`."""
    size = max(1, (CHUNK_ENTRIES if beside.is_cpu else _GPU_CHUNK_ENTRIES) // max(1, entries_each))
    return (slice(start, min(start + size, count)) for start in range(0, count, size))


class LowBits(NamedTuple):
    """Further bits of each selected bf16 weight: a signed difference from it, in steps of its last bit over `2**bits`.

    They are packed in the order of the slots, with a byte's first in its lowest bits.
    """

    packed: Tensor  # uint8
    bits: int
