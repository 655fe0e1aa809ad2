"""Training whole what has never been trained. A few columns suit only weights that were trained before."""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from memopt_core.base.record import records_in
from memopt_core.base.untrained import Untrained, untrained_weights
from memopt_core.engine.roles import token_tables
from memopt_core.gradients.columns import Columns, ColumnsAndRows
from memopt_core.gradients.selection import SelectedGradient
from memopt_core.kernels.interface import compute_dtype
from memopt_core.kernels.noise import MOMENT_STREAM
from memopt_core.kernels.reference.columns import add_to_columns, selected_columns
from memopt_core.kernels.reference.rounding import bounded
from memopt_core.optimizers.columns.layout import NEW, New, axis_of, has_chosen_columns, new_parts
from memopt_core.optimizers.columns.selection import count_of, rows_of
from memopt_core.options import OptionError
from memopt_core.state import Buffer, Declaration, Scalar
from memopt_core.state.checkpoint import CheckpointError
from memopt_core.state.member import Member, Members, Part


def check_new_tokens(tokens: Any, tables: set[Tensor]) -> None:
    if tokens and tokens[-1] >= (size := min(map(len, tables), default=0)):
        raise OptionError(f"new_tokens names token {tokens[-1]}, but the model's input embeddings have {size}.")


class NewWeights(Part):
    """Finds the tensors, columns and rows that have never been trained, and notes them in the groups."""

    def attach(self, model: nn.Module) -> None:
        members = [member for member in self.owner.members() if not has_chosen_columns(member)]
        for member in members:
            member.group.setdefault(NEW, [None] * len(member.group["params"]))
        if not (undecided := [member for member in members if member.group[NEW][member.place] is None]):
            return
        found = untrained_weights(model, {member.param for member in undecided if member.role != "delta"})
        tokens = self.owner.defaults["new_tokens"]
        check_new_tokens(tokens, tables := token_tables(model) if tokens else set())
        records = records_in(model)  # over a quantised base, tables train as a whole only if the user says so
        has_overlays = any(member.role == "delta" for member in self.owner.members())
        kept = {
            param
            for name, param in model.named_parameters(remove_duplicate=False)
            if (record := records.get(name)) and record.base and not record.choice
            if record.rows or (has_overlays and param in tables)  # a table that was cut or edited records no rows
        }
        for member in undecided:
            columns, rows, is_whole = found.get(member.param, Untrained([], []))
            rows = sorted({*rows, *(tokens if member.param in tables else ())})
            layers = getattr(member.options, "layers", "all")
            only_rows = layers == "linear" and member.role in ("embedding", "vocabulary_head")
            only_rows = bool(rows) and (only_rows or (layers is None and member.param in kept))
            is_whole |= bool(rows) and (member.param.dim() != 2 or axis_of(member) != 1)
            member.group[NEW][member.place] = is_whole or (
                bool(columns or rows) and tuple(New(columns, rows, only_rows))
            )

    def check_loaded(self, members: Members) -> None:
        for member in members:
            if member.shard is not None and new_parts(member).rows and "row_updates" in member.state:
                raise CheckpointError(
                    f"This run trains the new rows of {member.label} apart, which FSDP2 cannot. Resume it unsharded."
                )


def declare_rows(member: Member[Any]) -> Declaration:
    if not (rows := rows_of(member)):
        return {}
    moment = Buffer((len(rows), member.param.shape[1]), compute_dtype(member.param.dtype))
    return {"row_exp_avg": moment, "row_exp_avg_sq": moment, "row_updates": Scalar()}


def update_rows(
    member: Member[Any],
    grad: SelectedGradient[Columns],
    passes: int = 1,
    loss_scale: float = 1.0,
    norms: Tensor | None = None,
) -> SelectedGradient[Columns] | None:
    """Update the new rows by AdamW, if there are any. Return the columns' gradient, unless no column trains.

    With several `passes` in a step, each moves them as StreamAdafactor's do. `norms` then takes in their norm.
    """
    if not isinstance(selection := grad.selection, ColumnsAndRows):
        return grad
    state, options, rows, count = member.state, member.options, selection.rows.layout, selection.layout.count
    first, second = state["row_exp_avg"], state["row_exp_avg_sq"]
    values = (grad.values[count:] if grad.is_compact else selected_columns(grad.values, rows)).view_as(first).to(first)
    norm = torch.linalg.vector_norm(values)
    if norms is not None:
        norms.copy_(norms.hypot(norm))
    values = bounded(values / loss_scale)
    is_usable = norm.isfinite() if norms is not None else torch.ones_like(norm, dtype=torch.bool)
    state["row_updates"] += 1
    (beta1, beta2), t = (beta ** (1 / passes) for beta in options.betas), state["row_updates"]
    first.copy_(first.lerp(values, 1 - beta1).where(is_usable, first))
    second.copy_(second.lerp(values * values, 1 - beta2).where(is_usable, second))
    update = first / (1 - beta1**t) / ((second / (1 - beta2**t)).sqrt() + options.eps) * is_usable
    decay, key = 1 - options.lr * options.weight_decay / passes, member.noise_key ^ MOMENT_STREAM ^ t
    with member.flat_weights() as weights:
        add_to_columns(weights, rows, update, options.lr / math.sqrt(passes), decay, key)
    return replace(grad, values=grad.values[:count] if grad.is_compact else grad.values) if count_of(member) else None
