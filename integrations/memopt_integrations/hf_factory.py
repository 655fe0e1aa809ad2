"""An optimizer from `TrainingArguments`, for `Trainer(optimizers=...)`. This module patches nothing."""

from typing import Any

from torch import nn

from memopt_core import MemoptOptimizer, OptionError
from memopt_core.binding import announce_summary, lookup, parse_options
from memopt_integrations._hf.arguments import options_from


def make_optimizer(name: str, model: nn.Module, args: Any, **options: Any) -> MemoptOptimizer[Any]:
    """Build the optimizer that `optim=name` would, for `Trainer(optimizers=(optimizer, None))`.

    An unpatched `Trainer` cannot send compact gradients between processes, so they are off by default.

    Args:
        name: A name in `REGISTRY`.
        model: The model to train.
        args: The `TrainingArguments` to read options from.
        **options: The method's options, which win over `args`.
    """
    from transformers import Trainer  # not above: with `memopt enable`, this import leads back here

    entry = lookup(name)
    options = options_from(entry, args, parse_options(entry.schema, args.optim_args) | options)
    no_decay = {name for name, _ in model.named_parameters()} - set(Trainer.get_decay_parameter_names(None, model))
    optimizer = entry.create(model, no_decay=no_decay, **options)
    if args.should_log:
        announce_summary(optimizer)
    if optimizer.needs_integration:
        optimizer.remove_hooks()
        raise OptionError(
            f"An unpatched Trainer would not clip, differentiate or synchronise as {name} needs with these options. "
            f"Import memopt_integrations.hf and pass optim={name!r} instead."
        )
    return optimizer
