"""NanoAdam's selection, state and update."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from memopt_core.engine.adam import adam_step, declare_moments
from memopt_core.engine.advice import FragmentAdvice
from memopt_core.engine.method import Parts
from memopt_core.engine.optimizer import MemoptOptimizer
from memopt_core.engine.roles import is_large_head
from memopt_core.gradients.block_entries import BlockEntries
from memopt_core.gradients.compact.store import SelectedStore
from memopt_core.kernels.interface import SparseMoments
from memopt_core.kernels.layout import MAX_BLOCK_SIZE, BlockLayout, BlockSelection
from memopt_core.optimizers.nanoadam.advice import Advice
from memopt_core.optimizers.nanoadam.observers import SelectionFigures
from memopt_core.optimizers.nanoadam.options import NanoAdamOptions
from memopt_core.options import Group
from memopt_core.state import Buffer, Declaration, Scalar, State, flat
from memopt_core.state.member import Member, Role

NanoMember = Member[NanoAdamOptions]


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


class _ByMagnitude:
    chooses_ahead = spans_shards = False

    def choose(self, member: NanoMember, step: int) -> BlockEntries:
        options, kernels = member.options, member.kernels
        if member.state.get("selected_at") and not options.selects_at(step):
            return BlockEntries(kernels, _held(member), member.weights.shape)
        ranked = member.weights if options.mask_criterion == "weights" else member.grad
        layout = BlockLayout(ranked.numel(), _layout(member).block_size, options.density_at(step))
        blocks = kernels.select_blocks(flat(ranked), layout, options.largest)
        return BlockEntries(kernels, blocks, ranked.shape, is_new=True)

    def count(self, member: NanoMember) -> int:
        return _layout(member).count

    def is_whole(self, member: NanoMember) -> bool:
        return False

    def kept_inputs(self, member: NanoMember, side: int) -> int | None:
        return None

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


class NanoAdam(MemoptOptimizer[NanoAdamOptions]):
    """Runs Adam on a small, periodically renewed selection of each matrix, and AdamW on the other parameters.

    Args:
        params: Parameters, `(name, parameter)` pairs or groups. A group's `sparse` says whether it is selected from.
        lr: The learning rate, which must be well above AdamW's.
    """

    method = "nanoadam"
    schema = NanoAdamOptions
    parts = Parts(partial(SelectedStore, selector=_ByMagnitude()), (SelectionFigures, Advice, FragmentAdvice))
    store: SelectedStore[BlockEntries]
    group_switch = "sparse"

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
        for member in bucket:
            state, grad = member.state, self.store.selected(member)
            selection = grad.selection
            if selection.is_new:
                _adopt(member, selection.blocks)
            elapsed = state["step"] - state["selected_at"] + 1
            slots = {"where": member.options.reach(selection.blocks), "ages": state["ages"]}
            self.launches.add(member, grad.values, elapsed, adam_step(member), is_compact=grad.is_compact, **slots)
            if member.options.track_updates:
                state["update_counts"].view(-1)[selection.blocks.positions()] += 1
