"""What stays attached to a `Trainer` for the length of one `train()` call."""

from typing import Any

from memopt_core import REGISTRY, OptionError
from memopt_core.local.files import loading_own_state, save_worker
from memopt_core.local.rounds import LocalTraining
from memopt_core.option_text import parse_options
from memopt_core.registry import Entry
from memopt_core.state import unwrap
from memopt_integrations.binding import Binding, Original, refuse_unsupported_mode
from memopt_integrations.extras import needs_extra
from memopt_integrations.hf_names import require
from memopt_integrations.overrides import Overrides

with needs_extra("hf"):
    from transformers import TrainerCallback


def chosen_entry(args: Any) -> Entry | None:
    return REGISTRY.get(getattr(args.optim, "value", args.optim))


def _allow_second_derivatives(args: Any, name: str) -> None:
    if args.torch_compile or args.n_gpu > 1:
        raise OptionError(f"{name} needs second derivatives. Turn torch_compile off, and use one process per GPU.")
    switch = "activation_checkpointing" if hasattr(args, "activation_checkpointing") else "gradient_checkpointing"
    if getattr(args, switch):
        options = {"use_reentrant": False} | (getattr(args, f"{switch}_kwargs") or {})
        if options["use_reentrant"]:
            raise OptionError(f"{name} needs {switch}_kwargs={{'use_reentrant': False}}.")
        setattr(args, f"{switch}_kwargs", options)


def _use_the_average(trainer: Any, optimizer: LocalTraining, overrides: Overrides) -> None:
    """Evaluate and save the workers' average, and keep each worker's own state beside it."""

    def on_the_average(original: Original, *args: Any, **kwargs: Any) -> Any:
        with optimizer.averaged():
            return original(*args, **kwargs)

    def save(original: Original, folder: str) -> None:
        original(folder)
        save_worker(optimizer, folder)

    def load(original: Original, folder: str) -> None:
        with loading_own_state(optimizer, [folder]):
            original(folder)

    methods = dict.fromkeys(("evaluate", "predict", "_save_checkpoint"), on_the_average)
    for name, method in (
        methods | {"_save_optimizer_and_scheduler": save, "_load_optimizer_and_scheduler": load}
    ).items():
        require(type(trainer), name)
        overrides.add(trainer, name, method)


class TrainerRun(TrainerCallback):  # type: ignore[misc]
    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._entry = chosen_entry(trainer.args)
        self._given = parse_options(self._entry.schema, trainer.args.optim_args) if self._entry else {}
        self._overrides = Overrides()
        self._binding: Binding | None = None

    @staticmethod
    def is_needed(trainer: Any) -> bool:
        """For `optim=NAME`, and for an optimizer in `optimizers=` that Trainer could not drive unaided."""
        return chosen_entry(trainer.args) is not None or getattr(unwrap(trainer.optimizer), "needs_adapter", False)

    def __enter__(self) -> None:
        trainer = self._trainer
        entry = self._entry or REGISTRY.get(getattr(unwrap(trainer.optimizer), "method", ""))
        refuse_unsupported_mode(trainer.accelerator, entry.name if entry else "LocalOptimizer")
        if entry is not None and entry.second_order:
            _allow_second_derivatives(trainer.args, entry.name)
        self._overrides.add(trainer, "create_optimizer", self._create_optimizer)
        trainer.callback_handler.callbacks.insert(0, self)

    def __exit__(self, *_: Any) -> None:
        self._overrides.remove()
        self._trainer.remove_callback(self)

    def _create_optimizer(self, original: Original, *args: Any, **kwargs: Any) -> Any:
        """Bind here, because Trainer wraps the model in DDP and loads a checkpoint straight afterwards."""
        optimizer = original(*args, **kwargs)
        self._bind()
        return optimizer

    def _bind(self) -> Binding:
        trainer, entry, args = self._trainer, self._entry, self._trainer.args
        optimizer = unwrap(trainer.optimizer)
        if entry is not None and not isinstance(optimizer, entry.optimizer):
            raise OptionError(
                f"optim={entry.name!r} was asked for, but this Trainer would use {type(optimizer).__name__}. "
                "Remove `optimizers=` or the subclass's own create_optimizer, or change optim."
            )
        if self._binding is not None and self._binding.optimizer is optimizer:
            return self._binding
        if self._binding is not None:
            self._binding.remove()
        binding = self._binding = Binding(trainer.accelerator, optimizer, trainer.model)
        self._overrides.on_removal(binding.remove)
        if args.max_grad_norm and args.max_grad_norm > 0 and hasattr(binding.inner, "refuse_scaling"):
            binding.inner.refuse_scaling(f"max_grad_norm={args.max_grad_norm}")
        obstacle = "DataParallel copies the weights; launch one process per GPU" if args.n_gpu > 1 else None
        binding.start(trainer.model_wrapped, self._given.get("compact_grads") if entry else False, obstacle)
        if isinstance(optimizer, LocalTraining):
            _use_the_average(trainer, optimizer, binding.overrides)
        return binding

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        optimizer = self._bind().optimizer
        if self._entry is not None:
            steps = {"total_steps": state.max_steps, "warmup_steps": args.get_warmup_steps(state.max_steps)}
            optimizer.set_options(**self._entry.schedule_options(**steps | self._given))
        optimizer.zero_grad()

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        """Trainer has just called `model.zero_grad()`, also if the scaler skipped the step."""
        self._bind().optimizer.zero_grad()

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if isinstance(optimizer := self._bind().optimizer, LocalTraining):
            optimizer.finish_round()
