"""StreamAdafactor: ColumnAdafactor's rule on each micro-batch's gradient, during its backward pass.

Smaller steps take the place of gradient accumulation, as Marek and others advise ("Small Batch Size Training for
Language Models", arXiv 2507.07101). Updating inside the backward pass is LOMO's (Lv and others, arXiv 2306.09782).
Clipping each matrix against its own past is ours.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from memopt_core.engine.advice import RateAdvice
from memopt_core.engine.optimizer import MemoptOptimizer
from memopt_core.gradients.columns import Columns
from memopt_core.gradients.selection import SelectedGradient
from memopt_core.gradients.streaming import StreamedPass, StreamingStore
from memopt_core.kernels import is_reference
from memopt_core.kernels.adafactor import LEAST_SHARE, MOST_GROWTH, AdafactorJob, Streaming
from memopt_core.kernels.interface import compute_dtype
from memopt_core.kernels.layout import ColumnLayout, LowBits, chunks
from memopt_core.kernels.noise import PASS_STREAM, noise_key
from memopt_core.kernels.reference.columns import add_to_columns
from memopt_core.kernels.reference.rounding import noise_bits
from memopt_core.optimizers.columns import factored
from memopt_core.optimizers.columns.factored import AdafactorOptions, Means, adafactor
from memopt_core.optimizers.columns.layers import LayerKinds, LinearOnly, is_stacked
from memopt_core.optimizers.columns.layout import axis_of
from memopt_core.optimizers.columns.new_weights import declare_rows, update_rows
from memopt_core.optimizers.columns.quantised.target import OverlayTarget
from memopt_core.optimizers.columns.rule import column_parts, like_columns
from memopt_core.optimizers.columns.scale import CappedScale, capped_rates
from memopt_core.optimizers.columns.selection import FixedColumns
from memopt_core.options import OptionError, option
from memopt_core.state import Buffer, Declaration, Replicated, Scalar, State
from memopt_core.state.member import Member, Role

_SELECTION = FixedColumns()


@dataclass(frozen=True)
class StreamAdafactorOptions(AdafactorOptions):
    gain = 1.5  # without it, the rule moves weights two thirds as far as AdamW with clipping

    density: float | None = option(
        None,
        "The share of each matrix's columns that train; by default 1, or 0.05 of a quantised layer's",
        above=0,
        at_most=1,
        fixed=True,
    )
    accumulation_steps: int = option(
        1, "Backward passes in a step; integrations supply it", at_least=1, per_group=False, saved=False
    )
    extra_bits: int = option(2, "Bits kept beside each trained bf16 weight: 0, 1, 2, 4 or 8", at_least=0, fixed=True)

    @classmethod
    def default_density(cls) -> float:
        return 1.0

    def check_combination(self) -> None:
        super().check_combination()
        if self.extra_bits not in (0, 1, 2, 4, 8):
            raise OptionError(f"extra_bits must be 0, 1, 2, 4 or 8, so as to fill whole bytes; got {self.extra_bits}.")


StreamMember = Member[StreamAdafactorOptions]


def _count_matrices(member: StreamMember) -> int:
    return len(member.weights) if is_stacked(member) else 1


def _declare_history(member: StreamMember) -> Declaration:
    """Declare each matrix's mean RMS of clipped gradients, their number, and their weight in the moments.

    `passes` is how many of them a step had.
    """
    shape, dtype = (_count_matrices(member), 3), compute_dtype(member.param.dtype)
    return {"history": Buffer(shape, dtype, shard_axis=0 if is_stacked(member) else Replicated()), "passes": Scalar()}


def _forget_other_micro_batches(member: StreamMember, warn: Callable[[str], None]) -> None:
    """Start the moments and the history anew if the number of passes has changed, and with it the gradients' size."""
    state, passes = member.state, member.options.accumulation_steps
    if state["passes"] not in (0, passes):
        warn(f"The passes in a step went from {state['passes']} to {passes}, so the moments start anew.")
        for name in ("row_var", "col_var", "history"):
            state[name].zero_()
    state["passes"] = passes


def _declare_low_bits(member: StreamMember) -> Declaration:
    """Declare the bits below each bf16 weight's last. An overlay starts at zero, so its own bits are enough."""
    if member.param.dtype != torch.bfloat16 or member.role == "delta" or not member.options.extra_bits:
        return {}
    buffer, per_byte = like_columns(member, torch.uint8), 8 // member.options.extra_bits
    shape = list(buffer.shape)
    packed = 1 if shape[2] == 1 and axis_of(member) else 2
    if not shape[packed] % per_byte:  # otherwise, as in a 3 by 3 convolution, each weight has a whole byte
        shape[packed] //= per_byte
    return {"low_bits": buffer._replace(shape=tuple(shape))}


def _dither(member: StreamMember, where: ColumnLayout) -> None:
    """Start the low bits at random. From zero, a change of under half of bf16's last bit would never show."""
    if (low := member.state.get("low_bits")) is not None and low.numel():
        first_slot = 0 if where.is_cut else where.origin // where.width * len(where.columns)
        first = first_slot * low.numel() // where.count  # so that shards agree with one process
        for part in chunks(low.numel(), beside=low):
            places = torch.arange(first + part.start, first + part.stop, device=low.device)
            low.view(-1)[part] = noise_bits(member.noise_key, places) & 0xFF


