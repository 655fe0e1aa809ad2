"""The order of the runs on one task. docs/comparison.md states it in words."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

from comparison import search
from comparison.methods import METHODS
from comparison.recipe import PLANS, SWEPT_METHODS, SWEPT_TASKS, UNTUNED
from comparison.tasks import TASKS
from comparison.training import Scores, Trial, merit

# From a trial, and the merit that it must reach for its test score to be wanted.
Runner = Callable[[Trial, float], Scores]


@dataclass
class Outcome:
    trial: Trial
    bracketed: bool = True
    scores: list[Scores] = field(default_factory=list)  # by seed
    searched: dict[float, float] = field(default_factory=dict)  # the merit of each rate

    @property
    def tests(self) -> list[float | None]:
        return [each.test for each in self.scores]


@dataclass
class Study:
    task: str
    run: Runner
    seeds: int
    most_rates: int = search.MOST_RATES

    def _searched(self, start: Trial, key: str, reported: Trial | None = None) -> Outcome:
        """`reported` gets its test score even if it loses, which saves training it again."""
        merits: dict[float, float] = {}
        reach = 2 if self.task in SWEPT_TASKS and start.method in SWEPT_METHODS else 1
        while rate := search.next_rate(merits, getattr(start, key), self.most_rates, reach):
            trial = start._replace(**{key: rate})
            scores = self.run(trial, -math.inf if trial == reported else max(merits.values(), default=-math.inf))
            merits[rate] = merit(TASKS[self.task], scores.choosing)
        best = start._replace(**{key: search.best_rate(merits)})
        return Outcome(best, not search.untried_neighbours(merits), searched=merits)

    def _over_seeds(self, outcome: Outcome, seeds: int) -> Outcome:
        outcome.scores = [self.run(outcome.trial._replace(seed=seed), -math.inf) for seed in range(seeds)]
        return outcome

    def plain_adamw(self) -> Trial:
        """With one learning rate for all parameters: what the user has before changing anything."""
        return self._searched(Trial(self.task, "adamw", PLANS[self.task].first_rate, None), "lr").trial

    def baseline(self) -> Trial:
        """AdamW, on a task with new weights with the best learning rate for what every method trains densely."""
        plain = self.plain_adamw()
        if not PLANS[self.task].has_new_weights:
            return plain
        return self._searched(plain._replace(shared_lr=plain.lr), "shared_lr").trial

    def untrained(self, method: str) -> Outcome:
        """The model as it is loaded for this method."""
        return self._over_seeds(Outcome(Trial(self.task, method, 0, None)), 1)

    def tuned(self, method: str) -> Outcome:
        if method in UNTUNED and not PLANS[self.task].has_new_weights:
            return self.renamed(method)
        baseline = self.baseline()
        start = baseline._replace(method=method, lr=search.nearest(baseline.lr * METHODS[method].multiple))
        return self._over_seeds(self._searched(start, "lr", self._renamed_trial(method)), self.seeds)

    def _renamed_trial(self, method: str) -> Trial | None:
        return self.plain_adamw()._replace(method=method) if METHODS[method].by_name else None

    def renamed(self, method: str) -> Outcome | None:
        """Only the optimizer's name is changed, and the options that its label gives."""
        trial = self._renamed_trial(method)
        return None if trial is None else self._over_seeds(Outcome(trial), self.seeds)

    def by_name(self, method: str) -> Outcome:
        """One seed at AdamW's rate, or at the method's own default if it has one."""
        plain = self.plain_adamw()
        trial = plain._replace(method=method, lr=METHODS[method].own_rate or plain.lr)
        return self._over_seeds(Outcome(trial), 1)
