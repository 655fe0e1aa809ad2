"""The results as tables and as a picture."""

import statistics
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from comparison import search
from comparison.methods import METHODS
from comparison.quality import Trial, search_merits

Results = dict[str, Any]

MIB = 2**20

_COLOURS = {True: "#c2500a", False: "#1f5f9f"}  # ours and the peers'
_SHOWN_POINTS = 15  # of accuracy, below the best
_LABEL_SIDES = [
    ((7, 0), "left", "center"),
    ((-7, 0), "right", "center"),
    ((0, 7), "center", "bottom"),
    ((0, -7), "center", "top"),
]


def _summary(task: str, trials: list[Trial]) -> dict[str, Any]:
    merits = search_merits(task, trials)
    best = search.best_rate(merits)
    scores = [trial["test"] for trial in trials if trial["lr"] == best]
    mean = None if None in scores else statistics.mean(scores)
    bracketed = not search.untried_neighbours(merits)
    return {"lr": best, "rates_tried": len(merits), "bracketed": bracketed, "seeds": len(scores), "test": mean}


def quality(results: Results) -> dict[str, dict[str, dict[str, Any]]]:
    return {
        task: {method: _summary(task, trials) for method, trials in methods.items() if trials}
        for task, methods in results["trials"].items()
    }


def _table(header: list[str], rows: Iterable[list[str]]) -> str:
    lines = [f"| {' | '.join(row)} |" for row in (header, *rows)]
    return "\n".join([lines[0], "|---" * len(header) + "|", *lines[1:]])


def _quality_cells(task: str, summary: dict[str, Any] | None) -> list[str]:
    if summary is None:
        return ["", ""]
    score = summary["test"]
    shown = "diverged" if score is None else f"{score:.1%}" if task == "banking77" else f"{score:.3f}"
    return [shown, f"{summary['lr']:g}" + ("" if summary["bracketed"] else ", at the search's edge")]


def quality_table(results: Results) -> str:
    summaries = quality(results)
    titles = {"banking77": "Banking77 accuracy", "wikitext2": "WikiText-2 loss"}
    header = ["Method"]
    for task, methods in summaries.items():
        seeds = " or ".join(map(str, sorted({summary["seeds"] for summary in methods.values()})))
        header += [f"{titles[task]} (seeds: {seeds})", "Rate"]
    rows = (
        [method.label, *(cell for task in summaries for cell in _quality_cells(task, summaries[task].get(name)))]
        for name, method in METHODS.items()
        if any(name in methods for methods in summaries.values())
    )
    return _table(header, rows)


def cost_table(results: Results, model: str) -> str:
    header = [f"On `{model}`", "State, MiB", "Peak, MiB", "Optimizer step", "Training step", "Share of bandwidth"]
    shown = slice(-1 if results["settings"]["device"] == "cpu" else None)  # there, a copy is no upper limit
    rows = (
        [
            METHODS[name].label,
            *(f"{cost[key] / MIB:,.0f}" for key in ("state_bytes", "peak_bytes")),
            *(f"{cost[key]:.2f}" for key in ("step_over_adamw", "training_step_over_adamw")),
            f"{cost['bandwidth_share']:.0%}",
        ][shown]
        for name in METHODS
        if (cost := results["costs"][model].get(name))
    )
    return _table(header[shown], rows)


def tables(results: Results) -> str:
    parts = [quality_table(results)] if results["trials"] else []
    return "\n\n".join(parts + [cost_table(results, model) for model in results["costs"]])


def plot(results: Results, path: Path) -> None:
    """Both axes are for the same model. A method that is far behind the rest is named in the caption instead."""
    from matplotlib.figure import Figure

    costs, scores = results["costs"]["minilm"], quality(results)["banking77"]
    points = {
        name: (costs[name]["peak_bytes"] / MIB, 100 * (summary["test"] or 0))
        for name, summary in scores.items()
        if name in costs
    }
    lowest_shown = max(accuracy for _, accuracy in points.values()) - _SHOWN_POINTS
    figure = Figure(figsize=(7.5, 4.4), dpi=120, layout="constrained")
    axes = figure.subplots()
    shown = {name: point for name, point in points.items() if point[1] >= lowest_shown}
    for is_ours, label, style in ((True, "memopt", "o"), (False, "Peers", "s")):
        group = [point for name, point in shown.items() if METHODS[name].is_ours == is_ours]
        axes.plot(
            [peak for peak, _ in group],
            [accuracy for _, accuracy in group],
            style,
            label=label,
            color=_COLOURS[is_ours],
        )
    axes.set_xlim(0, 1.2 * max(peak for peak, _ in shown.values()))
    axes.margins(y=0.15)
    behind = [
        f"{METHODS[name].label}, {accuracy:.0f}% at {peak:,.0f} MiB"
        for name, (peak, accuracy) in points.items()
        if name not in shown
    ]
    axes.set_xlabel("Peak memory, MiB" + (f"\nBelow the chart: {'; '.join(behind)}" if behind else ""))
    axes.set(ylabel="Test accuracy, %", title="Fine-tuning MiniLM on Banking77: up and to the left is better")
    axes.grid(alpha=0.25)
    axes.legend(loc="best")
    _label_points(axes, shown)
    figure.savefig(path)


def _label_points(axes: Any, points: dict[str, tuple[float, float]]) -> None:
    """Each label goes on the first side of its point where it covers nothing."""
    axes.figure.draw_without_rendering()
    taken, centres = [], axes.transData.transform(list(points.values()))
    for name, point in sorted(points.items(), key=lambda item: item[1], reverse=True):
        style = {"fontsize": 9, "color": _COLOURS[METHODS[name].is_ours]}
        label = axes.annotate(METHODS[name].label, point, (0, 0), textcoords="offset points", **style)
        for offset, across, down in _LABEL_SIDES:
            label.set(position=offset, ha=across, va=down)
            box = label.get_window_extent().padded(2)
            if not box.count_overlaps(taken) and not box.padded(5).count_contains(centres):
                break
        taken.append(box)
