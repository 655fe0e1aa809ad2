"""The results as tables."""

import statistics
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from comparison.methods import METHODS
from comparison.quality import Outcome, Study
from comparison.recipe import NAMED_TASKS, NAMES, PLANS
from comparison.records import Records
from comparison.tasks import TASKS
from comparison.translation import Translation

MIB = 2**20

# By task and method: with a tuned learning rate, and with AdamW's.
Quality = dict[str, dict[str, tuple[Outcome, Outcome | None]]]


def outcomes(studies: Sequence[Study], methods: Sequence[str], each: Callable[..., Iterable[Any]] = map) -> Quality:
    pairs = [(study, method) for study in studies for method in PLANS[study.task].methods if method in methods]
    found = each(lambda pair: (pair[0].tuned(pair[1]), pair[0].renamed(pair[1])), pairs)
    quality: Quality = {study.task: {} for study in studies}
    for study in studies:
        for method in filter(methods.__contains__, PLANS[study.task].untrained):
            quality[study.task][f"untrained {method}"] = study.untrained(method), None
    for (study, method), (tuned, renamed) in zip(pairs, found, strict=True):
        quality[study.task][method] = tuned, renamed
    return quality


def _table(header: list[str], rows: Iterable[list[str]]) -> str:
    lines = [f"| {' | '.join(row)} |" for row in (header, *rows)]
    return "\n".join([lines[0], "|---" * len(header) + "|", *lines[1:]])


def _mean(values: list[Any], digits: int = 3) -> str:
    """Return the mean over seeds, and half the range."""
    if None in values:
        return "diverged"
    spread = f" ± {(max(values) - min(values)) / 2:.{digits}f}" if len(values) > 1 else ""
    return f"{statistics.mean(values):.{digits}f}{spread}"


def _score(task: str, outcome: Outcome | None) -> str:
    if outcome is None:
        return ""
    if TASKS[task].higher_is_better:
        return _mean([test and 100 * test for test in outcome.tests], 1)
    return _mean(outcome.tests)


def _rate(outcome: Outcome) -> str:
    return f"{outcome.trial.lr:g}" + ("" if outcome.bracketed else ", at the search's edge")


def _quality_table(task: str, methods: dict[str, tuple[Outcome, Outcome | None]]) -> str:
    shared = next(
        (f" (dense: {tuned.trial.shared_lr:g})" for tuned, _ in methods.values() if tuned.trial.shared_lr), ""
    )
    plain = next((f", {renamed.trial.lr:g}" for _, renamed in methods.values() if renamed), "")
    header = [TASKS[task].title, "Tuned", f"Its learning rate{shared}", f"At AdamW's rate{plain}"]
    rows = [
        [METHODS[name].label, _score(task, tuned), _rate(tuned), _score(task, renamed)]
        for name, (tuned, renamed) in methods.items()
    ]
    if all(renamed and renamed.trial == tuned.trial and tuned.bracketed for tuned, renamed in methods.values()):
        return _table([header[0], header[-1]], ([row[0], row[-1]] for row in rows))
    return _table(header, rows)


def _translation_table(task: str, methods: dict[str, tuple[Outcome, Outcome | None]]) -> str:
    def row(outcome: Outcome, rate: str) -> list[str]:
        method = METHODS[outcome.trial.method]
        label = method.label if outcome.trial.lr else "Untrained" + ", in NF4" * method.load_in_4bit
        chrf, english = ([each.others and each.others[name] for each in outcome.scores] for name in ("chrf", "english"))
        return [label, rate if outcome.trial.lr else "", _score(task, outcome), _mean(chrf, 1), _mean(english)]

    rows = []
    for tuned, renamed in methods.values():
        rows.append(row(tuned, _rate(tuned)))
        if renamed and renamed.trial != tuned.trial:
            rows.append(row(renamed, f"{_rate(renamed)}, AdamW's"))
    return _table([TASKS[task].title, "Learning rate", "Loss", "chrF of its answers", "Loss on English"], rows)


def names_table(studies: Sequence[Study], methods: Sequence[str], each: Callable[..., Iterable[Any]] = map) -> str:
    """Run each name with no options, and return the table, or nothing if the studies have no such task."""
    studies = [study for study in studies if study.task in NAMED_TASKS]

    def row(name: str) -> list[str]:
        found = {study.task: study.by_name(NAMES[name]) for study in studies}
        rates = dict.fromkeys(map(_rate, found.values()))
        return [f"`{name}`", ", ".join(rates), *(_score(task, outcome) for task, outcome in found.items())]

    rows = list(each(row, [name for name, method in NAMES.items() if studies and method in methods]))
    return _table(["Name", "Learning rate", *(TASKS[study.task].title for study in studies)], rows) if rows else ""


def tables(quality: Quality, records: Records) -> Iterator[str]:
    for task, methods in quality.items():
        if methods:
            yield (_translation_table if isinstance(TASKS[task], Translation) else _quality_table)(task, methods)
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
