"""The `FairseqOptimizer` around one of ours."""

import argparse
import logging
import math
from collections.abc import Iterable
from contextvars import ContextVar
from typing import Any, ClassVar

import torch
from fairseq.logging import metrics
from fairseq.optim import FairseqOptimizer
from torch import Tensor, nn

from memopt_core import OptionError
from memopt_core.adapting import settle_compact_grads
from memopt_core.distributed.averaging import average_
from memopt_core.grouping import Group, roles_in
from memopt_core.registry import Entry
from memopt_core.summary import summarize
from memopt_fairseq import config, modes
from memopt_fairseq.packing import pack, unpack

logger = logging.getLogger("memopt")

# fairseq hands an optimizer a bare list of tensors, so the trainer that is building one waits here.
building_trainer: ContextVar[Any] = ContextVar("building_trainer", default=None)


def _group(params: list[Tensor], model: nn.Module, criterion: nn.Module) -> Group:
    """Names are matched by position, since `--fp16` passes copies."""
    described = [
        (prefix + name, role)
        for prefix, module in (("", model), ("criterion.", criterion))
        for name, role in roles_in(module).items()
        if module.get_parameter(name).requires_grad
    ]
    if len(described) != len(params):
        raise OptionError("fairseq has flattened or regrouped the parameters. Pass --fp16-no-flatten-grads.")
    return {"params": params, "names": [name for name, _ in described], "roles": [role for _, role in described]}


class MemoptFairseqOptimizer(FairseqOptimizer):  # type: ignore[misc]
    entry: ClassVar[Entry]

    supports_memory_efficient_fp16 = True
    supports_flat_params = False

    @classmethod
    def add_args(cls, parser: argparse.ArgumentParser) -> None:
        config.add_flags(cls.entry, parser)

    def __init__(self, cfg: Any, params: Iterable[Tensor]) -> None:
        super().__init__(cfg)
        options, trainer = config.options_from(self.entry, cfg), building_trainer.get()
        self._total_steps = None
        self._keeps_master_weights = trainer is not None and modes.keeps_master_weights(trainer.cfg)
        if trainer is None:
            logger.warning("%s was built without a model, so it cannot tell heads from other layers.", cfg._name)
            self._optimizer = self.entry.optimizer(params, **options)
        else:
            self._build_for(trainer, list(params), options)
        self._optimizer.refuse_scaling("fairseq's division of gradients by the sample size")
        self._optimizer.disable_mem_eff_fp16_loading_hack = True  # type: ignore[attr-defined]

    def _build_for(self, trainer: Any, params: list[Tensor], options: dict[str, Any]) -> None:
        if self.entry.takes("total_steps") and "total_steps" not in options and trainer.cfg.optimization.max_update:
            self._total_steps = options["total_steps"] = trainer.cfg.optimization.max_update
        requested, model = options.pop("compact_grads", None), trainer.get_model()
        try:
            self._optimizer = self.entry.optimizer([_group(params, model, trainer.get_criterion())], **options)
        except OptionError as error:
            raise OptionError(str(error).replace("needs total_steps", "needs --max-update")) from None
        self._optimizer.replicated = not trainer.cfg.optimization.use_bmuf
        self._optimizer.attach(model)
        logger.info(summarize(self._optimizer))
        settle_compact_grads(self._optimizer, model, requested, modes.compact_obstacle(trainer.cfg))

    @property
    def optimizer_config(self) -> dict[str, Any]:
        return dict(self._optimizer.defaults)

    def backward(self, loss: Tensor) -> None:
        self._optimizer.backward(loss)

    def multiply_grads(self, c: Tensor | float) -> None:
        self._optimizer.scale_gradients_(c)

    def clip_grad_norm(self, max_norm: float, aggregate_norm_fn: None = None) -> Tensor:
        return self._optimizer.clip_grad_norm_(max_norm if max_norm > 0 else math.inf)

    def step(self, closure: Any = None, scale: float = 1.0, groups: Any = None) -> None:
        super().step(closure, scale, groups)
        self.log_stats()

    def average_params(self) -> None:
        """BMUF's `--average-sync`, which `modes` allows only where every moment may be averaged."""
        states = (member.state for member in self._optimizer.members())
        average_(value for state in states for value in state.values() if isinstance(value, Tensor))

    def log_stats(self) -> None:
        for name, value in self._optimizer.new_stats().items():
            metrics.log_scalar(f"memopt_{name}", value, weight=0, priority=2000)

    def state_dict(self) -> dict[str, Any]:
        state: dict[str, Any] = pack(self._optimizer.state_dict())
        if self._keeps_master_weights:  # fairseq saves only their rounded copies
            state["master_weights"] = [param.detach() for param in self.params]
        return state

    def load_state_dict(self, state_dict: dict[str, Any], optimizer_overrides: dict[str, Any] | None = None) -> None:
        schema = self.entry.schema
        overrides = {name: schema.spec(name).checked(value) for name, value in (optimizer_overrides or {}).items()}
        self._optimizer.load_state_dict(unpack(state_dict))
        if self._keeps_master_weights and "master_weights" in state_dict:
            with torch.no_grad():
                for param, saved in zip(self.params, state_dict["master_weights"], strict=True):
                    param.copy_(saved)
        if self._total_steps is not None:
            self._optimizer.set_total_steps(self._total_steps)
        for group in self.param_groups:
            group.update(overrides)
