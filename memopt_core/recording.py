"""Figures recorded on every `log_every`-th step."""

import time
from collections import defaultdict
from collections.abc import Iterable

import torch
from torch import Tensor

Figure = Tensor | float


class Record:
    """One step's figures. They stay on their devices until someone reads them."""

    is_optimizer_state = False

    def __init__(self, devices: Iterable[torch.device]) -> None:
        self._gpus = [device for device in set(devices) if device.type == "cuda"]
        self._values: dict[str, float] = {}
        self._terms: defaultdict[str, list[tuple[Figure, Figure]]] = defaultdict(list)
        self._norms: defaultdict[str, list[Figure]] = defaultdict(list)
        self.reported = False
        self._started = self._now()

    def _now(self) -> list[torch.Event] | float:
        if not self._gpus:
            return time.perf_counter()
        return [torch.cuda.current_stream(gpu).record_event(torch.cuda.Event(True)) for gpu in self._gpus]

    def set(self, name: str, value: float) -> None:
        self._values[name] = float(value)

    def add_share(self, name: str, part: Figure, whole: Figure) -> None:
        """The figure is the sum of all parts over the sum of all wholes."""
        self._terms[name].append((part, whole))

    def add_total(self, name: str, term: Figure) -> None:
        """The figure is the sum of all terms."""
        self.add_share(name, term, 0.0 if name in self._terms else 1.0)

    def add_norm(self, name: str, norm: Figure) -> None:
        """The figure is the norm of all these norms."""
        self._norms[name].append(norm)

    def finish(self) -> None:
        self._finished = self._now()
        if self._gpus:
            self.set("peak_device_bytes", max(map(torch.cuda.max_memory_allocated, self._gpus)))

    def _seconds(self) -> float:
        if isinstance(self._started, float) or isinstance(self._finished, float):
            return self._finished - self._started  # type: ignore[operator]
        for event in self._finished:
            event.synchronize()
        return max(start.elapsed_time(end) for start, end in zip(self._started, self._finished, strict=True)) / 1e3

    def read(self) -> dict[str, float]:
        figures = self._values | {"step_seconds": self._seconds()}
        for name, terms in self._terms.items():
            part, whole = (sum(map(float, column)) for column in zip(*terms, strict=True))
            figures[name] = part / whole if whole else 0.0
        for name, norms in self._norms.items():
            figures[name] = sum(float(norm) ** 2 for norm in norms) ** 0.5
        return figures
