"""Loss against the learning rate, the density, peak memory and time."""

import math
import statistics
from pathlib import Path
from typing import Any

from comparison import costs
from comparison.methods import METHODS
from comparison.recipe import DENSITIES, SWEPT_METHODS, SWEPT_TASKS
from comparison.records import Records
from comparison.report import MIB, Quality
from comparison.tasks import TASKS

_COLOURS = {True: "#c2500a", False: "#1f5f9f"}  # ours and the peers'
_LINES = {"adamw": ("#555555", "^"), "column_adafactor": (_COLOURS[True], "o"), "lora_equal": (_COLOURS[False], "s")}
_VARIANTS = ("_linear", "_20", "_50", "_int8")  # endings of the methods that would crowd a plot of costs
_LABEL_SIDES = [
    ((7, 0), "left", "center"),
    ((-7, 0), "right", "center"),
    ((0, 7), "center", "bottom"),
    ((0, -7), "center", "top"),
]


_AXES = {
    "memory": ("peak_bytes", MIB, "Peak memory, MiB"),
    "time": ("time_over_adamw", 1, "Time of a training step, over fused AdamW's"),
}


def _figure(panels: int = 1) -> tuple[Any, Any]:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(max(7.5, 4.2 * panels), 4.4), dpi=110, layout="constrained")
    return figure, figure.subplots(1, panels, squeeze=False)[0]


def draw(quality: Quality, records: Records, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    _against_costs(quality, records, folder)
    if costs.ESTIMATED_TASK in quality:
        _headline(quality[costs.ESTIMATED_TASK], records, folder)
    tasks = [task for task in SWEPT_TASKS if task in quality]
    for name, panel in (("rate", _against_rate), ("density", _against_density)):
        figure, panels = _figure(len(tasks))
        for task, axes in zip(tasks, panels, strict=True):
            panel(axes, quality[task])
            axes.set_title(TASKS[task].title.removesuffix(": loss"), size=10)
            axes.grid(alpha=0.25)
            axes.legend()
        figure.savefig(folder / f"loss-{name}.png")


def _headline(methods: dict[str, Any], records: Records, folder: Path) -> None:
    """Ours have AdamW's learning rate, and the peers their own best."""
    (figure, [axes]), points = _figure(), {}
    for name in filter(methods.__contains__, costs.ESTIMATED):
        (tuned, renamed), is_ours = methods[name], METHODS[name].is_ours
        peak = records.find(kind="estimate", method=name)["peak_bytes"] / MIB
        points[name] = peak, statistics.mean((renamed if is_ours else tuned).tests)
        axes.plot(*points[name], "o" if is_ours else "s", color=_COLOURS[is_ours])
    axes.margins(0.15)
    axes.set(xlabel="Estimated peak memory, MiB", ylabel="Test loss, mean of two seeds")
    axes.set_xlim(left=0)
    axes.set_title("SmolLM2-135M-Instruct learns to translate. Circles are ours; lower left is better", size=10)
    axes.grid(alpha=0.25)
    _label_points(axes, points)
    figure.savefig(folder / "loss-headline.png")


def _against_rate(axes: Any, methods: dict[str, Any]) -> None:
    best = []
    for name in filter(methods.__contains__, SWEPT_METHODS):
        losses = {rate: -merit for rate, merit in sorted(methods[name][0].searched.items()) if math.isfinite(merit)}
        axes.plot(
            list(losses),
            list(losses.values()),
            color=_LINES[name][0],
            marker=_LINES[name][1],
            label=METHODS[name].label,
        )
        best.append(min(losses.values()))
    axes.set(xscale="log", xlabel="Learning rate", ylabel="Validation loss", ylim=(min(best) - 0.05, max(best) + 0.9))


def _against_density(axes: Any, methods: dict[str, Any]) -> None:
    losses = {name: statistics.mean(tuned.tests) for name, (tuned, _) in methods.items() if None not in tuned.tests}
    curve = {density: losses[name] for density, name in DENSITIES.items() if name in losses}
    axes.plot(list(curve), list(curve.values()), "o-", color=_COLOURS[True], label="ColumnAdafactor")
    for name in filter(losses.__contains__, ("adamw", "lora_equal")):
        axes.axhline(losses[name], linestyle="--", color=_LINES[name][0], label=METHODS[name].label)
    axes.set(xscale="log", xlabel="Density", ylabel="Test loss, each at its best learning rate")
    axes.set_xticks(list(DENSITIES), list(map(str, DENSITIES)))
    axes.minorticks_off()


def _against_costs(quality: Quality, records: Records, folder: Path) -> None:
    """Both axes of each plot are from the same runs."""
    outcomes = {name: tuned for name, (tuned, _) in quality[costs.TASK].items() if not name.endswith(_VARIANTS)}
    losses = {name: tuned.tests for name, tuned in outcomes.items() if None not in tuned.tests}
    for name, (key, unit, label) in _AXES.items():
        (figure, [axes]), points = _figure(), {}
        for method, tests in losses.items():
            across, mean = points[method] = records.find(kind="cost", method=method)[key] / unit, statistics.mean(tests)
            spread, is_ours = [[mean - min(tests)], [max(tests) - mean]], METHODS[method].is_ours
            axes.errorbar(across, mean, spread, fmt="o" if is_ours else "s", color=_COLOURS[is_ours])
        axes.margins(0.25, 0.15)
        axes.set(xlabel=label, ylabel="Test loss (bars: range over seeds)")
        axes.set_title("Fine-tuning distilgpt2 on German, on a CPU. Circles are ours; lower left is better", size=10)
        axes.grid(alpha=0.25)
        _label_points(axes, points)
        figure.savefig(folder / f"loss-{name}.png")


def _label_points(axes: Any, points: dict[str, tuple[float, float]]) -> None:
    """Each label goes on the first side of its point where it covers nothing."""
    axes.figure.draw_without_rendering()
    taken, centres = [], axes.transData.transform(list(points.values()))
    for name, point in sorted(points.items(), key=lambda item: item[1], reverse=True):
        style = {"fontsize": 9, "color": _COLOURS[METHODS[name].is_ours]}
        label = axes.annotate(METHODS[name].label.replace("`", ""), point, (0, 0), textcoords="offset points", **style)
        for offset, across, down in _LABEL_SIDES:
            label.set(position=offset, ha=across, va=down)
            box = label.get_window_extent().padded(2)
            if not box.count_overlaps(taken) and not box.padded(5).count_contains(centres):
                break
        taken.append(box)
