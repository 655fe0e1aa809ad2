"""The state that belongs to no one parameter: the rows' scalar products and, for `global`, the rows themselves.

It lives in the first group, where every checkpointer keeps it.
"""

import math
from typing import Any

import torch
from torch import Tensor

from memopt_core._compat import version
from memopt_core.kernels.interface import compute_dtype
from memopt_core.kernels.layout import selected_count
from memopt_core.optimizers.sparse_mfac import rows
from memopt_core.optimizers.sparse_mfac.rows import MAX_ENTRIES
from memopt_core.options import OptionError
from memopt_core.state import Buffer, Declaration, Scalar, State, allocate, checkpoint, declared_bytes
from memopt_core.state.buffers import mismatch
from memopt_core.state.member import Member, Members, Owner, Part
from memopt_core.stats.recording import format_bytes, total_memory

_GLOBAL_OPTIONS = ("m", "k_init", "block_size", "use_bf16", "strategy", "damp")
_SOLVE_BYTES = 3 * 8  # per entry of the m by m matrix: itself, its damped copy, and the factors
_SUGGESTED_SHARE = 0.5  # of the free memory, since activations need room too


def value_dtype(member: Member[Any]) -> torch.dtype:
    return torch.bfloat16 if member.options.use_bf16 else compute_dtype(member.param.dtype)


def _declare(members: Members, width: int | None = None) -> Declaration:
    options = members[0].options
    declaration: Declaration = {"step": Scalar(), "gram": Buffer((options.m, options.m), torch.float64)}
    if options.strategy == "global":
        shape = options.m, width or _width(members)
        declaration["window_values"] = Buffer(shape, value_dtype(members[0]))
        declaration["window_offsets"] = Buffer(shape, torch.int16)
    return declaration


def _width(members: Members) -> int:
    return selected_count(sum(member.weights.numel() for member in members), members[0].options.k_init)


def _in_window(members: Members) -> Members:
    return [member for member in members if member.compressed and (member.param.requires_grad or member.state)]


def _check_window_fits(members: Members) -> None:
    if any(member.param.is_mps for member in members):
        raise OptionError("Sparse M-FAC needs float64, which MPS lacks. Train on the CPU, or use ldadamw.")
    if members and members[0].options.strategy == "global":
        kinds = {(member.param.device, value_dtype(member)) for member in members}
        padded = sum(rows.layout_of(member).blocks * member.options.block_size for member in members)
        if len(kinds) > 1 or padded > MAX_ENTRIES:
            raise OptionError(
                "strategy='global' needs at most 2**32 weights, on one device and none or all in fp64. "
                "Use strategy='block'."
            )
    for device in {member.param.device for member in members}:
        here = [member for member in members if member.param.device == device]
        other = sum(each.weights.numel() * (2 * each.param.itemsize + value_dtype(each).itemsize) for each in here)
        row = sum(rows.layout_of(member).count * (value_dtype(member).itemsize + 2) for member in here)
        check_fits(device, other, max(row, 1), here[0].options.m, here[0].options.k_init)


def _find_problem(members: Members, shared: Any, read_offsets: bool) -> str | None:
    if not isinstance(shared, dict):
        return "the window's scalar products are missing"
    values = shared.get("window_values")
    width = values.shape[-1] if isinstance(values, Tensor) and values.dim() else None
    if problem := mismatch(shared, _declare(members, width)):
        return f"for the window, {problem}"
    for member in members if read_offsets and values is not None else ():
        if member.state and member.weights.numel() and not rows.is_valid(rows.window_of(member, shared)):
            return f"the window of {member.label} is out of range"
    return None


