"""Noticing when another optimizer steps on parameters whose gradients a compact one has taken."""

import functools
from typing import Any

from torch.optim.optimizer import register_optimizer_step_post_hook

from memopt_core.compact.buffers import any_owner, owner_of


def _refuse_starved_step(optimizer: Any, *_: Any) -> None:
    for group in optimizer.param_groups if any_owner() else ():
        for param in group["params"]:
            if (owner := owner_of(param)) is not None and param in owner.pending:
                raise RuntimeError(
                    f"{type(optimizer).__name__} got no gradient for some of its parameters, because another "
                    "optimizer with compact_grads=True takes them. Call remove_hooks() on that one first."
                )


@functools.cache
def install() -> None:
    register_optimizer_step_post_hook(_refuse_starved_step)
