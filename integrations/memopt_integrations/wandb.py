"""`stats()` in Weights & Biases, for plain loops. Nothing here needs wandb or a run to exist."""

import sys
from importlib.util import find_spec
from typing import Any

from torch.utils.hooks import RemovableHandle

from memopt_core.binding import PREFIX, logger, on_new_stats, rank
from memopt_integrations._extras import install_hint


class WandbRows:
    """Logs metrics without committing the step, since wandb would drop what the script logs for it afterwards."""

    def __init__(self) -> None:
        self._open_row: tuple[str, int] | None = None

    def add(self, run: Any, stats: dict[str, float]) -> None:
        if run.settings.mode == "shared":  # such a run has no steps
            run.log(stats)
            return
        if self._open_row is None or self._open_row[0] != run.id:
            run.define_metric(f"{PREFIX}*", step_metric=f"{PREFIX}step")
        elif self._open_row[1] == run.step:  # the script has logged nothing since, and we would overwrite our own
            run.log({}, commit=True)
        run.log(stats, commit=False)
        self._open_row = run.id, run.step


def log_to_wandb(optimizer: Any, run: Any = None) -> RemovableHandle:
    """Log each new `stats()` to Weights & Biases from rank 0, and return a handle whose `remove()` stops it.

    Args:
        optimizer: One of memopt's optimizers.
        run: The run to log to; by default whichever is active at the time, if one is.
    """
    if run is None and getattr(find_spec("wandb"), "origin", None) is None:  # a folder of runs has none
        logger.warning("wandb is not installed, so nothing will be logged to it. %s", install_hint("wandb"))
    rows = WandbRows()

    def log(stats: dict[str, float]) -> None:
        target = run or getattr(sys.modules.get("wandb"), "run", None)
        if target is not None and rank(None) == 0:
            rows.add(target, stats)

    return on_new_stats(optimizer, log)
