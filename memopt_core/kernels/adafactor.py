"""Adafactor's update of some columns of many tensors, as the table from which three launches serve them all.

A tensor's selected columns are a stack of matrices, and each matrix is cut into *bands* of rows. A sum over rows is
kept apart for each band, and the bands are added in order, so that no result depends on threads or on timing.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from memopt_core.kernels.interface import compute_dtype, gradient_limit
from memopt_core.kernels.layout import ColumnLayout, LowBits

BAND = 128
TINY = 1e-30  # added to every square

# In the search for the live columns' median: how often it may rise, and the share of the columns that may be outliers.
LIVE_ROUNDS, OUTLIERS_ONE_IN = 2, 16

# A streamed gradient's norm is clipped to this many times its matrix's running mean, which takes this share of each.
MOST_GROWTH, LEAST_SHARE = 2.0, 0.02

# The launches: the means of the squared gradient by row and by band of a column; the new column moments, with their
# summary; and the update. Where rows are spread over ranks, the update is two launches: the new row moments with the
# mean square of the update by row, and then the change to the weights.
SQUARES, COLUMN_MOMENTS, UPDATE, ROW_MOMENTS, APPLY = range(5)

# The places in a row of integers: the addresses of the job's tensors, those of its scratch space, and its sizes.
WEIGHTS, GRAD, ROW_VAR, COL_VAR, COLUMNS, SCALE, GRAD_SCALES, HISTORY, NORMS, TALLY, LOW_BITS = range(11)
ROW_MEANS, COLUMN_MEANS, SUMMARY = range(11, 14)  # the first is the gradient's, and later the update's
MATRICES, ROWS, BANDS, CHOSEN, WIDTH, INNER, FIRST_COLUMN, ORIGIN, IS_DENSE_GRAD, KEY, IS_CUT, BITS = range(14, 26)
INTEGERS = 26
# The places in a row of reals. `PER_ROW` and `PER_COLUMN` are the reciprocals of a whole matrix's sides.
BETA, REST, CORRECTION, EPS, LIMIT, LR, DECAY, CLIP, PER_ROW, PER_COLUMN, LOSS_SCALE, TO_NORM, FAINT, DEAD = range(14)
REALS = 14
# The places in a matrix's summary: of its column moments, what multiplies its gradient (0 skips it), and the bias
# correction.
MEAN, MEDIAN, FACTOR, WEIGHT = range(4)

SumOverShards = Callable[[Tensor], Tensor]


def code_width(chosen: int, inner: int) -> int:
    """Return the length of a row of int8 codes."""
    return chosen if inner == 1 else inner


class Matrices(NamedTuple):
    """How the selected columns of this rank's weights form matrices."""

    number: int
    rows: int  # of each, on this rank
    most_rows: int  # on any rank
    all_rows: int  # on all ranks together


class Streaming(NamedTuple):
    """What clips a streamed gradient against its matrix's past. Each tensor has a row for each matrix."""

    history: Tensor  # the mean RMS of the clipped gradients, their number, and their total weight in the moments
    norms: Tensor  # each takes in this gradient's, as the root of a sum of squares
    tally: Tensor  # int32: how many gradients have come, were clipped, and were skipped
    loss_scale: float
    to_norm: float  # from a gradient's RMS to its norm


class AdafactorJob(NamedTuple):
    """One tensor's update. The tensors are contiguous, in any shape."""

    weights: Tensor
    grad: Tensor
    is_compact: bool
    row_var: Tensor
    col_var: Tensor
    scale: Tensor  # one entry, which multiplies `lr`
    where: ColumnLayout
    matrices: Matrices
    age: int
    lr: float
    beta: float
    eps: float
    decay: float
    clip: float  # the largest RMS of a row of the update
    noise_key: int
    grad_scales: Tensor | None = None  # for a compact gradient of int8 codes, in rows of `code_width`
    streaming: Streaming | None = None  # its history takes the place of `age`
    low_bits: LowBits | None = None
    faint_ratio: float = 0.0

    @property
    def extra_bits(self) -> int:
        return 0 if self.low_bits is None else self.low_bits.bits


