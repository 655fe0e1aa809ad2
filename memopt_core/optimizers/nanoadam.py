"""NanoAdam: Adam on the smallest weights only. Zhou and others, "Pay Attention to Small Weights"."""

import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakTensorKeyDictionary

from memopt_core.base.untrained import untrained_weights
from memopt_core.engine.adam import adam_job, adam_step, declare_moments, run_adamw
from memopt_core.engine.advice import MAX_RELATIVE_STEP, FragmentAdvice
from memopt_core.engine.method import Parts
from memopt_core.engine.optimizer import MemoptOptimizer
from memopt_core.engine.roles import is_large_head, is_token_table
from memopt_core.engine.scale import ScaleCaps, cap_of, root_mean_squares
from memopt_core.gradients.block_entries import BlockEntries
from memopt_core.gradients.selected import SelectedStore
from memopt_core.gradients.selection import SelectedGradient, Selector
from memopt_core.kernels.interface import MAX_AGE, SparseMoments
from memopt_core.kernels.jobs import AdamJob, ConfinedSelection
from memopt_core.kernels.layout import CHUNK_ENTRIES, MAX_BLOCK_SIZE, BlockLayout, BlockSelection
from memopt_core.options import AdamOptions, Betas, Fragments, Group, OptionError, option
from memopt_core.state import Buffer, Declaration, Scalar, State, flat
from memopt_core.state.member import Member, Members, Part, Role
from memopt_core.stats.norms import corrected_moments, total_norm, total_norm_in_turn
from memopt_core.stats.recording import Observer, Record


