"""An optimizer from `TrainingArguments`, for `Trainer(optimizers=...)`. This module patches nothing."""

from collections.abc import Collection
from typing import Any

from torch import nn

from memopt_core import MemoptOptimizer, OptionError
from memopt_core.binding import Entry, announce_summary, lookup, parse_options


def _changed(args: Any, field: str) -> bool:
    from transformers import TrainingArguments

    return bool(getattr(args, field) != TrainingArguments.__dataclass_fields__[field].default)


def options_from(entry: Entry, args: Any, given: dict[str, Any]) -> dict[str, Any]:
    """Trainer's own settings, overridden by the `given` ones."""
    options = {"lr": args.learning_rate, "weight_decay": args.weight_decay}
    beta_fields = ("adam_beta1", "adam_beta2")
    for name, fields in (("betas", beta_fields), ("eps", ("adam_epsilon",))):
        changed = [field for field in fields if _changed(args, field)]
        if changed and not entry.takes(name):
            raise OptionError(f"{entry.name} has no use for {changed[0]}. Remove that argument.")
    if any(_changed(args, field) for field in beta_fields):
        defaults = zip(beta_fields, entry.schema.spec("betas").default, strict=True)
        options["betas"] = tuple(getattr(args, field) if _changed(args, field) else ours for field, ours in defaults)
    if _changed(args, "adam_epsilon"):
        options["eps"] = args.adam_epsilon
    options |= entry.schedule_options(total_steps=max(args.max_steps, 0))
    if args.optim_target_modules:
        raise OptionError(
            f"{entry.name} does not read optim_target_modules. Remove it, and freeze what must not train."
        )
    return options | given


def build(
    entry: Entry, model: nn.Module, args: Any, decaying: Collection[str], options: dict[str, Any]
) -> MemoptOptimizer[Any]:
    no_decay = {name for name, _ in model.named_parameters()} - set(decaying)
    optimizer = entry.create(model, no_decay=no_decay, **options)
    if args.should_log:
        announce_summary(optimizer)
    return optimizer


def make_optimizer(name: str, model: nn.Module, args: Any, **options: Any) -> MemoptOptimizer[Any]:
    """Read `args` as `optim=name` would; keyword options win. Pass `optimizers=(optimizer, None)`.

    An unpatched `Trainer` cannot send compact gradients between processes, so they are off by default.
    """
    from transformers import Trainer  # not above: with `memopt enable`, this import leads back here

    entry = lookup(name)
    options = options_from(entry, args, parse_options(entry.schema, args.optim_args) | options)
    optimizer = build(entry, model, args, Trainer.get_decay_parameter_names(None, model), options)
    if optimizer.needs_adapter:
        optimizer.remove_hooks()
        raise OptionError(
            f"An unpatched Trainer would not clip, differentiate or synchronise as {name} needs with these options. "
            f"Import memopt_integrations.hf and pass optim={name!r} instead."
        )
    return optimizer
