"""The `FairseqOptimizer` around one of ours, with its checkpoints and its lines in fairseq's logs."""

import argparse
import math
from collections.abc import Iterable
from contextvars import ContextVar
from typing import Any, ClassVar

import torch
from fairseq.dataclass.utils import merge_with_parent
from fairseq.logging import metrics
from fairseq.optim import FairseqOptimizer
from torch import Tensor, nn

from memopt_core import MemoptOptimizer, OptionError
from memopt_core.binding import (
    Binding,
    Entry,
    Group,
    Original,
    announce_summary,
    average_,
    ddp_in,
    logger,
    quietly,
    roles_in,
    take_compact_request,
)
from memopt_fairseq import config, modes
from memopt_fairseq.local import drive_rounds, own_part

_PACKED = {str(dtype): dtype for dtype in (torch.bfloat16, torch.float16, torch.int16)}
_PREFIX = "memopt_"
_AFTER_FAIRSEQS_OWN = 2000
# fairseq hands an optimizer a bare list of tensors, so the trainer that is building one waits here.
building_trainer: ContextVar[Any] = ContextVar("building_trainer", default=None)


def pack(value: Any) -> Any:
    """Turn tensors into bytes where fairseq would widen them (half precision) or NCCL could not send them (int16)."""
    if isinstance(value, Tensor) and str(value.dtype) in _PACKED:
        data = value.reshape(-1).view(torch.uint8)
        return {"packed_bytes": data, "dtype": str(value.dtype), "shape": tuple(value.shape)}
    if isinstance(value, list):
        return [pack(item) for item in value]
    return {key: pack(item) for key, item in value.items()} if isinstance(value, dict) else value


def unpack(value: Any) -> Any:
    if isinstance(value, list):
        return [unpack(item) for item in value]
    if not isinstance(value, dict):
        return value
    if "packed_bytes" in value:
        return value["packed_bytes"].view(_PACKED[value["dtype"]]).view(value["shape"])
    return {key: unpack(item) for key, item in value.items()}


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


def _group(params: list[Tensor], model: nn.Module, criterion: nn.Module) -> Group:
    """Return a group with the parameters' names and roles, matched by position since `--fp16` passes copies."""
    described = [
        (prefix + name, role)
        for prefix, module in (("", model), ("criterion.", criterion))
        for name, role in roles_in(module).items()
        if module.get_parameter(name).requires_grad
    ]
    if len(described) != len(params):
        raise OptionError("fairseq has flattened or regrouped the parameters. Pass --fp16-no-flatten-grads.")
    return {"params": params, "names": [name for name, _ in described], "roles": [role for _, role in described]}


def _schedule(entry: Entry, cfg: Any) -> dict[str, int]:
    warmup = getattr(cfg.lr_scheduler, "warmup_updates", 0) or getattr(cfg.lr_scheduler, "warmup_steps", 0)
    return entry.schedule_options(total_steps=cfg.optimization.max_update, warmup_steps=warmup)


def _frees(entry: Entry, options: dict[str, Any]) -> bool:
    return bool(entry.capabilities.streams or options.get("grad_storage", "dense") != "dense")


def _announce_passes(trainer: Any, binding: Binding) -> None:
    """Tell the optimizer each epoch's `--update-freq`, and the scale of `--memory-efficient-fp16`'s own scaler."""

    def begin_epoch(original: Original, epoch: int) -> None:
        frequencies = trainer.cfg.optimization.update_freq
        binding.set_accumulation(frequencies[min(epoch, len(frequencies)) - 1], "--update-freq")
        original(epoch)

    def train_step(original: Original, *args: Any, **kwargs: Any) -> Any:
        with binding.training_pass(getattr(getattr(trainer.optimizer, "scaler", None), "loss_scale", 1.0)):
            return original(*args, **kwargs)

    binding.overrides.add(trainer, "begin_epoch", begin_epoch).add(trainer, "train_step", train_step)


