"""Warnings for the runs in which NanoAdam would barely learn, or would not do what was meant."""

from typing import Any

import torch
from torch import Tensor

from memopt_core.kernels.layout import BlockLayout
from memopt_core.state import flat
from memopt_core.state.member import Member
from memopt_core.state.part import Members, Part

# The best rates were from this to 1, over the density, times AdamW's. docs/choosing.md gives the grounds.
_LEAST_BOOST = 0.35
_LEAST_ADAMW_RATE = 1e-5
_PATIENCE = 10  # steps; at first, a zero-initialised layer further on may hold a gradient back
_REMEDY = "Name such layers in exclude_layers to train them densely, or set largest=true."


def _labels(members: Members) -> str:
    return members[0].label + (f" and {len(members) - 1} more" if len(members) > 1 else "")


def _selects_zeros(member: Member[Any]) -> bool:
    """Return whether ties among zeros, and not magnitudes, decide most of the selection."""
    options = member.options
    if options.largest or options.mask_criterion != "weights" or options.k_init == 1:
        return False
    weights = flat(member.weights)
    selection = member.kernels.select_blocks(
        weights, BlockLayout(len(weights), options.block_size, options.k_init), False
    )
    return bool(2 * torch.count_nonzero(weights[selection.positions()]) < selection.layout.count)


def _is_check_due(member: Member[Any]) -> bool:
    is_pruned = member.name.endswith("_orig")  # torch's pruning keeps the weights, and masks their gradients
    return member.steps_taken == (1 if is_pruned else _PATIENCE)


def _sparse(members: Members) -> Members:
    return [member for member in members if member.compressed and member.weights.numel()]


class Advice(Part):
    _pending: tuple[Members, Tensor, Any] | None = None  # a check whose result is still being copied from a GPU

    def admit(self, members: Members) -> None:
        trainable = [member for member in members if member.param.requires_grad]
        sparse = [member for member in trainable if member.compressed]
        if sparse and any(member.role == "adapter" for member in trainable):
            self.owner.warn(
                f"nanoadam trains only a few weights of {_labels(sparse)}, which will barely learn at a learning rate "
                "that suits the adapters. Name such layers in exclude_layers to train them densely."
            )
        else:
            self._check_rate(sparse)

    def _check_rate(self, sparse: Members) -> None:
        if not sparse:
            return
        options = max((member.options for member in sparse), key=lambda options: options.lr * options.k_init)
        lr, density, boost = options.lr, options.k_init, _LEAST_BOOST / options.k_init
        if boost > 2 and 0 < lr < 0.999 * boost * _LEAST_ADAMW_RATE:
            self.owner.warn(
                f"nanoadam will barely learn at lr={lr:g}. It trains {density:.1%} of the weights, and needs "
                f"{boost:.3g} to {1 / density:.3g} times AdamW's learning rate. If that is AdamW's, try "
                f"lr={lr / density / 2:.2g}."
            )

    def begin(self, members: Members) -> None:
        """Warn if a selection is mostly zeros. This waits for the device, on a parameter's first step only."""
        if zeros := [member for member in _sparse(members) if member.steps_taken == 1 and _selects_zeros(member)]:
            self.owner.warn(
                f"nanoadam selects mostly zeros in {_labels(zeros)}, as in a pruned or zero-initialised matrix, "
                f"which will barely learn. {_REMEDY}"
            )

    def end(self, members: Members) -> None:
        if due := [member for member in _sparse(members) if _is_check_due(member)]:
            flags = torch.stack([member.state["exp_avg_sq"].any().to(due[0].param.device) for member in due])
            copied = flags.to("cpu", non_blocking=flags.is_cuda)
            event = torch.cuda.current_stream(flags.device).record_event() if flags.is_cuda else None
            self._pending = due, copied, event
        if self._pending is None or not (self._pending[2] is None or self._pending[2].query()):
            return
        (checked, copied, _), self._pending = self._pending, None
        if starved := [member for member, has_grad in zip(checked, copied.tolist(), strict=True) if not has_grad]:
            self.owner.warn(
                f"No weight that nanoadam selects in {_labels(starved)} has had a gradient, as in a pruned matrix, "
                f"which will not learn. {_REMEDY}"
            )
