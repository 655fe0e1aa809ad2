"""Sparse M-FAC's options, state and update."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from memopt_core.engine.method import Parts
from memopt_core.engine.optimizer import MemoptOptimizer
from memopt_core.engine.roles import is_new_or_small
from memopt_core.kernels.interface import compute_dtype
from memopt_core.kernels.layout import MAX_BLOCK_SIZE
from memopt_core.kernels.noise import ERROR_STREAM
from memopt_core.optimizers.sparse_mfac import rows
from memopt_core.optimizers.sparse_mfac.shared import SharedWindow, value_dtype
from memopt_core.options import KernelOptions, option
from memopt_core.state import Buffer, Declaration, flat
from memopt_core.state.member import Member, Role
from memopt_core.stats.feedback import ErrorFeedback, Pieces, adam_updates
from memopt_core.stats.norms import pieces


@dataclass(frozen=True)
class SparseMFACOptions(KernelOptions):
    lr: float = option(1e-4, "Learning rate; about `0.1 / m` for fine-tuning", at_least=0)
    damp: float = option(1e-6, "Added to the diagonal of the Fisher estimate", above=0, per_group=False)
    m: int = option(1024, "Gradients in the window", at_least=1, per_group=False, fixed=True)
    k_init: float = option(
        0.01, "Density of each gradient in the window", above=0, at_most=1, per_group=False, fixed=True
    )
    block_size: int = option(
        4096, "Entries in each block of the selection", at_least=1, at_most=MAX_BLOCK_SIZE, per_group=False, fixed=True
    )
    use_bf16: bool = option(False, "Hold the window's values and the error in bf16", per_group=False, fixed=True)
    strategy: Literal["block", "global"] = option(
        "block", "Select within each block, or over all parameters", per_group=False, fixed=True
    )

    def sharding_obstacle(self) -> str | None:
        return "strategy='global' ranks all weights together; use 'block'" if self.strategy == "global" else None


# Float64 cannot see a `damp` below about this share of a diagonal entry, and the system could turn singular.
_LEAST_RELATIVE_DAMP = 1e-13

MFACMember = Member[SparseMFACOptions]


def _coefficients(gram: Tensor, row: int, options: SparseMFACOptions) -> Tensor:
    """Solve for `(damp·I + G·Gᵀ/m)⁻¹·eᵢ`. Rows that are still zero would get zero, and are left out."""
    system = gram / options.m
    system.diagonal().add_((system.diagonal() * _LEAST_RELATIVE_DAMP).clamp(min=options.damp))
    unit = (torch.arange(len(gram), device=gram.device) == row).double()
    solution: Tensor = torch.linalg.solve_ex(system, unit).result
    return solution


class _ErrorStats(ErrorFeedback):
    def errors(self, member: MFACMember) -> Iterable[Tensor]:
        return pieces(member.state["error"])

    def updates(self, members: Sequence[MFACMember]) -> Pieces:
        """Recompute one parameter's update at a time, which is small beside the window."""
        yield from adam_updates([member for member in members if not member.compressed])
        if not (members := [member for member in members if member.compressed]):
            return
        shared, options = self.owner.param_groups[0]["shared"], members[0].options
        steps = shared["step"]
        coefficients = _coefficients(shared["gram"][:steps, :steps], (steps - 1) % options.m, options)
        for member in members:
            update = member.weights.new_zeros(member.weights.numel(), dtype=compute_dtype(member.param.dtype))
            factors = (coefficients * member.options.lr).to(update.device)
            member.kernels.add_combination(update, rows.window_of(member, shared), 0, factors, 1.0, 0)
            yield member, [update]


class SparseMFAC(MemoptOptimizer[SparseMFACOptions]):
    """M-FAC: preconditions the gradient with a window of the last `m` sparsified gradients.

    The window takes `m · k_init · 6` bytes per weight (4 with `use_bf16`): 61 at the defaults.

    Args:
        params: Parameters, `(name, parameter)` pairs or groups.
        lr: The learning rate.
        **options: Any of the method's options, which `memopt list` and its page describe.
    """

    method = "sparse_mfac"
    schema = SparseMFACOptions
    parts = Parts(others=(SharedWindow, _ErrorStats))
    group_switch = "sparse"

    def compresses(self, param: Tensor, name: str, role: Role, options: SparseMFACOptions) -> bool:
        return not is_new_or_small(role)

    def declare(self, member: MFACMember) -> Declaration:
        m, layout, dtype = member.options.m, rows.layout_of(member), value_dtype(member)
        declaration: Declaration = {"error": Buffer(tuple(member.weights.shape), dtype)}
        if member.options.strategy == "global":
            return declaration | {"window_starts": Buffer((m, layout.blocks + 1), torch.int64)}
        slots = (m * layout.count,)
        offsets = Buffer(slots, torch.int16, lambda: rows.is_valid(rows.window_of(member, {})))
        return declaration | {"window_values": Buffer(slots, dtype), "window_offsets": offsets}

    def update(self, bucket: Sequence[MFACMember]) -> None:
        for member in bucket:
            error = member.state["error"].view(-1)
            member.kernels.add_rounded(error, flat(member.grad), member.noise_key ^ ERROR_STREAM)

    def finish(self, members: Sequence[MFACMember]) -> None:
        options, shared = members[0].options, self.part(SharedWindow).state
        row, used = (shared["step"] - 1) % options.m, min(shared["step"], options.m)
        (rows.move_globally if options.strategy == "global" else rows.move_by_blocks)(members, shared, row)

        gram = shared["gram"][:used, :used]
        partial_products = {member.shard: gram.new_zeros(used) for member in members}
        for member in members:
            if member.weights.numel():
                own = member.kernels.window_products(rows.window_of(member, shared), row, used)
                partial_products[member.shard] += own.to(gram.device)
        products = torch.stack(
            [own if shard is None else shard.summed(own) for shard, own in partial_products.items()]
        ).sum(0)
        gram[row], gram[:, row] = products, products
        coefficients = _coefficients(gram, row, options)

        for member in members:
            window, factors = rows.window_of(member, shared), coefficients * -member.options.lr
            with member.flat_weights() as weights:
                factors = factors.to(weights.device)
                member.kernels.add_combination(weights, window, 0, factors, member.decay, member.noise_key)
