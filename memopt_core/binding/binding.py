"""One optimizer, bound to one model for the length of a run in some framework."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from memopt_core._logs import logger
from memopt_core._overrides import Overrides
from memopt_core.binding import ddp as ddp_setup
from memopt_core.binding.checkpoints import loading_own_state, save_worker
from memopt_core.distributed.shards import share_among_shards
from memopt_core.engine.optimizer import MemoptOptimizer
from memopt_core.gradients.routing.chunked import routed_backward
from memopt_core.gradients.scaling import clip_factor, scale_
from memopt_core.optimizers.columns.layout import NEW
from memopt_core.options import OptionError
from memopt_core.registry import Entry, capabilities_of
from memopt_core.stats.norms import joint_norm, total_norm
from memopt_core.stats.recording import PREFIX, on_new_stats

_WRAPPED_FIRST = "the model was wrapped in DDP first; create the optimizer before prepare()"


def take_compact_request(entry: Entry, options: dict[str, Any]) -> bool | None:
    """Remove `compact_grads`, which a binding turns on and off itself. None means wherever it is right."""
    return options.pop("compact_grads", None) if entry.capabilities.compact else None


def refuse_if_requested(requested: bool | None, obstacle: str | None) -> None:
    if requested and obstacle:
        raise OptionError(f"compact_grads=true cannot be right here: {obstacle}. Remove that option.")


class Binding:
    """Sets an optimizer up for a framework's run, and takes the framework's calls. `remove()` undoes it all."""

    def __init__(self, optimizer: Any, model: nn.Module) -> None:
        capabilities = capabilities_of(optimizer)
        if capabilities is None:
            raise OptionError(f"{type(optimizer).__name__} is not one of memopt's optimizers, and needs no binding.")
        self.optimizer, self.model, self.capabilities = optimizer, model, capabilities
        inner = optimizer.optim if capabilities.wraps else optimizer
        self.rule: MemoptOptimizer[Any] | None = inner if capabilities_of(inner) else None  # None for a torch one
        self.overrides = Overrides()
        self._own_accumulation: int = 0 if self.rule is None else self.rule.defaults.get("accumulation_steps", 0)
        if self._own_accumulation:
            self.overrides.on_removal(lambda: self.set_accumulation(1, "the end of the run"))
        optimizer.attach(model)
        if self.rule is not None:
            self.rule.store.begin_run()
            self.overrides.on_removal(self.rule.store.end_run)

    def remove(self) -> None:
        self.overrides.remove()

    # Set-up

    def refuse_scaling(self, cause: str) -> None:
        """Refuse a framework that will clip or scale gradients, for this cause, if the optimizer cannot take it."""
        if self.rule is not None:
            self.rule.store.limits.refuse_scaling(cause)

    def set_accumulation(self, steps: int, setting: str) -> None:
        """Tell the optimizer how many backward passes a step has, by the framework's `setting`."""
        if self.rule is None:
            return
        if steps > 1 and (obstacle := self.rule.store.limits.accumulation):
            raise OptionError(f"{setting}={steps} cannot be right here: {obstacle}.")
        if 1 < self._own_accumulation < steps:  # more is for a script that runs several passes for each micro-batch
            raise OptionError(f"accumulation_steps={self._own_accumulation} contradicts {setting}={steps}. Remove it.")
        if self._own_accumulation and self.rule.defaults["accumulation_steps"] != (
            steps := max(steps, self._own_accumulation)
        ):
            self.rule.set_options(accumulation_steps=steps)

    def announce_passes(self) -> None:
        """Promise that every backward pass of training will run inside `training_pass()`."""
        if self.rule is not None:
            self.overrides.set(self.rule.store, "announces_passes", True)

    def training_pass(self, loss_scale: float = 1.0) -> AbstractContextManager[None]:
        """Return the context for a backward pass of training. `loss_scale` is any factor beside a `GradScaler`'s."""
        return nullcontext() if self.rule is None else self.rule.store.training_pass(loss_scale)

    def start(
        self, wrapped: nn.Module | None, compact_grads: bool | None, obstacle: str | None = None, shards: bool = False
    ) -> None:
        """Turn compact gradients on wherever they are right, unless the user has said otherwise.

        `wrapped` is the model as the framework has prepared it, if it already has. `obstacle` is the
        framework's own reason against compact gradients, and `shards` whether it will use FSDP2.
        """
        if self.capabilities.compact:
            self.optimizer.store.drop_preference()
            if self.optimizer.defaults["compact_grads"]:
                compact_grads = True
            else:
                self.overrides.on_removal(self.optimizer.remove_hooks)
            if compact_grads is not False:
                self._use_compact_grads(ddp_setup.ddp_in(wrapped), compact_grads, obstacle, shards)
        self.adopt(wrapped)

    def _use_compact_grads(self, ddp: Any, requested: bool | None, obstacle: str | None, shards: bool) -> None:
        store = self.optimizer.store
        trainable = [each for each in self.optimizer.members() if each.param.requires_grad]
        taken = [each.param for each in trainable] if any(map(store.watches, self.optimizer.members())) else []
        obstacle = obstacle or store.compact_obstacle(shards)
        obstacle = obstacle or (None if ddp is None or ddp_setup.leaves_alone(ddp, taken) else _WRAPPED_FIRST)
        refuse_if_requested(requested, obstacle)
        if obstacle is None:
            store.use_compact_grads(self.model)
        else:
            logger.warning("%s keeps dense gradients, not compact ones: %s.", self.optimizer.method, obstacle)

    def set_schedule(self, **counts: int | None) -> None:
        """Give `total_steps` and `warmup_steps` to the methods that take them."""
        taken = {name: count for name, count in counts.items() if name in self.optimizer.defaults and count is not None}
        self.optimizer.set_options(**taken)

    def log_stats(self, log: Callable[[dict[str, float]], None], prefix: str = PREFIX) -> None:
        self.overrides.on_removal(on_new_stats(self.optimizer, log, prefix).remove)

    def route_chunked_loss(self, function: type[torch.autograd.Function]) -> None:
        """Keep the head's gradient compact under a loss that sums that gradient itself, as TRL's do."""
        if self.capabilities.compact:
            self.overrides.add(function, "backward", routed_backward)

    def shard(self, prepare: Callable[[], Any]) -> Any:
        """Run `prepare()`, which applies FSDP2 and puts the new parameters in the groups, and check the result."""
        if (rule := self.rule) is None:
            return prepare()
        is_compact = self.capabilities.compact and rule.defaults["compact_grads"]
        if is_compact:
            rule.store.remove_hooks()
        rule._index.rebuild([])  # nothing may keep the whole weights alive
        prepared = prepare()
        rule._index.rebuild(rule.param_groups)
        for key in (NEW, "compressed"):  # only the first rank need have loaded the weights
            share_among_shards(key, rule)
        for member in rule.members():
            if member.param.requires_grad:
                rule._check_new(member)
        if is_compact:
            self.optimizer.store.use_compact_grads(self.model)
        return prepared

    # Replicas

    def wrap(self, model: nn.Module, prepare: Callable[[], Any]) -> Any:
        """Run `prepare()`, which returns `model` perhaps inside DDP, and set that wrapper up."""
        if not any(module is self.model for module in model.modules()):
            return prepare()
        with ddp_setup.hidden_from_ddp(model, ddp_setup.taken_parameters(self.optimizer)):
            prepared = prepare()
        self.adopt(prepared)
        return prepared

    def adopt(self, wrapped: nn.Module | None) -> None:
        if (ddp := ddp_setup.ddp_in(wrapped)) is not None:
            self.overrides.on_removal(lambda: setattr(ddp, "require_backward_grad_sync", True))
            ddp_setup.adopt_ddp(ddp, self.optimizer)

    def replicate_over(self, process_group: Any) -> None:
        """Set up for a wrapper other than torch's. Its framework must call `average_gradients()` where it reduces."""
        self.optimizer.process_group = process_group
        if taken := self.optimizer.store.taken_parameters():
            self.optimizer.store.start_replicas(taken)

    def average_gradients(self) -> None:
        if (replicas := self.optimizer.store.replicas) is not None:
            replicas.complete()

    def after_unannounced_pass(self) -> None:
        """Average what DDP does not, after a backward pass that no forward pass of the wrapper has preceded."""
        if self.rule is not None and self.rule.store.replicas is not None:
            self.rule.store.replicas.average()

    @contextmanager
    def loading(self, folders: list[str]) -> Iterator[None]:
        """Prepare for the framework to read a checkpoint from the last of `folders`, and drop what it has read."""
        own_state = loading_own_state(self.optimizer, folders) if self.capabilities.local else nullcontext()
        with (
            own_state,
            nullcontext() if self.rule is None else Overrides().set(self.rule, "takes_loaded_tensors", True),
        ):
            yield

    # Gradients

    @torch.no_grad()
    def clip_grad_norm_(
        self, params: Sequence[Tensor], max_norm: float, norm_type: float, unscale: Callable[[], Any]
    ) -> Tensor | None:
        """Clip by the norm of what will be applied, with any other parameters. Return None if none is ours."""
        rule, given = self.rule, set(params)
        ours = {param for group in self.optimizer.param_groups for param in group["params"] if param.requires_grad}
        if rule is None or ours.isdisjoint(given):
            return None
        unscale()
        if ours == {param for param in given if param in ours or param.grad is not None}:
            return rule.clip_grad_norm_(max_norm, norm_type)
        if max_norm != float("inf"):
            rule.store.limits.refuse_scaling("Clipping")
        members = [member for member in rule.members() if member.param in given and member.param.grad is not None]
        others = [param.grad for param in params if param not in ours and param.grad is not None]
        own_norm = joint_norm(((member, [rule.store.applied(member)]) for member in members), norm_type)
        norm = total_norm([own_norm, *others], norm_type)
        scale_([*(member.grad for member in members), *others], clip_factor(norm, max_norm))
        return norm

    # Local training. For every other method these do nothing.

    @property
    def is_averaged(self) -> bool:
        return not self.capabilities.local or bool(self.optimizer.is_averaged)

    def averaged(self) -> AbstractContextManager[None]:
        """Return the context in which every process evaluates and saves the workers' average."""
        context: AbstractContextManager[None] = self.optimizer.averaged() if self.capabilities.local else nullcontext()
        return context

    def save_worker(self, folder: str | os.PathLike[str]) -> None:
        if self.capabilities.local:
            save_worker(self.optimizer, folder)

    def finish(self) -> None:
        if self.capabilities.local:
            self.optimizer.finish_round()
