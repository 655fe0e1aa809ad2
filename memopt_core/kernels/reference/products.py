"""The selected entries of a layer's weight gradient."""

import torch
from torch import Tensor

from memopt_core.kernels.layout import BlockSelection
from memopt_core.kernels.reference.chunks import chunks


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
