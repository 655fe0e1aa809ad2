"""Metrics that are recorded on every `log_every`-th step, and the memory of devices."""

import os
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from memopt_core.options import OptionError
from memopt_core.state import state_bytes, unwrap
from memopt_core.state.member import Members, Part

_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")
PREFIX = "memopt/"  # of the figures' names in a framework's logs

Figure = Tensor | float


def total_memory(device: torch.device) -> int | None:
    if device.type == "cuda":
        return int(torch.cuda.get_device_properties(device).total_memory)
    if device.type != "cpu" or not hasattr(os, "sysconf"):
        return None
    physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    limit = _CONTAINER_LIMIT.read_text().strip() if _CONTAINER_LIMIT.exists() else ""
    return min(physical, int(limit)) if limit.isdigit() else physical


def peak_memory(device: torch.device) -> int | None:
    """Return the most bytes that this process has held so far: allocated on a GPU, or resident on a CPU."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    if device.type != "cpu" or sys.platform == "win32":
        return None
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def format_bytes(count: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if count < 1024:
            return f"{count:.0f} B" if unit == "B" else f"{count:.1f} {unit}"
        count /= 1024
    return f"{count:.1f} TiB"


class Record:
    """One step's metrics. They stay on their devices until someone reads them."""

    is_optimizer_state = False

    def __init__(self, devices: Iterable[torch.device]) -> None:
        self._devices = set(devices)
        self._gpus = [device for device in self._devices if device.type == "cuda"]
        self._values: dict[str, Figure] = {}
        self._terms: defaultdict[str, list[tuple[Figure, Figure]]] = defaultdict(list)
        self._started = self._now()

    def _now(self) -> list[torch.Event] | float:
        if not self._gpus:
            return time.perf_counter()
        return [torch.cuda.current_stream(gpu).record_event(torch.cuda.Event(True)) for gpu in self._gpus]

    def set(self, name: str, value: Figure) -> None:
        self._values[name] = value

    def add_share(self, name: str, part: Figure, whole: Figure) -> None:
        """Add to a ratio, which is read as the sum of all parts over the sum of all wholes."""
        self._terms[name].append((part, whole))

    def finish(self, step: int) -> None:
        """Stop the clock, so that measuring the other metrics is no part of the step's time."""
        self._finished = self._now()
        self.set("step", step)
        if peak := max(filter(None, map(peak_memory, self._gpus or self._devices)), default=None):
            self.set("peak_device_bytes", peak)

    def _seconds(self) -> float:
        if isinstance(self._started, float) or isinstance(self._finished, float):
            return self._finished - self._started  # type: ignore[operator]
        for event in self._finished:
            event.synchronize()
        return max(start.elapsed_time(end) for start, end in zip(self._started, self._finished, strict=True)) / 1e3

    def read(self) -> dict[str, float]:
        figures = {name: float(value) for name, value in self._values.items()} | {"step_seconds": self._seconds()}
        for name, terms in self._terms.items():
            part, whole = (sum(map(float, column)) for column in zip(*terms, strict=True))
            figures[name] = part / whole if whole else 0.0
        return figures


class Observer(Part):
    def measure(self, members: Members, record: Record) -> None:
        """Add metrics to `record`, just after a recorded step. It must not change the state."""
        raise NotImplementedError


class Reporting:
    """A mix-in for an optimizer that keeps records."""

    latest_record: Record | None = None

    def stats(self) -> dict[str, float]:
        """Return the metrics of the latest `log_every`-th step, or an empty dict before the first."""
        record = self.latest_record
        return {} if record is None else record.read() | {"state_bytes": float(state_bytes(self))}


def on_new_stats(optimizer: Any, log: Callable[[dict[str, float]], None], prefix: str = PREFIX) -> RemovableHandle:
    """Call `log` after each step that made a record, with `stats()` under prefixed names."""
    optimizer = unwrap(optimizer)
    if not isinstance(optimizer, Reporting):
        raise OptionError(f"{type(optimizer).__name__} is not one of memopt's optimizers, and has no stats().")
    seen = optimizer.latest_record

    def after_step(stepped: Any, *_: Any) -> None:
        nonlocal seen
        if stepped.latest_record is not seen:
            seen = stepped.latest_record
            log({prefix + name: value for name, value in stepped.stats().items()})

    handle: RemovableHandle = optimizer.register_step_post_hook(after_step)  # type: ignore[attr-defined]
    return handle
