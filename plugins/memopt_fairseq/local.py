"""Local training in fairseq: no gradient traffic, and the average for validation and checkpoints."""

import functools
import sys
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch.distributed as dist
from fairseq import utils

from memopt_core.binding import rank, world_size


def own_part(state_dict: dict[str, Any], process_group: Any) -> dict[str, Any]:
    """Return this worker's state from a checkpoint of all workers, or rank 0's if their number has changed."""
    others = state_dict.get("other_workers", [])
    own_rank = rank(process_group) if len(others) + 1 == world_size(process_group) else 0
    own: dict[str, Any] = others[own_rank - 1] if own_rank else state_dict
    return own


def drive_rounds(trainer: Any, ours: Any) -> None:
    """Patch one trainer to validate and save the workers' average. `ours` is a local method's `FairseqOptimizer`."""
    optimizer, holding_average, original = ours.optimizer, ExitStack(), type(trainer)

    def on_the_average(method: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            if not optimizer.is_averaged:
                holding_average.enter_context(optimizer.averaged())
            return method(trainer, *args, **kwargs)

        return call

    @functools.cache
    def on_the_host() -> Any:
        """Return a gloo group of the workers, since NCCL would gather all their state on the first GPU."""
        ranks = dist.get_process_group_ranks(optimizer.process_group or dist.group.WORLD)
        return dist.new_group(ranks, backend="gloo")

    def gather_workers(_: Any) -> None:
        group = optimizer.process_group
        if world_size(group) > 1 and not trainer.cfg.checkpoint.no_save_optimizer_state:
            states: list[Any] | None = [None] * world_size(group) if rank(group) == 0 else None
            dist.gather_object(utils.move_to_cpu(ours.state_dict()), states, group=on_the_host(), group_dst=0)
            if states is not None:  # fairseq saves this in place of rank 0's own state
                trainer._gathered_optim_state = states[0] | {"other_workers": states[1:]}

    def before_saving() -> None:
        trainer._gathered_optim_state = None
        if sys.exc_info()[0] is None:  # a crash dump comes from one worker, which would wait for the rest forever
            on_the_average(gather_workers)()

    def train_step(*args: Any, **kwargs: Any) -> Any:
        holding_average.close()
        return original.train_step(trainer, *args, **kwargs)

    trainer.begin_valid_epoch = on_the_average(original.begin_valid_epoch)
    trainer.consolidate_optimizer, trainer.train_step = before_saving, train_step
    trainer._grad_norm_buf = None  # on a GPU, fairseq would abort because the workers' norms differ
