"""Block selection, and the selected entries of a tensor or of a layer's weight gradient."""

import torch
from torch import Tensor

from memopt_core.kernels.interface import SAME_SIZE_INTEGER
from memopt_core.kernels.layout import BlockLayout, BlockSelection, chunks


def _select_in_rows(rows: Tensor, count: int, largest: bool, skip_zeros: bool) -> Tensor:
    # Without its sign, a float's bits sort as its magnitude does, and NaN has a place in the order.
    integer = SAME_SIZE_INTEGER[rows.element_size()]
    keys = ((rows.view(integer) & torch.iinfo(integer).max) - int(skip_zeros)) & torch.iinfo(integer).max
    if largest:
        keys = -keys
    threshold = keys.topk(count, largest=False, sorted=False).values.amax(1, keepdim=True)
    below, tied = keys < threshold, keys == threshold
    taken = below | (tied & (tied.cumsum(1) <= count - below.sum(1, keepdim=True)))
    ranks = torch.arange(1, count + 1, device=rows.device).expand(len(rows), count)
    return torch.searchsorted(taken.cumsum(1), ranks.contiguous()).flatten()


def select_blocks(values: Tensor, layout: BlockLayout, largest: bool, skip_zeros: bool = False) -> BlockSelection:
    offsets = torch.empty(layout.count, dtype=torch.int16, device=values.device)
    size, per_block = layout.block_size, layout.per_block
    full_blocks = layout.numel // size
    for blocks in chunks(full_blocks, size, beside=values):
        rows = values[blocks.start * size : blocks.stop * size].view(-1, size)
        offsets[blocks.start * per_block : blocks.stop * per_block] = _select_in_rows(
            rows, per_block, largest, skip_zeros
        )
    last = offsets[full_blocks * per_block :]
    if len(last):
        last.copy_(_select_in_rows(values[None, full_blocks * size :], len(last), largest, skip_zeros))
    return BlockSelection(layout, offsets)


def gather_add(out: Tensor, values: Tensor, selection: BlockSelection) -> None:
    for slots in chunks(len(out), beside=out):
        out[slots] += values[selection.positions(slots.start, slots.stop)]


def sampled_product(out: Tensor, left: Tensor, right: Tensor, selection: BlockSelection) -> None:
    tokens, width = right.shape
    for slots in chunks(len(out), tokens, beside=out):
        positions = selection.positions(slots.start, slots.stop)
        out[slots] += (left[:, positions // width].to(out.dtype) * right[:, positions % width]).sum(0)


def sampled_row_sums(out: Tensor, grads: Tensor, order: Tensor, starts: Tensor, selection: BlockSelection) -> None:
    width, tokens = grads.shape[1], torch.arange(len(order), device=order.device)
    rows, terms = torch.searchsorted(starts, tokens, right=True) - 1, grads[order].to(out.dtype)
    for blocks in chunks(selection.layout.blocks, selection.layout.block_size, beside=out):
        slots, entries, part = selection.of_blocks(blocks)
        first, last = entries.start // width, -(-entries.stop // width)
        sums = out.new_zeros(last - first + 1, width)  # other rows' tokens go to a spare one, so no size is read
        sums.index_add_(0, (rows - first).where((rows >= first) & (rows < last), last - first), terms)
        out[slots] += sums.view(-1)[part.positions() + entries.start - first * width]
