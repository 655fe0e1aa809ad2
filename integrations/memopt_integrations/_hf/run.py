"""What stays attached to a `Trainer` for the length of one `train()` call."""

import sys
from functools import partial
from typing import Any

from memopt_core import OptionError
from memopt_core.binding import Binding, Original, Overrides, capabilities_of, on_new_stats, overlays_in, unwrap
from memopt_integrations._extras import needs_extra
from memopt_integrations._hf.accelerator import before_loading, bind, refuse_unsupported_mode, was_upcast
from memopt_integrations._hf.arguments import chosen_entry, given_options, saves_changes
from memopt_integrations._hf.checkpoints import Checkpoints
from memopt_integrations._hf.creation import RESUMING_FROM
from memopt_integrations._hf.generation import check_server, follow_streaming
from memopt_integrations._hf.quantised import prepare_model
from memopt_integrations._hf.resuming import CheckpointConverter
from memopt_integrations.hf_names import require

with needs_extra("hf"):
    from transformers import TrainerCallback

_CHUNKED_LOSSES = {
    "trl.kernels.chunked_logprob": "ChunkedLogProbFunction",
    "trl.kernels.chunked_divergence": "ChunkedDivergenceFunction",
}


def _allow_second_derivatives(args: Any, name: str) -> None:
    if args.torch_compile or args.n_gpu > 1:
        raise OptionError(f"{name} needs second derivatives. Turn torch_compile off, and use one process per GPU.")
    switch = "activation_checkpointing" if hasattr(args, "activation_checkpointing") else "gradient_checkpointing"
    if getattr(args, switch):
        options = {"use_reentrant": False} | (getattr(args, f"{switch}_kwargs") or {})
        if options["use_reentrant"]:
            raise OptionError(f"{name} needs {switch}_kwargs={{'use_reentrant': False}}.")
        setattr(args, f"{switch}_kwargs", options)


def _use_the_average(trainer: Any, binding: Binding) -> None:
    """Evaluate and save the workers' average, and keep each worker's own state beside it."""

    def on_the_average(original: Original, *args: Any, **kwargs: Any) -> Any:
        with binding.averaged():
            return original(*args, **kwargs)

    def save(original: Original, folder: str) -> None:
        original(folder)
        binding.save_worker(folder)

    methods = dict.fromkeys(("evaluate", "predict", "_save_checkpoint"), on_the_average)
    for name, method in (methods | {"_save_optimizer_and_scheduler": save}).items():
        require(type(trainer), name)
        binding.overrides.add(trainer, name, method)


def _load_as_saved(trainer: Any, binding: Binding, converter: CheckpointConverter | None) -> None:
    def load(original: Original, folder: str) -> None:
        before_loading(binding, folder)
        if converter is not None:
            converter.load_optimizer_and_scheduler()
            return
        with binding.loading([folder]):
            original(folder)

    require(type(trainer), "_load_optimizer_and_scheduler")
    binding.overrides.add(trainer, "_load_optimizer_and_scheduler", load)


