"""Reading `TrainingArguments`."""

from typing import Any

from memopt_core import OptionError
from memopt_core.binding import Entry, parse_options, split_options


def _changed(args: Any, field: str) -> bool:
    from transformers import TrainingArguments

    return bool(getattr(args, field) != TrainingArguments.__dataclass_fields__[field].default)


def given_options(entry: Entry, optim_args: Any) -> tuple[dict[str, Any], bool]:
    """The optimizer's options, and `keep_bf16`, which is the adapters' own."""
    if not isinstance(optim_args, str):
        return parse_options(entry.schema, optim_args), False
    values = split_options(optim_args)
    if (keep_bf16 := values.pop("keep_bf16", "false").lower()) not in ("true", "false"):
        raise OptionError(f"keep_bf16 must be true or false; got {keep_bf16!r}.")
    return parse_options(entry.schema, values), keep_bf16 == "true"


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
    if _changed(args, "seed") and entry.takes("seed"):
        options["seed"] = args.seed
    options |= entry.schedule_options(total_steps=max(args.max_steps, 0))
    if args.optim_target_modules:
        raise OptionError(
            f"{entry.name} does not read optim_target_modules. Remove it, and freeze what must not train."
        )
    return options | given