class FusedAdafactor(Protocol):
    """What the compiled back ends provide. In plain torch, the method runs its rule instead."""

    def adafactor_many(self, jobs: Sequence[AdafactorJob], sum_over_shards: SumOverShards | None = None) -> None:
        """Run jobs that share their device, dtypes and `extra_bits`.

        With `sum_over_shards`, each matrix is spread over the ranks."""


def _integers_of(job: AdafactorJob) -> tuple[int, ...]:
    where, (matrices, rows, most_rows, _) = job.where, job.matrices
    tensors, chosen = (job.weights, job.grad, job.row_var, job.col_var, where.columns, job.scale), where.columns.numel()
    numel = matrices * rows * where.width
    sizes = numel, where.count if job.is_compact else numel, matrices * rows, matrices * chosen, chosen, 1
    if tuple(map(Tensor.numel, tensors)) != sizes or matrices * rows != where.outer * where.inner:
        raise ValueError(f"Tensors of {list(map(Tensor.numel, tensors))} entries do not fit {job.matrices}.")
    sides = matrices, rows, -(-most_rows // BAND), chosen, where.width, where.inner, where.first_column, where.origin
    streaming = (None,) * 3 if job.streaming is None else job.streaming[:3]
    optional = job.grad_scales, *streaming, None if job.low_bits is None else job.low_bits.packed
    addresses = [0 if tensor is None else tensor.data_ptr() for tensor in (*tensors, *optional)]
    return *addresses, 0, 0, 0, *sides, not job.is_compact, job.noise_key, where.is_cut, job.extra_bits


def _reals_of(job: AdafactorJob) -> tuple[float, ...]:
    moments = job.beta, 1 - job.beta, 1 - job.beta**job.age, job.eps, gradient_limit(job.weights.dtype)
    streaming = (1.0, 1.0) if job.streaming is None else job.streaming[3:]
    shares = 1 / job.matrices.all_rows, 1 / job.where.columns.numel()
    return *moments, job.lr, job.decay, job.clip, *shares, *streaming, job.faint_ratio, job.faint_ratio**4


class Table:
    """The jobs' rows, and the scratch space that their stages share."""

    def __init__(self, jobs: Sequence[AdafactorJob]) -> None:
        self.integers: NDArray[np.int64] = np.array([_integers_of(job) for job in jobs], np.int64)
        self.reals = np.array([_reals_of(job) for job in jobs], np.float64)
        self.written = tuple(tensor for job in jobs for tensor in (job.weights, job.row_var, job.col_var))
        matrices, rows, bands, chosen = self.integers[:, MATRICES : CHOSEN + 1].T
        self.tiles, is_cut = matrices * bands, self.integers[:, IS_CUT]
        self._stages = SQUARES, COLUMN_MOMENTS, *((ROW_MOMENTS, APPLY) if is_cut.any() else (UPDATE,))
        # What is summed over shards comes first. A row is spread over them only if they are cut across the columns.
        sizes = np.stack([self.tiles * chosen, matrices * rows * is_cut, matrices * rows, 4 * matrices])
        first, starts = jobs[0].weights, sizes.cumsum().reshape(sizes.shape) - sizes
        self._scratch = torch.empty(int(sizes.sum()), dtype=compute_dtype(first.dtype), device=first.device)
        self._to_sum = {SQUARES: slice(starts[2, 0]), ROW_MOMENTS: slice(starts[1, 0], starts[2, 0])}
        places = np.stack([np.where(is_cut, starts[1], starts[2]), starts[0], starts[3]], 1)
        self.integers[:, ROW_MEANS:MATRICES] = self._scratch.data_ptr() + places * self._scratch.itemsize

    def run(self, launch: Callable[[int], None], sum_over_shards: SumOverShards | None) -> None:
        for stage in self._stages:
            launch(stage)
            if sum_over_shards is not None and len(partial := self._scratch[self._to_sum.get(stage, slice(0))]):
                partial.copy_(sum_over_shards(partial))
        torch.autograd.graph.increment_version(self.written)
