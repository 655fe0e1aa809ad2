"""Where the entries of Sparse M-FAC's past gradients are."""

from typing import NamedTuple

from torch import Tensor

from memopt_core.kernels.layout import BlockLayout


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
