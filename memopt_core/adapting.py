"""What every adapter needs, written once."""

import logging
from typing import Any

from torch import nn

from memopt_core.base import MemoptOptimizer
from memopt_core.compact.optimizer import SelectingOptimizer
from memopt_core.options import OptionError

logger = logging.getLogger("memopt")


def refuse_if_requested(requested: bool | None, obstacle: str | None) -> None:
    if requested and obstacle:
        raise OptionError(f"compact_grads=true cannot be right here: {obstacle}. Remove that option.")


def settle_compact_grads(
    optimizer: MemoptOptimizer[Any], model: nn.Module, requested: bool | None, obstacle: str | None = None
) -> None:
    """Turn compact gradients on wherever they are right, unless the user has said otherwise.

    `obstacle` is the framework's own reason against them, if it has one.
    """
    if not isinstance(optimizer, SelectingOptimizer) or requested is False:
        return
    obstacle = obstacle or optimizer.compact_obstacle()
    refuse_if_requested(requested, obstacle)
    if obstacle is None:
        optimizer.use_compact_grads(model)
    else:
        logger.warning("%s keeps dense gradients, not compact ones: %s.", optimizer.method, obstacle)
