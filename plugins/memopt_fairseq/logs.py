"""`stats()` in fairseq's logs, and so in its TensorBoard and wandb output."""

from typing import Any

from fairseq.logging import metrics

from memopt_core.binding import Binding

_PREFIX = "memopt_"
_AFTER_FAIRSEQS_OWN = 2000


def _log(stats: dict[str, float]) -> None:
    for name, value in stats.items():
        metrics.log_scalar(name, value, weight=0, priority=_AFTER_FAIRSEQS_OWN)


def _drop_printed(*_: Any) -> None:
    """Remove our meters that fairseq has printed and reset, or it would print `None` until the next record."""
    for meters in metrics.get_active_aggregators():
        for name in [name for name, meter in meters.items() if name.startswith(_PREFIX) and meter.val is None]:
            del meters[name]
            meters.priorities = [entry for entry in meters.priorities if entry[-1] != name]


def log_stats(binding: Binding) -> None:
    binding.optimizer.register_step_pre_hook(_drop_printed)
    binding.log_stats(_log, _PREFIX)
