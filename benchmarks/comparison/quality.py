"""Running every method's search, and then its further seeds, on several processes at once."""

import math
from collections.abc import Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ProcessPoolExecutor, wait
from multiprocessing import get_context
from typing import Any

import torch
import transformers

from comparison import search
from comparison.methods import METHODS
from comparison.tasks import TASKS, Setting, merit, run_trial

Trial = dict[str, Any]


def search_merits(task: str, trials: Sequence[Trial]) -> dict[float, float]:
    return {trial["lr"]: merit(task, trial["choosing"]) for trial in trials if trial["seed"] == 0}


def next_trial(task: str, method: str, trials: Sequence[Trial], rates: int, seeds: int) -> tuple[float, int] | None:
    merits = search_merits(task, trials)
    if rate := search.next_rate(merits, METHODS[method].first_rates[not TASKS[task].pretrained], rates):
        return rate, 0
    best = search.best_rate(merits)
    done = {trial["seed"] for trial in trials if trial["lr"] == best}
    return next(((best, seed) for seed in range(seeds) if seed not in done), None)


def _start_worker(threads: int) -> None:
    torch.set_num_threads(threads)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()


def run_trials(
    trials: dict[tuple[str, str], list[Trial]], setting: Setting, rates: int, seeds: int, jobs: int
) -> Iterator[tuple[str, str, Trial, int]]:
    """Add to each (task, method)'s list what it lacks. Yields each new trial, and how many lists are complete."""
    waiting, complete = list(trials), 0
    running: dict[Future[Trial], tuple[str, str]] = {}
    threads = max(1, torch.get_num_threads() // jobs)
    with ProcessPoolExecutor(jobs, get_context("spawn"), _start_worker, (threads,)) as pool:
        while waiting or running:
            if waiting and len(running) < jobs:
                pair = task, method = waiting.pop(0)
                if (chosen := next_trial(task, method, trials[pair], rates, seeds)) is None:
                    complete += 1
                    continue
                rivals = search_merits(task, trials[pair]).values() if chosen[1] == 0 else ()
                running[pool.submit(run_trial, task, method, *chosen, setting, max(rivals, default=-math.inf))] = pair
                continue
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                pair = running.pop(future)
                trials[pair].append(future.result())
                waiting.insert(0, pair)
                yield *pair, trials[pair][-1], complete
