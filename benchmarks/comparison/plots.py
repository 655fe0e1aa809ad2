"""Quality against peak memory, and against time. Both axes of each plot are from the same runs."""

import statistics
from pathlib import Path
from typing import Any

from comparison import costs
from comparison.methods import METHODS
from comparison.records import Records
from comparison.report import MIB, Quality

_COLOURS = {True: "#c2500a", False: "#1f5f9f"}  # ours and the peers'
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


def draw(quality: Quality, records: Records, folder: Path) -> None:
    from matplotlib.figure import Figure

    folder.mkdir(parents=True, exist_ok=True)
    losses = {name: tuned.tests for name, (tuned, _) in quality[costs.TASK].items() if None not in tuned.tests}
    for name, (key, unit, label) in _AXES.items():
        figure = Figure(figsize=(7.5, 4.4), dpi=110, layout="constrained")
        axes, points = figure.subplots(), {}
        for method, tests in losses.items():
            across, mean = points[method] = records.find(kind="cost", method=method)[key] / unit, statistics.mean(tests)
            spread, is_ours = [[mean - min(tests)], [max(tests) - mean]], METHODS[method].is_ours
            axes.errorbar(across, mean, spread, fmt="o" if is_ours else "s", color=_COLOURS[is_ours])
        axes.margins(0.15)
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
        label = axes.annotate(METHODS[name].label, point, (0, 0), textcoords="offset points", **style)
        for offset, across, down in _LABEL_SIDES:
            label.set(position=offset, ha=across, va=down)
            box = label.get_window_extent().padded(2)
            if not box.count_overlaps(taken) and not box.padded(5).count_contains(centres):
                break
        taken.append(box)
