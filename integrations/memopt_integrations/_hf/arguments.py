"""Reading `TrainingArguments`."""

from typing import Any

from memopt_core import REGISTRY, OptionError
from memopt_core.binding import Entry, OptionSpec, parse_options

_KEEP_BF16 = OptionSpec("keep_bf16", bool, False, (), "Keep bf16 weights under FSDP2", False, False, {})
_SAVE = OptionSpec("save", str, "whole", ("whole", "changes"), "What Trainer's checkpoints hold", False, False, {})


def chosen_entry(args: Any) -> Entry | None:
    return REGISTRY.get(getattr(args.optim, "value", args.optim))


def _changed(args: Any, field: str) -> bool:
    from transformers import TrainingArguments

    return bool(getattr(args, field) != TrainingArguments.__dataclass_fields__[field].default)


def given_options(entry: Entry, optim_args: Any) -> tuple[dict[str, Any], bool | None]:
    """Return the optimizer's options from text or a mapping, and `keep_bf16`, which no optimizer takes."""
    options = parse_options(entry.schema, optim_args, extra=[_KEEP_BF16, _SAVE])
    options.pop("save", None)
    return options, options.pop("keep_bf16", None)


def saves_changes(entry: Entry, optim_args: Any) -> bool:
    """Return whether `save=changes` is among the options."""
    is_asked: bool = parse_options(entry.schema, optim_args, extra=[_KEEP_BF16, _SAVE]).get("save") == "changes"
    if is_asked and not entry.capabilities.compact:
        able = [name for name, each in REGISTRY.items() if each.capabilities.compact]
        raise OptionError(
            f"{entry.name} changes every weight, so save=changes would save nothing. Remove it, or use one of "
            f"{', '.join(able)}."
        )
    return is_asked


def options_from(entry: Entry, args: Any, given: dict[str, Any]) -> dict[str, Any]:
    """Return the options that Trainer's own settings imply, overridden by the `given` ones."""
    options = {"lr": args.learning_rate, "weight_decay": args.weight_decay}
    if entry.own_rate and args.learning_rate == type(args).__dataclass_fields__["learning_rate"].default:
        options["lr"] = entry.own_rate  # Trainer's own is meant for AdamW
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
    if _changed(args, "seed") and entry.takes("seed"):
        options["seed"] = args.seed
    options |= entry.schedule_options(total_steps=max(args.max_steps, 0))
    if args.optim_target_modules:
        raise OptionError(
            f"{entry.name} does not read optim_target_modules. Remove it, and freeze what must not train."
        )
    return options | given