def _job(member: StreamMember, grad: SelectedGradient[Columns], this: StreamedPass) -> AdafactorJob:
    """Describe one pass's update: a step at `lr / √N`, with `N` passes to a step of the moments and the decay."""
    options, state, job = member.options, member.state, factored.adafactor_job(member, grad)
    passes, shard, count = options.accumulation_steps, factored.spread_over(member), job.where.count
    # Each shard reports an equal part of a matrix's squared norm.
    to_norm = math.sqrt(job.matrices.all_rows * job.where.columns.numel() / (1 if shard is None else shard.ranks))
    low = state.get("low_bits")
    return job._replace(
        lr=options.lr / math.sqrt(passes),
        beta=options.betas[1] ** (1 / passes),
        decay=1 - options.lr * options.weight_decay / passes,
        noise_key=noise_key(job.noise_key, this.number, PASS_STREAM),
        streaming=Streaming(state["history"], this.norms, this.tally, this.loss_scale, to_norm),
        low_bits=None if low is None or not count else LowBits(low, 8 * low.numel() // count),
    )


def _update_in_torch(member: StreamMember, grad: SelectedGradient[Columns], job: AdafactorJob) -> None:
    assert job.streaming is not None
    history, norms, tally, loss_scale, to_norm = job.streaming
    decays = []

    def rule(
        grad: Tensor, state: State, options: StreamAdafactorOptions, mean: Means, clip: float
    ) -> tuple[Tensor, State]:
        scaled = (mean.of_each_column(grad * grad) / grad.shape[2]).sum(2, keepdim=True).sqrt()
        rms, (typical, count, weight) = scaled / loss_scale, history[:, :, None, None].unbind(1)
        is_usable = rms.isfinite() & (rms > 0)
        clipped = torch.where(count > 0, rms.minimum(MOST_GROWTH * typical), rms)
        typical = typical + (1 / (count + 1)).clamp(min=LEAST_SHARE) * (clipped - typical)
        weight = job.beta * weight + (1 - job.beta)  # the bias correction
        update, changed = adafactor(grad * (clipped / scaled), state, job.beta, weight, options, mean, clip)

        changed = {name: value.where(is_usable, state[name]) for name, value in changed.items()}
        changed["history"] = torch.cat([typical, count + 1, weight], 1).where(is_usable, history[:, :, None])
        norms.copy_(norms.hypot(scaled.flatten() * to_norm))
        tally.add_(torch.cat([torch.ones_like(is_usable), is_usable & (clipped < rms), ~is_usable], 1)[..., 0])
        decays.append(torch.full_like(rms, job.decay).where(is_usable, 1).flatten())
        return update.where(is_usable, 0), changed

    update = factored.run_factored_rule(rule, member, grad) * job.scale
    with member.flat_weights() as weights:
        add_to_columns(weights, job.where, update, job.lr, decays[0], job.noise_key, job.low_bits)


class StreamAdafactor(MemoptOptimizer[StreamAdafactorOptions]):
    """Trains every weight and keeps no gradient: it applies each micro-batch's during that backward pass.

    Args:
        params: Parameters, `(name, parameter)` pairs or groups. A group's `sparse` says whether it is streamed.
        lr: The learning rate that you would give AdamW, with the same accumulation.
        **options: Any of the method's options, which `memopt list` and its page describe.
    """

    method = "stream_adafactor"
    schema = StreamAdafactorOptions
    parts = column_parts(
        _SELECTION, CappedScale, partial(RateAdvice, rates=capped_rates), OverlayTarget, LinearOnly, LayerKinds
    )._replace(store=partial(StreamingStore, selector=_SELECTION, matrices_of=_count_matrices))
    store: StreamingStore
    group_switch = "sparse"
    updates_all_at_once = True

    def compresses(self, param: Tensor, name: str, role: Role, options: StreamAdafactorOptions) -> bool:
        return factored.trains_by_columns(param, name, role, options)

    def declare(self, member: StreamMember) -> Declaration:
        shared = factored.declare_factors(member) | CappedScale.declare(member) | _SELECTION.declare(member)
        return shared | _declare_history(member) | _declare_low_bits(member) | declare_rows(member)

    def update(self, bucket: Sequence[StreamMember]) -> None:
        CappedScale.set_for(bucket)
        fused = []
        for member in bucket:
            selected, this = self.store.selected(member), self.store.pass_of(member)
            if _SELECTION.advance(member, selected.selection):
                _dither(member, selected.selection.layout)
            _forget_other_micro_batches(member, self.warn)
            if (
                grad := update_rows(member, selected, member.options.accumulation_steps, this.loss_scale, this.norms)
            ) is None:
                continue
            job = _job(member, grad, this)
            _update_in_torch(member, grad, job) if is_reference(member.kernels) else fused.append((member, job))
        factored.run_fused(fused)