class TrainerRun(TrainerCallback):  # type: ignore[misc]
    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._entry = chosen_entry(trainer.args)
        self._given, self._keep_bf16 = (
            given_options(self._entry, trainer.args.optim_args) if self._entry else ({}, None)
        )
        self._converter: CheckpointConverter | None = None
        self._overrides = Overrides()
        self._binding: Binding | None = None

    @staticmethod
    def is_needed(trainer: Any) -> bool:
        """Whether the run has `optim=NAME`, or an optimizer in `optimizers=` that Trainer could not drive unaided."""
        optimizer = unwrap(trainer.optimizer)
        return chosen_entry(trainer.args) is not None or bool(
            capabilities_of(optimizer)
            and (optimizer.needs_integration or optimizer.defaults.get("compact_grads") or overlays_in(trainer.model))
        )

    def __enter__(self) -> None:
        trainer = self._trainer
        name = self._entry.name if self._entry else unwrap(trainer.optimizer).method
        capabilities = self._entry.capabilities if self._entry else capabilities_of(unwrap(trainer.optimizer))
        assert capabilities is not None
        refuse_unsupported_mode(trainer.accelerator, name, capabilities)
        if capabilities.second_order:
            _allow_second_derivatives(trainer.args, name)
        check_server(trainer, self._overrides)
        self._overrides.add(trainer, "call_model_init", lambda build, *args: prepare_model(build(*args), trainer.args))
        only_changes = self._entry is not None and saves_changes(self._entry, trainer.args.optim_args)
        self._checkpoints = Checkpoints(trainer, self._overrides, only_changes)
        self._converter = CheckpointConverter.in_folder(trainer, RESUMING_FROM.get(trainer))
        if self._converter is not None:
            self._converter.take_over(self._overrides)
        self._overrides.add(trainer, "create_optimizer", self._create_optimizer)
        trainer.callback_handler.callbacks.insert(0, self)

    def __exit__(self, *_: Any) -> None:
        self._overrides.remove()
        self._trainer.remove_callback(self)

    def _create_optimizer(self, original: Original, *args: Any, **kwargs: Any) -> Any:
        """Create the optimizer and bind it, since Trainer next wraps the model in DDP and loads a checkpoint."""
        if self._converter is not None:
            self._converter.before_sharding()
        self._checkpoints.before_optimizer(RESUMING_FROM.get(self._trainer))
        optimizer = original(*args, **kwargs)
        self._bind()
        return optimizer

    def _bind(self) -> Binding:
        trainer, entry, args = self._trainer, self._entry, self._trainer.args
        optimizer = unwrap(trainer.optimizer)
        if entry is not None and not (capabilities_of(optimizer) and optimizer.method == entry.name):
            raise OptionError(
                f"optim={entry.name!r} was asked for, but this Trainer would use {type(optimizer).__name__}. "
                "Remove `optimizers=` or the subclass's own create_optimizer, or change optim."
            )
        if self._binding is not None and self._binding.optimizer is optimizer:
            return self._binding
        if self._binding is not None:
            self._binding.remove()
        obstacle = "DataParallel copies the weights; launch one process per GPU" if args.n_gpu > 1 else None
        requested = self._given.get("compact_grads") if entry else False
        if (
            self._keep_bf16 is None
            and trainer.is_fsdp_enabled
            and trainer in RESUMING_FROM
            and was_upcast(RESUMING_FROM[trainer])
        ):
            self._keep_bf16 = False
        binding = self._binding = bind(
            trainer.accelerator, optimizer, trainer.model, trainer.model_wrapped, requested, obstacle, self._keep_bf16
        )
        self._overrides.on_removal(binding.remove)
        if args.max_grad_norm and args.max_grad_norm > 0:
            binding.refuse_scaling(f"max_grad_norm={args.max_grad_norm}")
        binding.set_accumulation(args.gradient_accumulation_steps, "gradient_accumulation_steps")
        binding.announce_passes()
        binding.overrides.add(trainer, "training_step", self._training_step)
        _load_as_saved(trainer, binding, self._converter)
        self._checkpoints.prepare(binding, RESUMING_FROM.get(trainer))
        if hasattr(trainer, "_mixed_mesh_grad_norm"):  # it would pass over the accelerator, and so over the binding
            binding.overrides.add(trainer, "_mixed_mesh_grad_norm", self._clip_on_mixed_meshes)
        for module, name in _CHUNKED_LOSSES.items():
            if function := getattr(sys.modules.get(module), name, None):
                binding.route_chunked_loss(function)
        follow_streaming(trainer, binding)
        if binding.capabilities.local:
            _use_the_average(trainer, binding)
        return binding

    def _training_step(self, original: Original, *args: Any, **kwargs: Any) -> Any:
        """Announce the pass. In an epoch's short last step, Trainer divides each loss by fewer micro-batches."""
        assert self._binding is not None
        passes = self._trainer.args.gradient_accumulation_steps
        with self._binding.training_pass(
            passes / getattr(self._trainer, "current_gradient_accumulation_steps", passes)
        ):
            return original(*args, **kwargs)

    def _clip_on_mixed_meshes(self, original: Original, model: Any, max_norm: float) -> Any:
        return self._trainer.accelerator.clip_grad_norm_(model.parameters(), max_norm)

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        binding = self._bind()
        self._checkpoints.begin()
        if self._entry is not None:
            steps = {"total_steps": state.max_steps or None, "warmup_steps": args.get_warmup_steps(state.max_steps)}
            binding.set_schedule(**{name: self._given.get(name, count) for name, count in steps.items()})

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        """Clear our gradients. Trainer clears only the model's, and a subclass may train a loss's parameters too."""
        self._bind().optimizer.zero_grad()

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._bind().finish()


with needs_extra("hf"):
    from transformers import TrainerCallback
    from transformers.trainer import Trainer


class _StatsCallback(TrainerCallback):  # type: ignore[misc]
    """Adds `stats()` to the logs. It comes last, so it knows whether Trainer will log this step anyway."""

    def __init__(self, trainer: Any, overrides: Overrides) -> None:
        self._trainer, self._overrides = trainer, overrides
        self._waiting: dict[str, float] = {}

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if capabilities_of(optimizer := unwrap(self._trainer.optimizer)):
            self._overrides.on_removal(on_new_stats(optimizer, self._waiting.update).remove)
            self._overrides.add(self._trainer, "log", self._log)

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._waiting and not control.should_log:
            # Not a subclass's `log`, which may report and reset its running averages. Callbacks write from rank 0.
            self._log(partial(Trainer.log, self._trainer), {})

    def _log(self, original: Any, logs: dict[str, float], *args: Any, **kwargs: Any) -> Any:
        logs.update(self._waiting)
        self._waiting.clear()
        return original(logs, *args, **kwargs)


def logging_stats(trainer: Any) -> Overrides:
    """Log each new `stats()` through this Trainer, until the result is removed."""
    overrides = Overrides()
    trainer.add_callback(callback := _StatsCallback(trainer, overrides))
    overrides.on_removal(partial(trainer.remove_callback, callback))
    return overrides
