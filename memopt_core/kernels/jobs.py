"""AdamW jobs. Each becomes a row of a table, so that one launch can update many tensors."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from memopt_core.kernels.layout import BlockSelection, ColumnLayout

# The places in a row of integers. The first six are addresses.
WEIGHTS, GRAD, EXP_AVG, EXP_AVG_SQ, INDICES, AGES, NUMEL, COUNT, IS_DENSE_GRAD, KEY = range(10)
BLOCK_SIZE, PER_BLOCK = 10, 11
WIDTH, CHOSEN, INNER, FIRST_COLUMN, ORIGIN = range(10, 15)
GUARD = 15  # an address, or 0
INTEGERS = 16
# A row of reals is beta1, 1 - beta1, beta2, 1 - beta2, eps, the gradient's limit, lr and decay, and then the two
# bias corrections or, where each slot has an age of its own, the logarithms of the betas. Then comes `age`, and
# last the decay that a selection's own entries take beside the whole tensor's.
REALS = 12


class AdamStep(NamedTuple):
    """The scalars of one parameter's step."""

    lr: float
    beta1: float
    beta2: float
    eps: float
    decay: float  # the factor that multiplies the weights
    noise_key: int

    def corrections(self, age: int) -> tuple[float, float]:
        return 1 - self.beta1**age, 1 - self.beta2**age

    def log_betas(self) -> tuple[float, float]:
        return math.log(max(self.beta1, 1e-300)), math.log(max(self.beta2, 1e-300))


class ConfinedSelection(BlockSelection):
    """A selection outside which nothing changes, not even by weight decay."""


class AdamJob(NamedTuple):
    """One tensor's update. The tensors are contiguous, in any shape."""

    weights: Tensor
    grad: Tensor
    exp_avg: Tensor
    exp_avg_sq: Tensor
    age: int  # added to each slot's own, if there are `ages`
    step: AdamStep
    where: BlockSelection | ColumnLayout | None = None
    ages: Tensor | None = None
    is_compact: bool = False  # whether `grad` has an entry for each slot, and not for each weight
    guard: Tensor | None = None  # for a dense job: a number in the dtype of the arithmetic; unless finite, it skips


def decays(step: AdamStep, where: BlockSelection | ColumnLayout | None) -> tuple[float, float]:
    """Return the factor for the job's weights, and a further factor for the entries of a block selection."""
    return (1.0, step.decay) if isinstance(where, ConfinedSelection) else (step.decay, 1.0)


def integers_of(job: AdamJob) -> tuple[int, ...]:
    weights, grad, exp_avg, exp_avg_sq, _, step, where, ages, is_compact, guard = job
    numel, count, given = weights.numel(), exp_avg.numel(), grad.numel()
    if isinstance(where, BlockSelection):
        assert ages is not None
        fits = numel == where.layout.numel and count == where.offsets.numel() == ages.numel() == where.layout.count
        indices = where.offsets.data_ptr(), ages.data_ptr()
        rest = where.layout.block_size, where.layout.per_block, 0, 0, 0
    elif where is not None:
        fits = numel == where.outer * where.width * where.inner and count == where.count
        indices = where.columns.data_ptr(), 0
        rest = where.width, where.columns.numel(), where.inner, where.first_column, where.origin
    else:
        fits, indices, rest = count == numel, (0, 0), (0, 0, 0, 0, 0)
    if not (fits and count == exp_avg_sq.numel() and given == (count if is_compact else numel)):
        raise ValueError(f"{numel} weights, {given} gradients and {count} moments do not fit {type(where).__name__}.")
    addresses = weights.data_ptr(), grad.data_ptr(), exp_avg.data_ptr(), exp_avg_sq.data_ptr()
    return (
        *addresses,
        *indices,
        numel,
        count,
        not is_compact,
        step.noise_key,
        *rest,
        0 if guard is None else guard.data_ptr(),
    )


def reals_of(job: AdamJob, limit: float) -> tuple[float, ...]:
    lr, beta1, beta2, eps, _, _ = step = job.step
    decay, selected_decay = decays(step, job.where)
    by_age = step.corrections(job.age) if job.ages is None else step.log_betas()
    return beta1, 1 - beta1, beta2, 1 - beta2, eps, limit, lr, decay, *by_age, job.age, selected_decay


def written_by(jobs: Sequence[AdamJob]) -> tuple[Tensor, ...]:
    return tuple(tensor for job in jobs for tensor in (job.weights, job.exp_avg, job.exp_avg_sq))
