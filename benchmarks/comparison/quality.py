"""The order of the runs on one task. docs/comparison.md states it in words."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

from comparison import search
from comparison.methods import METHODS
from comparison.tasks import TASKS
from comparison.training import Scores, Trial, merit

FIRST_RATES = {"german": 3e-4, "english": 3e-4, "banking77": 1e-3, "scratch": 1e-3}
# German and the task from scratch have every method that applies. To keep the whole short, these have fewer.
FEWER_METHODS = {
    "english": {"adamw", "column_adam", "nanoadam", "lora_equal", "paca", "shira"},
    "banking77": {"adamw", "column_adam", "nanoadam", "lora_equal"},
}

# From a trial, and the merit that it must reach for its test score to be wanted.
Runner = Callable[[Trial, float], Scores]


@dataclass
class Outcome:
    trial: Trial
    bracketed: bool = True
    tests: list[float | None] = field(default_factory=list)  # by seed


@dataclass
class Study:
    task: str
    run: Runner
    seeds: int
    most_rates: int = search.MOST_RATES

    def _searched(self, start: Trial, key: str) -> Outcome:
        merits: dict[float, float] = {}
        while rate := search.next_rate(merits, getattr(start, key), self.most_rates):
            scores = self.run(start._replace(**{key: rate}), max(merits.values(), default=-math.inf))
            merits[rate] = merit(TASKS[self.task], scores.choosing)
        return Outcome(start._replace(**{key: search.best_rate(merits)}), not search.untried_neighbours(merits))

    def _over_seeds(self, outcome: Outcome, seeds: int) -> Outcome:
        outcome.tests = [self.run(outcome.trial._replace(seed=seed), -math.inf).test for seed in range(seeds)]
        return outcome

    def plain_adamw(self) -> Trial:
        """With one learning rate for all parameters: what the user has before changing anything."""
        return self._searched(Trial(self.task, "adamw", FIRST_RATES[self.task], None), "lr").trial

    def baseline(self) -> Trial:
        """AdamW, with the best learning rate for the parameters that every method trains densely."""
        plain = self.plain_adamw()
        return self._searched(plain._replace(shared_lr=plain.lr), "shared_lr").trial

    def _multiple(self, method: str) -> float | None:
        if method not in FEWER_METHODS.get(self.task, METHODS):
            return None
        return METHODS[method].multiples[not TASKS[self.task].pretrained]

    def tuned(self, method: str) -> Outcome | None:
        if (multiple := self._multiple(method)) is None:
            return None
        baseline = self.baseline()
        start = baseline._replace(method=method, lr=search.nearest(baseline.lr * multiple))
        return self._over_seeds(self._searched(start, "lr"), self.seeds)

    def renamed(self, method: str) -> Outcome | None:
        """Only the optimizer's name is changed."""
        if METHODS[method].by_name is None or self._multiple(method) is None:
            return None
        return self._over_seeds(Outcome(self.plain_adamw()._replace(method=method)), self.seeds)
