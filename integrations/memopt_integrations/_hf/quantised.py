"""Letting `Trainer` and TRL take a quantised model that has no peft adapters."""

import inspect
from typing import Any

from memopt_core import OptionError
from memopt_core.binding import UNSHARDABLE, Original, Overrides, overlays_in, refuse_beside_adapters
from memopt_integrations._hf.arguments import chosen_entry, given_options, options_from
from memopt_integrations._hf.tokens import note_added_tokens


def prepare_model(model: Any, args: Any) -> Any:
    """Give a quantised model its trainable parameters now, since Trainer loads a checkpoint before any optimizer."""
    if (entry := chosen_entry(args)) is not None and entry.prepare_quantised is not None:
        entry.prepare(model, options_from(entry, args, given_options(entry, args.optim_args)[0]))
    return model


def _refuse_unsupported(args: Any) -> None:
    if args.fsdp or args.distributed_state.distributed_type.name == "FSDP":
        raise OptionError(f"A quantised model cannot be trained here: {UNSHARDABLE}.")
    if getattr(args, "sync_ref_model", False):
        raise OptionError("sync_ref_model=True copies weights, and a quantised model's never change. Turn it off.")


def bound_arguments(initialise: Original, *args: Any, **kwargs: Any) -> inspect.BoundArguments:
    """Return a trainer's arguments, without any `PeftModel` whose frozen adapter has become part of the base."""
    bound = inspect.signature(initialise).bind_partial(*args, **kwargs)
    model, settings = bound.arguments.get("model"), bound.arguments.get("args")
    if hasattr(model, "get_base_model") and settings is not None and overlays_in(prepare_model(model, settings)):
        bound.arguments["model"] = model.get_base_model()  # type: ignore[union-attr]
    return bound


def initialise(original: Original, trainer: Any, *args: Any, **kwargs: Any) -> None:
    """Run `Trainer.__init__`, past its refusal of a quantised model if we can train this one."""
    given = (bound := bound_arguments(original, trainer, *args, **kwargs)).arguments
    settings, own_optimizer = given.get("args"), (given.get("optimizers") or [None])[0]
    refuse_beside_adapters(given.get("model"))
    entry = settings and chosen_entry(settings)
    if own_optimizer is None and not entry:
        original(*bound.args, **bound.kwargs)
        return

    def admit(model: Any) -> Any:
        if entry and entry.takes("new_tokens"):
            note_added_tokens(model, given.get("processing_class") or given.get("tokenizer"))
        if entry and not entry.prepare_quantised and own_optimizer is None and model is not None:
            entry.prepare(model, {})  # Trainer refuses a quantised model too, but knows of no remedy besides adapters
            return model
        is_plain = hasattr(model, "modules") and not hasattr(model, "_orig_mod")  # Trainer wants to compile it itself
        if is_plain and overlays_in(prepare_model(model, settings) if entry else model):
            if settings is not None:
                _refuse_unsupported(settings)
            overrides.set(model, "_hf_peft_config_loaded", True)
        return model

    with Overrides() as overrides:
        overrides.add(trainer, "call_model_init", lambda build, *args, **kwargs: admit(build(*args, **kwargs)))
        admit(given.get("model"))
        original(*bound.args, **bound.kwargs)
