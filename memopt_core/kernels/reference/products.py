"""The selected entries of a layer's weight gradient."""

import torch
from torch import Tensor

from memopt_core.kernels.layout import Selection
from memopt_core.kernels.reference.chunks import chunks


def sampled_product(out: Tensor, left: Tensor, right: Tensor, selection: Selection) -> None:
    tokens, width = right.shape
    for slots in chunks(len(out), tokens):
        positions = selection.positions(slots.start, slots.stop)
        out[slots] += (left[:, positions // width].to(out.dtype) * right[:, positions % width]).sum(0)


def sampled_row_sums(out: Tensor, grads: Tensor, order: Tensor, starts: Tensor, selection: Selection) -> None:
    width, bounds = grads.shape[1], starts.tolist()
    for blocks in chunks(selection.layout.blocks, selection.layout.block_size):
        slots, entries, part = selection.of_blocks(blocks)
        first, last = entries.start // width, -(-entries.stop // width)
        rows = torch.repeat_interleave(starts[first : last + 1].diff())
        sums = out.new_zeros(last - first, width)
        sums.index_add_(0, rows, grads[order[bounds[first] : bounds[last]]].to(out.dtype))
        out[slots] += sums.view(-1)[part.positions() + entries.start - first * width]
