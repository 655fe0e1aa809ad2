"""Setting DDP up for an optimizer that sends its gradients itself, or sends none."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from memopt_core.base import MemoptOptimizer
from memopt_core.compact.buffers import owner_of
from memopt_core.compact.optimizer import SelectingOptimizer
from memopt_core.local.rounds import LocalTraining
from memopt_core.options import OptionError

_IGNORED = "_ddp_params_and_buffers_to_ignore"


def ddp_in(model: nn.Module | None) -> DistributedDataParallel | None:
    modules = () if model is None else model.modules()
    return next((module for module in modules if isinstance(module, DistributedDataParallel)), None)


def compact_parameters(optimizer: Any) -> list[Tensor]:
    if not isinstance(optimizer, SelectingOptimizer):
        return []
    return [param for param in optimizer.compact_parameters() if param.requires_grad]


@contextmanager
def hidden_from_ddp(model: nn.Module, params: Collection[Tensor]) -> Iterator[None]:
    """A DDP wrapper built in here allocates no buckets for these parameters."""
    hidden, before = set(params), getattr(model, _IGNORED, None)
    names = [name for name, param in model.named_parameters(remove_duplicate=False) if param in hidden]
    # DDP spells a parameter of the root module with a leading dot in one place, and without in another.
    setattr(model, _IGNORED, [*(before or ()), *names, *(f".{name}" for name in names if "." not in name)])
    try:
        yield
    finally:
        delattr(model, _IGNORED) if before is None else setattr(model, _IGNORED, before)


def _ignored_by(ddp: DistributedDataParallel) -> set[Tensor]:
    return {param for name, param in ddp.module.named_parameters() if name in ddp.parameters_to_ignore}


def leaves_alone(ddp: DistributedDataParallel, params: Collection[Tensor]) -> bool:
    return _ignored_by(ddp).issuperset(params)


def _refuse_unsynchronised(ddp: Any, args: Any) -> None:
    if not torch.compiler.is_compiling() and torch.is_grad_enabled():
        owners = (owner_of(param) for param in ddp.memopt_hidden if param.requires_grad)
        if any(owner is None or not owner.is_replicated for owner in owners):
            raise RuntimeError(
                "This DDP wrapper leaves some gradients to a memopt optimizer that no longer takes them. "
                "Wrap the model again for the optimizer that you use now."
            )


def adopt_ddp(ddp: DistributedDataParallel, optimizer: Any) -> None:
    """Finish the set-up, once the model is wrapped. Every rank must call it."""
    optimizer.process_group = ddp.process_group
    if isinstance(optimizer, LocalTraining):
        ddp.require_backward_grad_sync = False
        ddp.require_forward_param_sync = False
    elif hidden := compact_parameters(optimizer):
        if not leaves_alone(ddp, hidden):
            raise OptionError("The model was wrapped in DDP before compact gradients were set up. Use wrap_ddp().")
        optimizer.start_replicas()
        if "memopt_hidden" not in vars(ddp):
            ddp.register_forward_pre_hook(_refuse_unsynchronised)
        vars(ddp)["memopt_hidden"] = hidden


def wrap_ddp(model: nn.Module, optimizer: torch.optim.Optimizer, **ddp_options: Any) -> DistributedDataParallel:
    """`DistributedDataParallel(model, **ddp_options)`, made right for this optimizer, whichever it is."""
    with hidden_from_ddp(model, compact_parameters(optimizer)):
        ddp = DistributedDataParallel(model, **ddp_options)
    if isinstance(optimizer, MemoptOptimizer | LocalTraining):
        adopt_ddp(ddp, optimizer)
    return ddp
