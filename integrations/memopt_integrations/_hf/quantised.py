"""Letting `Trainer` and TRL take a quantised model that has no peft adapters."""

import inspect
import sys
from typing import Any

from memopt_core import OptionError
from memopt_core.binding import UNSHARDABLE, Original, Overrides, frozen_copy, overlays_in, refuse_beside_adapters
from memopt_integrations._hf.arguments import chosen_entry, given_options, options_from

# TRL's trainers that load the base a second time, as their reference.
_WITH_REFERENCE = {f"trl.trainer.{name}_trainer" for name in ("dpo", "kto", "grpo", "rloo")}


def prepare_model(model: Any, args: Any) -> Any:
    """Give a quantised model its trainable parameters now, since Trainer loads a checkpoint before any optimizer."""
    if (entry := chosen_entry(args)) is not None and entry.prepare_quantised is not None:
        entry.prepare(model, options_from(entry, args, given_options(entry, args.optim_args)[0]))
    return model


def _refuse_unsupported(args: Any) -> None:
    if args.fsdp or args.distributed_state.distributed_type.name == "FSDP":
        raise OptionError(f"A quantised model cannot be trained here: {UNSHARDABLE}.")
    for flag in ("sync_ref_model", "use_vllm"):
        if getattr(args, flag, False):
            raise OptionError(f"{flag}=True copies weights, and a quantised model's never change. Turn it off.")


def initialise(original: Original, trainer: Any, *args: Any, **kwargs: Any) -> None:
    """Run `Trainer.__init__`, past its refusal of a quantised model if we can train this one."""
    given = inspect.signature(original).bind_partial(trainer, *args, **kwargs).arguments
    settings, own_optimizer = given.get("args"), (given.get("optimizers") or [None])[0]
    refuse_beside_adapters(given.get("model"))
    entry = settings and chosen_entry(settings)
    if own_optimizer is None and not (entry and entry.prepare_quantised):
        original(trainer, *args, **kwargs)
        return

    def admit(model: Any) -> Any:
        is_plain = hasattr(model, "modules") and not hasattr(model, "_orig_mod")  # Trainer wants to compile it itself
        if is_plain and overlays_in(prepare_model(model, settings) if entry else model):
            if settings is not None:
                _refuse_unsupported(settings)
            overrides.set(model, "_hf_peft_config_loaded", True)
        return model

    with Overrides() as overrides:
        overrides.add(trainer, "call_model_init", lambda build, *args, **kwargs: admit(build(*args, **kwargs)))
        admit(given.get("model"))
        original(trainer, *args, **kwargs)


def _reference(model: Any) -> Any:
    reference = frozen_copy(model)
    if not hasattr(reference, "_hf_hook"):  # an earlier Trainer's `forward` would go on calling the trained model
        for name in ("forward", "_original_forward", "_is_accelerate_prepared"):
            vars(reference).pop(name, None)
    return reference


def share_base_with_reference(kind: type[Any]) -> None:
    """Make this subclass of Trainer take a frozen copy that shares the quantised base, where it would load one."""

    def build(original: Original, trainer: Any, *args: Any, **kwargs: Any) -> None:
        def load(load_model: Original, *args: Any, **kwargs: Any) -> Any:
            has_changes = "model" in vars(trainer) and overlays_in(trainer.model)
            return _reference(trainer.model) if has_changes else load_model(*args, **kwargs)

        with Overrides().add(module, "create_model_from_path", load):
            original(trainer, *args, **kwargs)

    module = sys.modules.get(kind.__module__)
    if kind.__module__ in _WITH_REFERENCE and hasattr(module, "create_model_from_path"):
        Overrides().add(kind, "__init__", build)
    for subclass in kind.__subclasses__():
        share_base_with_reference(subclass)
