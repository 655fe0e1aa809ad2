"""Setting DDP up for an optimizer that sends some gradients itself, or sends none."""

import weakref
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from memopt_core._compat import ignored_by_ddp, never_compiled, runs_on_without_some_ranks
from memopt_core.distributed.averaging import share_first_ranks
from memopt_core.gradients.store import Replicas
from memopt_core.optimizers.columns.layout import NEW
from memopt_core.optimizers.columns.quantised.overlay import overlays_in
from memopt_core.options import OptionError
from memopt_core.registry import capabilities_of

_UNUSED = "memopt_unused"


def ddp_in(model: nn.Module | None) -> DistributedDataParallel | None:
    modules = () if model is None else model.modules()
    return next((module for module in modules if isinstance(module, DistributedDataParallel)), None)


def taken_parameters(optimizer: Any) -> list[Tensor]:
    capabilities = capabilities_of(optimizer)
    taken = optimizer.store.taken_parameters() if capabilities and not capabilities.local else []
    return [param for param in taken if param.requires_grad]


@contextmanager
def hidden_from_ddp(model: nn.Module, params: Collection[Tensor]) -> Iterator[None]:
    """Make a DDP wrapper that is built in this context ignore these parameters."""
    hidden = set(params)
    names = [name for name, param in model.named_parameters(remove_duplicate=False) if param in hidden]
    hides_all = hidden and all(param in hidden for param in model.parameters() if param.requires_grad)
    if hides_all:  # DDP refuses a model with nothing to reduce, but is content with something that is never used
        model.register_parameter(_UNUSED, nn.Parameter(next(iter(hidden)).new_zeros(1)))
    try:
        with ignored_by_ddp(model, names):
            yield
    finally:
        if hides_all:
            delattr(model, _UNUSED)


def _ignored_by(ddp: DistributedDataParallel) -> set[Tensor]:
    return {param for name, param in ddp.module.named_parameters() if name in ddp.parameters_to_ignore}


def leaves_alone(ddp: DistributedDataParallel, params: Collection[Tensor]) -> bool:
    return _ignored_by(ddp).issuperset(params)


@dataclass
class _Link:
    """Ties a DDP wrapper to one optimizer. A copy of the wrapper is linked to none."""

    hidden: list[Tensor]
    optimizer: Any = lambda: None
    replicas: Replicas | None = None  # None in local training

    def __reduce__(self) -> tuple[Any, ...]:
        return _Link, (self.hidden,)

    def check(self, ddp: DistributedDataParallel) -> None:
        optimizer = self.optimizer()
        if self.hidden and (optimizer is None or optimizer.store.replicas is not self.replicas):
            raise RuntimeError(
                "This DDP wrapper leaves some gradients to a memopt optimizer that no longer takes them. "
                "Wrap the model again for the optimizer that you use now."
            )
        if optimizer is None or not runs_on_without_some_ranks(ddp):
            return
        if self.replicas is None or self.replicas.trainable() or optimizer.store.limits.talks_to_replicas:
            raise OptionError(
                f"{optimizer.method} sends data of its own here, which a rank that has run out of inputs would not. "
                "Give every rank as many batches, or use join(throw_on_early_termination=True)."
            )


@never_compiled
def _refuse_unsynchronised(ddp: Any, args: Any) -> None:
    for link in vars(ddp).get("memopt_links", ()) if torch.is_grad_enabled() else ():
        link.check(ddp)


@never_compiled
def _announce_pass(ddp: Any, args: Any, output: Any) -> None:
    for link in ddp.memopt_links if torch.is_grad_enabled() else ():
        if link.replicas is not None:
            link.replicas.after_forward(output, ddp.require_backward_grad_sync)


def _link(ddp: DistributedDataParallel, link: _Link) -> None:
    if "memopt_links" not in vars(ddp):
        ddp.register_forward_pre_hook(_refuse_unsynchronised)
        ddp.register_forward_hook(_announce_pass)
    taken = set(link.hidden)
    others = [each for each in vars(ddp).get("memopt_links", ()) if each.hidden and taken.isdisjoint(each.hidden)]
    vars(ddp)["memopt_links"] = [*others, link]


def _share_choices(optimizer: Any, process_group: Any, device: torch.device) -> None:
    """Give every rank the first one's seed and new weights. Only that rank need have loaded the model."""
    own = [group["compressed"] for group in optimizer.param_groups]
    for key in ("seed", NEW, "compressed"):
        share_first_ranks(key, [optimizer.defaults, *optimizer.param_groups], process_group, device)
    if own != [group["compressed"] for group in optimizer.param_groups]:
        optimizer.store.restart()


def adopt_ddp(ddp: DistributedDataParallel, optimizer: Any) -> None:
    """Finish the set-up, once the model is wrapped. Every rank must call it."""
    capabilities = capabilities_of(optimizer)
    if capabilities is None:
        return
    if capabilities.second_order and ddp.static_graph:
        raise OptionError(
            f"{optimizer.method} runs several backward passes, which static_graph=True cannot. Remove it."
        )
    optimizer.process_group = ddp.process_group
    if capabilities.local:
        ddp.require_backward_grad_sync = ddp.require_forward_param_sync = False
        _link(ddp, _Link([], weakref.ref(optimizer)))
        return
    if not leaves_alone(ddp, hidden := taken_parameters(optimizer)):
        raise OptionError("The model was wrapped in DDP before compact gradients were set up. Use wrap_ddp().")
    _share_choices(optimizer, ddp.process_group, ddp.device)
    for buffer in (buffer for overlay in overlays_in(ddp).values() for buffer in overlay.buffers()):
        torch.distributed.broadcast(buffer, group=ddp.process_group, group_src=0)  # DDP may have been told not to
    ignored = _ignored_by(ddp)
    # DDP never reduces a parameter that was frozen when it began, even once that is trained.
    frozen = [param for param in ddp.module.parameters() if not param.requires_grad and param not in ignored]
    optimizer.store.start_replicas([*hidden, *frozen])
    _link(ddp, _Link(hidden, weakref.ref(optimizer), optimizer.store.replicas))


def wrap_ddp(model: nn.Module, optimizer: torch.optim.Optimizer, **ddp_options: Any) -> DistributedDataParallel:
    """Return `DistributedDataParallel(model, **ddp_options)`, set up for this optimizer.

    Args:
        model: The module to replicate.
        optimizer: Any optimizer, ours or not, that already holds the model's parameters.
        **ddp_options: Passed to torch's wrapper.
    """
    if getattr(store := getattr(optimizer, "store", None), "is_compact_by_default", False):
        store.use_compact_grads(model)  # type: ignore[union-attr]
    if (capabilities := capabilities_of(optimizer)) and capabilities.compact:  # they decide what DDP is to hold
        group = ddp_options.get("process_group") or torch.distributed.group.WORLD
        _share_choices(optimizer, group, next(model.parameters()).device)
    with hidden_from_ddp(model, taken_parameters(optimizer)):
        ddp = DistributedDataParallel(model, **ddp_options)
    adopt_ddp(ddp, optimizer)
    return ddp
