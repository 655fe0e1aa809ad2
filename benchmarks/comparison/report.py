"""The results as tables."""

import statistics
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from comparison.methods import METHODS
from comparison.quality import Outcome, Study
from comparison.recipe import PLANS
from comparison.records import Records
from comparison.tasks import TASKS

MIB = 2**20

# By task and method: with a tuned learning rate, and with only the name changed.
Quality = dict[str, dict[str, tuple[Outcome, Outcome | None]]]


def outcomes(studies: Sequence[Study], methods: Sequence[str], each: Callable[..., Iterable[Any]] = map) -> Quality:
    pairs = [(study, method) for study in studies for method in PLANS[study.task].methods if method in methods]
    found = each(lambda pair: (pair[0].tuned(pair[1]), pair[0].renamed(pair[1])), pairs)
    quality: Quality = {study.task: {} for study in studies}
    for (study, method), (tuned, renamed) in zip(pairs, found, strict=True):
        quality[study.task][method] = tuned, renamed
    return quality


def _table(header: list[str], rows: Iterable[list[str]]) -> str:
    lines = [f"| {' | '.join(row)} |" for row in (header, *rows)]
    return "\n".join([lines[0], "|---" * len(header) + "|", *lines[1:]])


def _score(task: str, outcome: Outcome | None) -> str:
    if outcome is None or None in outcome.tests:
        return "" if outcome is None else "diverged"
    mean, spread = statistics.mean(outcome.tests), (max(outcome.tests) - min(outcome.tests)) / 2
    return f"{100 * mean:.1f} ± {100 * spread:.1f}" if TASKS[task].higher_is_better else f"{mean:.3f} ± {spread:.3f}"


def _quality_table(task: str, methods: dict[str, tuple[Outcome, Outcome | None]]) -> str:
    shared = next(tuned.trial.shared_lr for tuned, _ in methods.values())
    plain = next((f", at {renamed.trial.lr:g}" for _, renamed in methods.values() if renamed), "")
    header = [TASKS[task].title, "Tuned", f"Learning rate (dense: {shared:g})", f"Only the name changed{plain}"]
    rows = (
        [
            METHODS[name].label,
            _score(task, tuned),
            f"{tuned.trial.lr:g}" + ("" if tuned.bracketed else ", at the search's edge"),
            _score(task, renamed),
        ]
        for name, (tuned, renamed) in methods.items()
    )
    return _table(header, rows)


def tables(quality: Quality, records: Records) -> Iterator[str]:
    yield from (_quality_table(task, methods) for task, methods in quality.items() if methods)
    rows = [
        [
            method.label,
            *(f"{cost[key] / MIB:,.0f}" for key in ("state_bytes", "peak_bytes")),
            f"{cost['time_over_adamw']:.2f}",
        ]
        for name, method in METHODS.items()
        if (cost := records.find(kind="cost", method=name))
    ]
    if rows:
        yield _table(["Method", "State, MiB", "Peak, MiB", "Training step, over AdamW's"], rows)