class SharedWindow(Part):
    def __init__(self, owner: Owner) -> None:
        super().__init__(owner)
        self._index_versions: list[tuple[Tensor, int]] = []  # a global window's indices, after our last step

    @property
    def state(self) -> State:
        shared: State = self.owner.param_groups[0]["shared"]
        return shared

    def _all_members(self) -> Members:
        return _in_window(list(self.owner.members()))

    def _global_indices(self, everyone: Members) -> list[Tensor]:
        starts = [member.state["window_starts"] for member in everyone if "window_starts" in member.state]
        return [self.state["window_offsets"], *starts] if starts and "window_offsets" in self.state else []

    def admit(self, members: Members) -> None:
        _check_window_fits(self._all_members())

    def shared_bytes(self, members: Members) -> int:
        return declared_bytes(_declare(in_window)) if (in_window := _in_window(members)) else 0

    def check_loaded(self, members: Members) -> str | None:
        has_stepped = any(member.state for member in _in_window(members))
        return _find_problem(_in_window(members), members[0].group.get("shared"), True) if has_stepped else None

    def prepare(self, members: Members) -> None:
        if not _in_window(members):
            return
        everyone, groups = self._all_members(), self.owner.param_groups
        if differing := [name for name in _GLOBAL_OPTIONS if any(group[name] != groups[0][name] for group in groups)]:
            raise OptionError(f"{differing[0]} holds for the whole optimizer, but was changed in only some groups.")
        if not all(member.state for member in members):  # the model may have been moved or unfrozen
            _check_window_fits(everyone)
        device = everyone[0].param.device
        if not any(member.state for member in everyone):
            groups[0]["shared"] = allocate(_declare(everyone), device)
        shared = groups[0].get("shared")
        indices = self._global_indices(everyone) if isinstance(shared, dict) else []
        untouched = [(id(each), version(each)) for each in indices] == [
            (id(each), seen) for each, seen in self._index_versions
        ]
        if problem := _find_problem(everyone, shared, not untouched):
            raise checkpoint.CheckpointError(f"The state was edited: {problem}. Undo that, or make a new optimizer.")
        if self.state["gram"].device != device:
            groups[0]["shared"] = checkpoint.copied_to(self.state, device)
        if "window_values" in self.state:
            rows.widen([member for member in everyone if member.state], self.state, _width(everyone))

    def begin(self, members: Members) -> None:
        """Take the oldest row, and clear it for the parameters that have no gradient."""
        if stepping := {member.index for member in members if member.compressed and member.param.numel()}:
            everyone = self._all_members()
            for member in everyone:
                if member.state and member.index not in stepping:
                    rows.clear_row(member, self.state, self.state["step"] % member.options.m)
            self.state["step"] += 1

    def end(self, members: Members) -> None:
        if _in_window(members) and members[0].options.strategy == "global":
            self._index_versions = [(each, version(each)) for each in self._global_indices(self._all_members())]


def check_fits(device: torch.device, other_bytes: int, row_bytes: int, m: int, k_init: float) -> None:
    """Raise if a window of `m` rows of `row_bytes` cannot fit beside `other_bytes` of weights, gradients and errors."""
    total, needed = total_memory(device), m * row_bytes + _SOLVE_BYTES * m * m
    if total is None or other_bytes + needed <= total:
        return
    room = max(0, total - other_bytes)
    budget = room * _SUGGESTED_SHARE
    fitting_m = int((math.sqrt(row_bytes**2 + 4 * _SOLVE_BYTES * budget) - row_bytes) / (2 * _SOLVE_BYTES))
    fitting_density = k_init * (budget - _SOLVE_BYTES * m * m) / (m * row_bytes)
    remedies = [f"m={fitting_m} with k_init={k_init:g}"] if fitting_m else []
    if fitting_density >= 1e-3:  # below that, one entry per block sets the size
        remedies.append(f"m={m} with k_init={fitting_density:.2g}")
    remedy = f"{' or '.join(remedies)} would fit." if remedies else "No window fits: use nanoadam or ldadamw."
    raise OptionError(
        f"Sparse M-FAC's window needs {format_bytes(needed)} on {device}, which has {format_bytes(room)} "
        f"beside the weights, gradients and errors. {remedy}"
    )
