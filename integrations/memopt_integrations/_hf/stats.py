"""`stats()` in a `Trainer`'s logs, and so in whatever it reports to."""

from functools import partial
from typing import Any

from memopt_core.binding import Overrides, capabilities_of, on_new_stats, unwrap
from memopt_integrations._extras import needs_extra

with needs_extra("hf"):
    from transformers import TrainerCallback
    from transformers.trainer import Trainer


class _StatsCallback(TrainerCallback):  # type: ignore[misc]
    """Adds `stats()` to the logs. It comes last, so it knows whether Trainer will log this step anyway."""

    def __init__(self, trainer: Any, overrides: Overrides) -> None:
        self._trainer, self._overrides = trainer, overrides
        self._waiting: dict[str, float] = {}

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if capabilities_of(optimizer := unwrap(self._trainer.optimizer)):
            self._overrides.on_removal(on_new_stats(optimizer, self._waiting.update).remove)
            self._overrides.add(self._trainer, "log", self._log)

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._waiting and not control.should_log:
            # Not a subclass's `log`, which may report and reset its running averages. Callbacks write from rank 0.
            self._log(partial(Trainer.log, self._trainer), {})

    def _log(self, original: Any, logs: dict[str, float], *args: Any, **kwargs: Any) -> Any:
        logs.update(self._waiting)
        self._waiting.clear()
        return original(logs, *args, **kwargs)


def logging_stats(trainer: Any) -> Overrides:
    """Log each new `stats()` through this Trainer, until the result is removed."""
    overrides = Overrides()
    trainer.add_callback(callback := _StatsCallback(trainer, overrides))
    overrides.on_removal(partial(trainer.remove_callback, callback))
    return overrides