@dataclass(frozen=True)
class NanoAdamOptions(AdamOptions):
    # Ages stop at 65535, where only a slower decay than this would still need correcting.
    betas: Betas = option((0.9, 0.999), "Decay rates of the two moments", at_least=0, at_most=0.9999)
    k_init: float = option(0.01, "Density: the share of each block that is trained", above=0, at_most=1)
    block_size: int = option(
        4096, "Entries in each block of the selection", at_least=1, at_most=MAX_BLOCK_SIZE, fixed=True
    )
    largest: bool = option(False, "Select the largest magnitudes, not the smallest")
    mask_criterion: Literal["weights", "gradients"] = option("weights", "What the selection ranks")
    mask_interval: int = option(100, "Steps between selections; 0 or less means `total_steps // 2`")
    dynamic_density: bool = option(False, "Shrink the density linearly to `end_density`")
    end_density: float = option(0.04, "Density at `total_steps`", above=0, at_most=1)
    density_interval: int = option(100, "Steps between changes of density", at_least=1)
    total_steps: int | None = option(None, "Length of the run, for the schedules; integrations supply it", at_least=1)
    exclude_layers: Fragments = option(("classifier", "layernorm"), "Further name fragments that stay dense")
    max_relative_step: float = option(
        0.0,
        "Raises the selected weights' rate, up to this share of their tensor's RMS; 0 keeps `lr`",
        by_name=MAX_RELATIVE_STEP,
        at_least=0,
        fixed=True,
    )
    skip_zeros: bool = option(False, "Select no pruned weights, and train new layers densely", by_name=True)
    dense_lr_scale: float = option(1.0, "Multiplies `lr` for the dense parameters", at_least=0)
    compress_heads: bool = option(False, "Make a large untied head sparse too")
    compact_grads: bool = option(
        False,
        "Keep only the selected entries of each gradient; integrations turn it on",
        per_group=False,
        saved=False,
    )
    state_dtype: Literal["float32", "bfloat16"] = option("float32", "Precision of the moments")
    track_updates: bool = option(False, "Count each sparse weight's updates, in 4 more bytes", per_group=False)
    decay_selected_only: bool = option(False, "Decay only the selected weights, which keeps a delta small")

    def check_combination(self) -> None:
        if self.total_steps is None and (self.dynamic_density or self.mask_interval <= 0):
            cause = "dynamic_density" if self.dynamic_density else f"mask_interval={self.mask_interval}"
            raise OptionError(f"{cause} needs total_steps, the number of optimizer steps in the run.")
        if not self.dynamic_density:
            self.refuse_idle(("end_density", "density_interval"), "set dynamic_density=True")
        elif self.k_init <= self.end_density:
            raise OptionError(
                f"dynamic_density shrinks the density, so k_init ({self.k_init}) must be above "
                f"end_density ({self.end_density})."
            )

    @property
    def dense_adam(self) -> tuple[float, Betas, float]:
        return self.lr * self.dense_lr_scale, self.betas, self.eps

    def moment_dtype(self, weights: torch.dtype) -> torch.dtype:
        return torch.bfloat16 if self.state_dtype == "bfloat16" else super().moment_dtype(weights)

    def reach(self, selection: BlockSelection) -> BlockSelection:
        """Return the selection to update, confined so that the other weights do not decay if `decay_selected_only`."""
        return ConfinedSelection(selection.layout, selection.offsets) if self.decay_selected_only else selection

    def changes_density_at(self, step: int) -> bool:
        return self.dynamic_density and step % self.density_interval == 0

    def selects_at(self, step: int) -> bool:
        interval = self.mask_interval if self.mask_interval > 0 else max(1, (self.total_steps or 0) // 2)
        return step == 1 or step % interval == 0 or self.changes_density_at(step)

    def density_at(self, step: int) -> float:
        if not self.dynamic_density or self.total_steps is None:
            return self.k_init
        progress = min(1, (step - step % self.density_interval) / self.total_steps)
        return self.k_init - (self.k_init - self.end_density) * progress


def _corrected_moments(members: Sequence[Member[Any]]) -> Iterator[tuple[Tensor, Tensor]]:
    for member in members:
        elapsed = member.state["step"] - member.state["selected_at"] + 1
        ages = ((piece.int() & MAX_AGE) + elapsed for piece in member.state["ages"].split(CHUNK_ENTRIES))
        yield from corrected_moments(member, ages)


def _record_updates(members: Sequence[Member[Any]], record: Record) -> None:
    # A plain mean of the rates would be that of the entries that never had a gradient: lr / eps.
    update = total_norm_in_turn(moment * rate for moment, rate in _corrected_moments(members))
    record.add_share("effective_lr", update, total_norm_in_turn(moment for moment, _ in _corrected_moments(members)))
    largest = []
    for member in members:
        for counts in member.state["update_counts"].view(-1).split(CHUNK_ENTRIES) if member.weights.numel() else ():
            reached = torch.count_nonzero(counts)
            record.add_share("ever_updated_share", reached, len(counts))
            record.add_share("update_count_mean", counts.sum(), reached)
            largest.append(counts.max().float())
    record.set("update_count_max", total_norm(largest, torch.inf))


class SelectionFigures(Observer):
    def measure(self, members: Sequence[Member[Any]], record: Record) -> None:
        sparse = [member for member in members if member.compressed]
        for member in sparse:
            ages = member.state["ages"]
            record.add_share("density", len(ages), member.weights.numel())
            record.add_share("replaced_share", len(ages) - torch.count_nonzero(ages), len(ages))
        if tracked := [member for member in sparse if member.options.track_updates]:
            _record_updates(tracked, record)


NanoMember = Member[NanoAdamOptions]
_MASKS = WeakTensorKeyDictionary()  # what gives each pruned parameter's mask
_STARVED = "starved_at"  # a list beside each group's parameters: the step that found it so, or 0
_FIRST_CHECK, _CHECK_EVERY = 10, 100  # steps; at first, a zero-initialised layer further on may hold a gradient back
_LEAST_LIVE = 0.05  # the share of a selection that must be getting gradients


def _starved_at(member: NanoMember) -> int:
    return int(member.group[_STARVED][member.place]) if _STARVED in member.group else 0


def _count_live(member: NanoMember) -> Tensor:
    """Without gradients the first moment fades long before the second."""
    first, second = (member.state[name].float() for name in ("exp_avg", "exp_avg_sq"))
    return torch.count_nonzero(first.abs() > 1e-3 * second.sqrt()).float()


def _layout(member: NanoMember) -> BlockLayout:
    """Return the layout of the selection that the state holds, or will first hold."""
    state, options = member.state, member.options
    if state:
        return BlockLayout(member.weights.numel(), state["block_size"], state["density"])
    return BlockLayout(member.weights.numel(), options.block_size, options.density_at(1))


def _held(member: NanoMember) -> BlockSelection:
    return BlockSelection(_layout(member), member.state["offsets"])


def _moments(state: State) -> SparseMoments:
    return SparseMoments(state["exp_avg"], state["exp_avg_sq"], state["ages"])


class _Zeros(Part):
    """With `skip_zeros`, tells a pruned weight from one that has never been trained, by what the model shows."""

    def attach(self, model: nn.Module) -> None:
        members = [each for each in self.owner.members() if each.options.skip_zeros and each.compressed]
        for module in model.modules() if members else ():  # torch's pruning keeps the weights, and masks them
            for name, param in module.named_parameters(recurse=False):
                if name.endswith("_orig") and hasattr(module, mask := name.removesuffix("orig") + "mask"):
                    _MASKS[param] = partial(getattr, weakref.proxy(module), mask)
        members = [
            each for each in members if "sparse" not in each.group and not each.state and each.param.grad is None
        ]
        found = untrained_weights(model, {member.param for member in members}) if members else {}
        # A table's new rows have small weights, which get selected, unless they are zeros.
        new = [
            member
            for member in members
            if (each := found.get(member.param))
            and (
                each.is_whole
                or each.columns
                or not is_token_table(member.role)
                or member.shard
                or not member.weights[each.rows].any(1).all()
            )
        ]
        for member in new:
            member.group["compressed"][member.place] = False
        if new:
            self.owner.store.restart()  # type: ignore[attr-defined]

    def admit(self, members: Members) -> None:
        for group in self.owner.param_groups:
            group.setdefault(_STARVED, [0] * len(group["params"]))

    def end(self, members: Members) -> None:
        """Find the tensors whose smallest weights a mask hides. Such a step waits for the device."""
        due = [each for each in members if each.steps_taken % _CHECK_EVERY == _FIRST_CHECK and each.compressed]
        due = [each for each in due if each.options.skip_zeros and not (each.options.largest or _starved_at(each))]
        due = [each for each in due if not is_token_table(each.role)]  # most of whose rows have no gradient anyway
        for member, root in root_mean_squares(due, _count_live):
            if float(root) ** 2 < _LEAST_LIVE * member.state["density"]:
                steps = member.group.setdefault(_STARVED, [0] * len(member.group["params"]))
                steps[member.place] = member.steps_taken
                self.owner.warn("Some matrices' smallest weights get no gradient, so nanoadam trains their largest.")


class _ByMagnitude(Selector[BlockEntries]):
    def choose(self, member: NanoMember, step: int) -> BlockEntries:
        options, kernels = member.options, member.kernels
        if member.state.get("selected_at", 0) > _starved_at(member) and not options.selects_at(step):
            return BlockEntries(kernels, _held(member), member.weights.shape)
        ranked = member.weights if options.mask_criterion == "weights" else member.grad
        if options.skip_zeros and member.param in _MASKS and member.shard is None:
            ranked = ranked.detach() * _MASKS[member.param]()
        layout = BlockLayout(ranked.numel(), _layout(member).block_size, options.density_at(step))
        largest = options.largest or bool(_starved_at(member))
        blocks = kernels.select_blocks(flat(ranked), layout, largest, options.skip_zeros and not largest)
        return BlockEntries(kernels, blocks, ranked.shape, is_new=True)

    def count(self, member: NanoMember) -> int:
        return _layout(member).count

    def compact_obstacle(self, group: Group) -> str | None:
        return "mask_criterion='gradients' ranks the whole gradient" if group["mask_criterion"] == "gradients" else None


def _adopt(member: NanoMember, new: BlockSelection) -> None:
    state, layout = member.state, new.layout
    if state["selected_at"] and state["block_size"] == layout.block_size:
        moments = member.kernels.move_moments(_moments(state), _held(member), new, state["step"] - state["selected_at"])
    else:
        moments = SparseMoments(*(moment.new_zeros(layout.count) for moment in _moments(state)))
    state.update(moments._asdict(), offsets=new.offsets, selected_at=state["step"])
    state.update(block_size=layout.block_size, density=layout.density)


def _job(member: NanoMember, grad: SelectedGradient[BlockEntries]) -> AdamJob:
    """Move the state to this step's selection, and describe the update."""
    state, blocks = member.state, grad.selection.blocks
    if grad.selection.is_new:
        _adopt(member, blocks)
    if member.options.track_updates:
        state["update_counts"].view(-1)[blocks.positions()] += 1
    elapsed = state["step"] - state["selected_at"] + 1
    slots = {"where": member.options.reach(blocks), "ages": state["ages"]}
    scale = max(1, min(cap_of(member) or 1, 0.5 / member.options.density_at(state["step"])))
    step = adam_step(member, scale)._replace(decay=member.decay)
    return adam_job(member, grad.values, elapsed, step, is_compact=grad.is_compact, **slots)


class NanoAdam(MemoptOptimizer[NanoAdamOptions]):
    """Runs Adam on a small, periodically renewed selection of each matrix, and AdamW on the other parameters.

    Args:
        params: Parameters, `(name, parameter)` pairs or groups. A group's `sparse` says whether it is selected from.
        lr: The learning rate, which must be well above AdamW's unless `max_relative_step` raises it.
    """

    method = "nanoadam"
    schema = NanoAdamOptions
    parts = Parts(
        partial(SelectedStore, selector=_ByMagnitude()), (SelectionFigures, ScaleCaps, _Zeros, FragmentAdvice)
    )
    store: SelectedStore[BlockEntries]
    group_switch = "sparse"
    updates_all_at_once = True

    def compresses(self, param: Tensor, name: str, role: Role, options: NanoAdamOptions) -> bool:
        excluded = {fragment for fragment in options.exclude_layers if fragment in name.lower()}
        if options.exclude_layers == options.spec("exclude_layers").default:
            excluded.discard("layernorm")  # the role tells a norm from a linear layer inside one
        if param.dim() < 2 or role in ("norm", "adapter", "pooler"):
            return False
        if role in ("vocabulary_head", "task_head"):
            return options.compress_heads and is_large_head(role, param) and excluded <= {"classifier"}
        return not excluded

    def declare(self, member: NanoMember) -> Declaration:
        layout = _layout(member)
        slots = (layout.count,)
        declaration = declare_moments(slots, member.options.moment_dtype(member.param.dtype))
        declaration |= {
            "offsets": Buffer(slots, torch.int16, lambda: not member.state["selected_at"] or _held(member).is_valid()),
            "ages": Buffer(slots, torch.int16),
            "block_size": Scalar(layout.block_size, 1, MAX_BLOCK_SIZE),
            "density": Scalar(layout.density, at_most=1),
            "selected_at": Scalar(at_most=member.steps_taken),
        }
        if member.options.track_updates:
            declaration["update_counts"] = Buffer(tuple(member.weights.shape), torch.int32)
        return declaration

    def update(self, bucket: Sequence[NanoMember]) -> None:
        run_adamw(bucket, lambda member: _job(member, self.store.selected(member)))
