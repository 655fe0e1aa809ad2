"""NanoAdam's metrics: its selection and, with `track_updates`, how far it steps and which weights it has reached."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from memopt_core.kernels.interface import MAX_AGE
from memopt_core.kernels.layout import CHUNK_ENTRIES
from memopt_core.state.member import Member
from memopt_core.stats.norms import corrected_moments, total_norm, total_norm_in_turn
from memopt_core.stats.recording import Observer, Record


def _moments(members: Sequence[Member[Any]]) -> Iterator[tuple[Tensor, Tensor]]:
    for member in members:
        elapsed = member.state["step"] - member.state["selected_at"] + 1
        ages = ((piece.int() & MAX_AGE) + elapsed for piece in member.state["ages"].split(CHUNK_ENTRIES))
        yield from corrected_moments(member, ages)


def _record_updates(members: Sequence[Member[Any]], record: Record) -> None:
    # A plain mean of the rates would be that of the entries that never had a gradient: lr / eps.
    update = total_norm_in_turn(moment * rate for moment, rate in _moments(members))
    record.add_share("effective_lr", update, total_norm_in_turn(moment for moment, _ in _moments(members)))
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
