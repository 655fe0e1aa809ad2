"""NanoAdam: Adam on the smallest weights only. Zhou and others, "Pay Attention to Small Weights"."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from memopt_core.checkpoint import CheckpointError
from memopt_core.compact.optimizer import SelectingOptimizer
from memopt_core.compact.tracking import record_updates
from memopt_core.dense import AdamOptions, adam_step, declare_dense, declare_moments, dense_update
from memopt_core.grouping import Role, is_large_head
from memopt_core.kernels.interface import SparseMoments, compute_dtype
from memopt_core.kernels.layout import MAX_BLOCK_SIZE, BlockLayout, Selection
from memopt_core.member import Member
from memopt_core.options import Betas, Fragments, OptionError, option
from memopt_core.recording import Record
from memopt_core.state import Buffer, Declaration, State, flat, write_back


@dataclass(frozen=True)
class NanoAdamOptions(AdamOptions):
    # Ages stop at 65535, where only a slower decay than this would still need correcting.
    betas: Betas = option((0.9, 0.999), "Decay rates of the two moments", at_least=0, at_most=0.9999)
    k_init: float = option(0.01, "Density: the share of each block that is trained", above=0, at_most=1)
    block_size: int = option(4096, "Entries in each block of the selection", at_least=1, at_most=MAX_BLOCK_SIZE)
    largest: bool = option(False, "Select the largest magnitudes, not the smallest")
    mask_criterion: Literal["weights", "gradients"] = option("weights", "What the selection ranks")
    mask_interval: int = option(100, "Steps between selections; 0 or less means `total_steps // 2`")
    dynamic_density: bool = option(False, "Shrink the density linearly to `end_density`")
    end_density: float = option(0.04, "Density at `total_steps`", above=0, at_most=1)
    density_interval: int = option(100, "Steps between changes of density", at_least=1)
    total_steps: int | None = option(None, "Length of the run, for the schedules; adapters supply it", at_least=1)
    exclude_layers: Fragments = option(("classifier", "layernorm"), "Further name fragments that stay dense")
    dense_lr_scale: float = option(1.0, "Multiplies `lr` for the dense parameters", at_least=0)
    compress_heads: bool = option(False, "Make a large untied head sparse too")
    compact_grads: bool = option(
        False,
        "Keep only the selected entries of each gradient; automatic in adapters",
        per_group=False,
        saved=False,
    )
    state_dtype: Literal["float32", "bfloat16"] = option("float32", "Precision of the moments")
    track_updates: bool = option(False, "Count each sparse weight's updates, in 4 more bytes", per_group=False)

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


NanoMember = Member[NanoAdamOptions]


def _layout(member: NanoMember) -> BlockLayout:
    """The layout of the selection that the state holds, or will first hold."""
    state, options = member.state, member.options
    if state:
        return BlockLayout(member.weights.numel(), state["block_size"], state["density"])
    return BlockLayout(member.weights.numel(), options.block_size, options.density_at(1))


def _moments(state: State) -> SparseMoments:
    return SparseMoments(state["exp_avg"], state["exp_avg_sq"], state["ages"])


class NanoAdam(SelectingOptimizer[NanoAdamOptions]):
    """Adam on a small, periodically renewed selection of each matrix, and AdamW on the rest."""

    method = "nanoadam"
    schema = NanoAdamOptions
    group_switch = "sparse"
    _shapes_follow_options = False  # the state records its own layout

    def _compresses(self, param: Tensor, name: str, role: Role, options: NanoAdamOptions) -> bool:
        excluded = {fragment for fragment in options.exclude_layers if fragment in name.lower()}
        if param.dim() < 2 or role == "norm":
            return False
        if role in ("vocabulary_head", "task_head"):
            return options.compress_heads and is_large_head(role, param) and excluded <= {"classifier"}
        return not excluded

    def _check_member(self, member: NanoMember) -> None:
        if not any(member.group["names"]) and "sparse" not in member.group and member.options.exclude_layers:
            member.options.refuse_idle(["exclude_layers"], "pass model.named_parameters() so that it has names")

    def _declare(self, member: NanoMember) -> Declaration:
        half = member.options.state_dtype == "bfloat16"
        dtype = torch.bfloat16 if half else compute_dtype(member.param.dtype)
        if not member.compressed:
            return declare_dense(member, dtype)
        slots = (_layout(member).count,)
        declaration = declare_moments(slots, dtype) | dict.fromkeys(("offsets", "ages"), Buffer(slots, torch.int16))
        if member.options.track_updates:
            declaration["update_counts"] = Buffer(tuple(member.weights.shape), torch.int32)
        return declaration

    def _slots(self, member: NanoMember) -> int:
        return _layout(member).count

    def _new_state(self, member: NanoMember) -> State:
        layout = _layout(member)
        selection = {"block_size": layout.block_size, "density": layout.density, "selected_at": 0}
        return super()._new_state(member) | (selection if member.compressed else {})

    def _check_loaded(self, member: NanoMember) -> None:
        state = member.state
        if member.compressed and state["selected_at"] and not Selection(_layout(member), state["offsets"]).is_valid():
            raise CheckpointError(f"The checkpoint's offsets of {member.label} are damaged. Use an earlier one.")

    def _selection_for(self, member: NanoMember, step: int) -> Selection:
        options, held = member.options, _layout(member)
        if not options.selects_at(step):
            return Selection(held, member.state["offsets"])
        ranked = member.weights if options.mask_criterion == "weights" else member.grad
        layout = BlockLayout(held.numel, held.block_size, options.density_at(step))
        return self._kernels(member).select_blocks(flat(ranked), layout, options.largest)

    def compact_obstacle(self) -> str | None:
        if any(group["mask_criterion"] == "gradients" for group in self.param_groups):
            return "mask_criterion='gradients' ranks the whole gradient"
        return super().compact_obstacle()

    def _adopt(self, member: NanoMember, selection: Selection) -> None:
        state = member.state
        if state["selected_at"]:
            old, elapsed = Selection(_layout(member), state["offsets"]), state["step"] - state["selected_at"]
            state.update(self._kernels(member).move_moments(_moments(state), old, selection, elapsed)._asdict())
        state.update(offsets=selection.offsets, density=selection.layout.density, selected_at=state["step"])

    def _sparse_update(self, member: NanoMember) -> None:
        state = member.state
        grad, selection = self._selected_gradient(member, state["step"])
        if selection.offsets is not state["offsets"]:
            self._adopt(member, selection)
        elapsed = state["step"] - state["selected_at"] + 1
        weights = flat(member.weights)
        self._kernels(member).sparse_adamw(weights, grad, selection, _moments(state), elapsed, adam_step(member))
        write_back(member.weights, weights)
        if "update_counts" in state:
            state["update_counts"].view(-1)[selection.positions()] += 1

    def _update(self, members: Sequence[NanoMember]) -> None:
        for member in members:
            if member.compressed:
                self._sparse_update(member)
            else:
                dense_update(self._kernels(member), member, member.options.dense_lr_scale)

    def _measure(self, members: Sequence[NanoMember], record: Record) -> None:
        sparse = [member for member in members if member.compressed]
        for member in sparse:
            ages = member.state["ages"]
            record.add_share("density", len(ages), member.weights.numel())
            record.add_share("replaced_share", len(ages) - torch.count_nonzero(ages), len(ages))
        if tracked := [member for member in sparse if "update_counts" in member.state]:
            record_updates(tracked, record)
