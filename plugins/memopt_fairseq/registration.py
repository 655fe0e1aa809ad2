"""One `register_optimizer` class for each entry of memopt's registry."""

from collections.abc import Callable
from typing import Any

from fairseq import options
from fairseq.optim import register_optimizer

from memopt_core import REGISTRY
from memopt_fairseq import config, trainer
from memopt_fairseq.compat import around
from memopt_fairseq.optimizer import MemoptFairseqOptimizer


def _parse(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    parsed = original(*args, **kwargs)
    flags = parsed[0] if isinstance(parsed, tuple) else parsed
    if (entry := REGISTRY.get(getattr(flags, "optimizer", ""))) is not None:
        config.refuse_later_clashes(entry, flags)
    return parsed


def register() -> None:
    for entry in REGISTRY.values():
        # fairseq writes the class's name into checkpoints, and compares it on resume.
        optimizer = type(f"Fairseq{entry.optimizer.__name__}", (MemoptFairseqOptimizer,), {"entry": entry})
        register_optimizer(entry.name, dataclass=config.config_class(entry))(optimizer)
    around(options, "parse_args_and_arch")(_parse)
    trainer.install()