def _obstacle(trainer: Any) -> str | None:
    if trainer.use_distributed_wrapper and any(param.dim() > 1 for param in trainer.get_criterion().parameters()):
        return "the criterion has weights in a DDP wrapper of its own"
    return modes.compact_obstacle(trainer.cfg)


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
        self._schedule: dict[str, int] = {}
        self._binding: Binding | None = None
        self._keeps_master_weights = trainer is not None and modes.keeps_master_weights(trainer.cfg)
        self._master_of = torch.bfloat16 if trainer is not None and trainer.cfg.common.bf16 else torch.float16
        if trainer is None:
            logger.warning("%s was built without a model, so it cannot tell heads from other layers.", cfg._name)
            self._optimizer = self.entry.optimizer(params, **options)
        else:
            self._build_for(trainer, list(params), options)
        self._optimizer.store.limits.refuse_scaling("fairseq's division of gradients by the sample size")
        self._optimizer.takes_loaded_tensors = True  # fairseq drops the checkpoint that it has read
        self._optimizer.disable_mem_eff_fp16_loading_hack = True  # type: ignore[attr-defined]

    @classmethod
    def _create(cls, trainer: Any, params: list[Tensor], options: dict[str, Any]) -> MemoptOptimizer[Any]:
        """Build the optimizer, with compact gradients still off."""
        if options.get("layers", "all") != "all":
            raise OptionError(
                "--column-layers linear freezes weights, which fairseq must know before it wraps or copies them. "
                "Remove it, and freeze them in the model."
            )
        group = _group(params, trainer.get_model(), trainer.get_criterion())
        options = _schedule(cls.entry, trainer.cfg) | cls.entry.options_for(trainer.get_model(), options)
        take_compact_request(cls.entry, options)
        try:
            return cls.entry.optimizer([group], **options)
        except OptionError as error:
            raise OptionError(str(error).replace("needs total_steps", "needs --max-update")) from None

    @classmethod
    def taken_parameters(cls, trainer: Any) -> list[Tensor]:
        """Return the parameters whose gradients the optimizer will average itself, once this trainer builds it."""
        options = config.options_from(
            cls.entry, merge_with_parent(getattr(cls, "__dataclass")(), trainer.cfg.optimizer)
        )
        frees = _frees(cls.entry, options)
        is_compact = cls.entry.capabilities.compact and options.get("compact_grads") is not False
        if not (frees or is_compact) or _obstacle(trainer):
            return []
        params = [*trainer.get_model().parameters(), *trainer.get_criterion().parameters()]
        with quietly():
            optimizer: Any = cls._create(trainer, [param for param in params if param.requires_grad], options)
        store = optimizer.store
        takes_any = any(map(store.watches, optimizer.members())) and (frees or not store.compact_obstacle())
        return [member.param for member in optimizer.members()] if takes_any else []

    def _build_for(self, trainer: Any, params: list[Tensor], options: dict[str, Any]) -> None:
        self._schedule = {
            name: count for name, count in _schedule(self.entry, trainer.cfg).items() if name not in options
        }
        if _frees(self.entry, options) and (obstacle := _obstacle(trainer)):
            setting = f"--grad-storage {options['grad_storage']}" if "grad_storage" in options else self.entry.name
            raise OptionError(f"{setting} cannot be right here: {obstacle}.")
        optimizer = self._optimizer = self._create(trainer, params, options)
        announce_summary(optimizer)
        binding = self._binding = Binding(optimizer, trainer.get_model())
        log_stats(binding)
        wrapped = trainer.model if trainer.use_distributed_wrapper else None
        binding.start(wrapped, options.get("compact_grads"), _obstacle(trainer))
        if wrapped is None:
            optimizer.replicated = False
        elif ddp_in(wrapped) is None:
            binding.replicate_over(trainer.data_parallel_process_group)
        if self.entry.capabilities.streams:
            _announce_passes(trainer, binding)
        if self.entry.local:
            drive_rounds(trainer, self)

    @property
    def optimizer_config(self) -> dict[str, Any]:
        return dict(self._optimizer.defaults)

    def backward(self, loss: Tensor) -> None:
        self._optimizer.backward(loss)

    def all_reduce_grads(self, module: nn.Module) -> None:
        if not self.entry.local:
            super().all_reduce_grads(module)
            if self._binding is not None:
                self._binding.average_gradients()

    def multiply_grads(self, c: Tensor | float) -> None:
        self._optimizer.scale_gradients_(c)

    def clip_grad_norm(self, max_norm: float, aggregate_norm_fn: None = None) -> Tensor:
        return self._optimizer.clip_grad_norm_(max_norm if max_norm > 0 else math.inf)

    def average_params(self) -> None:
        """Average the state for BMUF's `--average-sync`, which `modes` allows only where that is meaningful."""
        states = (member.state for member in self._optimizer.members())
        average_(value for state in states for value in state.values() if isinstance(value, Tensor))

    def state_dict(self) -> dict[str, Any]:
        state: dict[str, Any] = pack(self._optimizer.state_dict())
        if self._keeps_master_weights:  # fairseq saves only their rounded copies
            state["master_weights"] = [param.detach() for param in self.params]
        return state

    def load_state_dict(self, state_dict: dict[str, Any], optimizer_overrides: dict[str, Any] | None = None) -> None:
        self._optimizer.load_state_dict(unpack(own_part(state_dict, self._optimizer.process_group)))
        if self._keeps_master_weights and "master_weights" in state_dict:
            with torch.no_grad():
                for param, saved in zip(self.params, state_dict["master_weights"], strict=True):
                    # A weight that is no longer its master's rounding has been edited, as by averaging checkpoints.
                    param.copy_(saved.to(param).where(saved.to(param.device, self._master_of) == param, param))
        self._optimizer.set_options(**self._schedule | (optimizer_overrides or {}))
