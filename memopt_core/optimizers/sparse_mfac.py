"""Sparse M-FAC: full-matrix preconditioning from a window of sparsified gradients.

Modoranu and others, "Error Feedback Can Accurately Compress Preconditioners".
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from memopt_core import checkpoint
from memopt_core.feedback import FeedbackOptimizer
from memopt_core.grouping import Group
from memopt_core.kernels.interface import compute_dtype
from memopt_core.kernels.layout import MAX_BLOCK_SIZE, selected_count
from memopt_core.kernels.noise import ERROR_STREAM
from memopt_core.member import Member
from memopt_core.mfac import windows
from memopt_core.mfac.capacity import check_fits
from memopt_core.mfac.global_selection import MAX_ENTRIES
from memopt_core.norms import pieces
from memopt_core.options import KernelOptions, OptionError, option
from memopt_core.state import Buffer, Declaration, State, allocate, declared_bytes, flat, write_back

# Float64 cannot see a `damp` below about this share of a diagonal entry, and the system could turn singular.
_LEAST_RELATIVE_DAMP = 1e-13


@dataclass(frozen=True)
class SparseMFACOptions(KernelOptions):
    damp: float = option(1e-6, "Added to the diagonal of the Fisher estimate", above=0, per_group=False)
    m: int = option(1024, "Gradients in the window", at_least=1, per_group=False)
    k_init: float = option(0.01, "Density of each gradient in the window", above=0, at_most=1, per_group=False)
    block_size: int = option(
        4096, "Entries in each block of the selection", at_least=1, at_most=MAX_BLOCK_SIZE, per_group=False
    )
    use_bf16: bool = option(False, "Hold the window's values and the error in bf16", per_group=False)
    strategy: Literal["block", "global"] = option(
        "block", "Select within each block, or over all parameters", per_group=False
    )


MFACMember = Member[SparseMFACOptions]


def _value_dtype(member: MFACMember) -> torch.dtype:
    return torch.bfloat16 if member.options.use_bf16 else compute_dtype(member.param.dtype)


def _declare_window(shape: tuple[int, ...], dtype: torch.dtype) -> Declaration:
    return {"window_values": Buffer(shape, dtype), "window_offsets": Buffer(shape, torch.int16)}


def _coefficients(gram: Tensor, row: int, options: SparseMFACOptions) -> Tensor:
    """`(damp·I + G·Gᵀ/m)⁻¹·eᵢ`. Rows that are still zero would get zero, and are left out."""
    system = gram / options.m
    system.diagonal().add_((system.diagonal() * _LEAST_RELATIVE_DAMP).clamp(min=options.damp))
    unit = (torch.arange(len(gram), device=gram.device) == row).double()
    solution: Tensor = torch.linalg.solve_ex(system, unit).result
    return solution


class SparseMFAC(FeedbackOptimizer[SparseMFACOptions]):
    """Its window takes `m · k_init · 6` bytes per weight (4 with `use_bf16`): 61 at the defaults."""

    method = "sparse_mfac"
    schema = SparseMFACOptions

    def _trainable(self) -> list[MFACMember]:
        return [member for member in self.members() if member.param.requires_grad or member.state]

    def _declare(self, member: MFACMember) -> Declaration:
        m, layout = member.options.m, windows.layout_of(member)
        error = {"error": Buffer(tuple(member.weights.shape), _value_dtype(member))}
        if member.options.strategy == "global":
            return error | {"window_starts": Buffer((m, layout.blocks + 1), torch.int64)}
        return error | _declare_window((m * layout.count,), _value_dtype(member))

    def _declare_shared(self, members: Sequence[MFACMember], width: int | None = None) -> Declaration:
        options = members[0].options
        gram = {"gram": Buffer((options.m, options.m), torch.float64)}
        if options.strategy == "block":
            return gram
        width = width or selected_count(sum(member.weights.numel() for member in members), options.k_init)
        return gram | _declare_window((options.m, width), _value_dtype(members[0]))

    def _declared_shared_bytes(self, members: Sequence[MFACMember]) -> int:
        return declared_bytes(self._declare_shared(members)) if members else 0

    def _check_window(self) -> None:
        members = self._trainable()
        if members and members[0].options.strategy == "global":
            kinds = {(member.param.device, _value_dtype(member)) for member in members}
            padded = sum(windows.layout_of(member).blocks * member.options.block_size for member in members)
            if len(kinds) > 1 or padded > MAX_ENTRIES:
                raise OptionError(
                    "strategy='global' needs at most 2**32 weights, on one device and none or all in fp64. "
                    "Use strategy='block'."
                )
        for device in {member.param.device for member in members}:
            here = [member for member in members if member.param.device == device]
            other = sum(
                member.weights.numel() * (2 * member.param.itemsize + _value_dtype(member).itemsize) for member in here
            )
            row = sum(windows.layout_of(member).count * (_value_dtype(member).itemsize + 2) for member in here)
            check_fits(device, other, max(row, 1), here[0].options.m, here[0].options.k_init)

    def _admit(self, group: Group) -> None:
        super()._admit(group)
        self._check_window()

    def _check_loaded_together(self, members: Sequence[MFACMember]) -> None:
        shared = members[0].group.get("shared", {})
        width = shared["window_values"].shape[-1] if "window_values" in shared else None
        checkpoint.check_tensors("the window", shared, self._declare_shared(members, width))
        for member in members:
            if member.state and member.weights.numel() and not windows.is_valid(windows.window_of(member, shared)):
                raise checkpoint.CheckpointError(f"The checkpoint's window of {member.label} is damaged.")

    def sharding_obstacle(self, member: MFACMember) -> str | None:
        return (
            "strategy='global' ranks all weights together; use 'block'" if member.options.strategy == "global" else None
        )

    def _allocate(self, members: Sequence[MFACMember]) -> None:
        if not all(member.state for member in members):  # the model may have been moved or unfrozen
            self._check_window()
        super()._allocate(members)
        if members:
            self._shared_state(self._trainable())

    def _shared_state(self, members: Sequence[MFACMember]) -> State:
        """What belongs to no one parameter lives in the first group, where every checkpointer keeps it."""
        declaration, device = self._declare_shared(members), members[0].param.device
        first_group = self.param_groups[0]
        if "shared" not in first_group:
            first_group["shared"] = {"step": 0} | allocate(declaration, device)
        elif first_group["shared"]["gram"].device != device:
            first_group["shared"] = checkpoint.copied_to(first_group["shared"], device)
        shared: State = first_group["shared"]
        if "window_values" in shared:
            windows.widen([member for member in members if member.state], shared, declaration["window_values"].shape[1])
        return shared

    def _update(self, members: Sequence[MFACMember]) -> None:
        if not members:
            return
        everyone, options = self._trainable(), members[0].options
        shared = self.param_groups[0]["shared"]
        row, used = shared["step"] % options.m, min(shared["step"] + 1, options.m)
        shared["step"] += 1

        stepping = {member.index for member in members}
        for member in everyone:
            if member.state and member.index not in stepping:
                windows.clear_row(member, shared, row)
        for member in members:
            error = member.state["error"].view(-1)
            self._kernels(member).add_rounded(error, flat(member.grad), member.noise_key ^ ERROR_STREAM)
        move = windows.move_globally if options.strategy == "global" else windows.move_by_blocks
        move(members, shared, row, self._kernels)

        gram = shared["gram"][:used, :used]
        partial_products = {member.shard: gram.new_zeros(used) for member in members}
        for member in members:
            if member.weights.numel():
                own = self._kernels(member).window_products(windows.window_of(member, shared), row, used)
                partial_products[member.shard] += own.to(gram.device)
        products = torch.stack(
            [own if shard is None else shard.summed(own) for shard, own in partial_products.items()]
        ).sum(0)
        gram[row], gram[:, row] = products, products
        coefficients = _coefficients(gram, row, options)

        for member in members:
            weights, window = flat(member.weights), windows.window_of(member, shared)
            factors = (coefficients * -member.options.lr).to(weights.device)
            self._kernels(member).add_combination(weights, window, 0, factors, member.decay, member.noise_key)
            write_back(member.weights, weights)

    def _errors(self, member: MFACMember) -> Iterable[Tensor]:
        return pieces(member.state["error"])

    def _updates(self, members: Sequence[MFACMember]) -> Iterator[tuple[MFACMember, Iterable[Tensor]]]:
        """One parameter's update at a time, which is small beside the window."""
        if not members:
            return
        shared, options = self.param_groups[0]["shared"], members[0].options
        steps = shared["step"]
        coefficients = _coefficients(shared["gram"][:steps, :steps], (steps - 1) % options.m, options)
        for member in members:
            update = member.weights.new_zeros(member.weights.numel(), dtype=compute_dtype(member.param.dtype))
            factors = (coefficients * member.options.lr).to(update.device)
            self._kernels(member).add_combination(update, windows.window_of(member, shared), 0, factors, 1.0, 0)
            yield member, [update]
