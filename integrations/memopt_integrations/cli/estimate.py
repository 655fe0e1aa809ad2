"""`memopt estimate`."""

import argparse
from collections.abc import Sequence
from typing import Any

import torch

from memopt_core import REGISTRY, OptionError
from memopt_core.binding import (
    lookup,
    parse_value,
    split_options,
    suggestion,
)
from memopt_integrations._extras import needs_extra

with needs_extra("hf"):
    from memopt_integrations._meta.diffusion import diffusion_folder, diffusion_model, is_diffusion_model
    from memopt_integrations._meta.model import meta_model
    from memopt_integrations._sizing.advice import recommend
    from memopt_integrations._sizing.peers import PEERS
    from memopt_integrations._sizing.quantised import QUANTISED, method_of
    from memopt_integrations._sizing.rows import Sizer
    from memopt_integrations._sizing.workload import Workload, checked_length
    from memopt_integrations.cli.estimate_output import as_json, as_text


def _options_by_method(names: Sequence[str], texts: Sequence[str]) -> dict[str, dict[str, Any]]:
    """Parse the options, and give each to every method that takes it."""
    given = split_options(",".join(texts))
    specs = {name: lookup(method_of(name)).schema.specs() for name in names}
    known = {option for taken in specs.values() for option in taken}
    for option in given.keys() - known:
        raise OptionError(f"{option!r} is no option of {', '.join(names)}. {suggestion(option, known)}")
    return {
        name: {option: parse_value(taken[option], text) for option, text in given.items() if option in taken}
        for name, taken in specs.items()
    }


def _workload(model: Any, args: argparse.Namespace) -> Workload | None:
    sizes = args.batch_size, args.sequence_length
    if not any((*sizes, args.gradient_checkpointing, args.chunked_loss, args.autocast, args.device)):
        return None
    if is_diffusion_model(model):
        raise OptionError("A diffusers model is estimated without activations. Leave out the flags that add them.")
    if args.chunked_loss and (model.config.is_encoder_decoder or not model.can_generate()):
        raise OptionError(f"--chunked-loss is for causal language models, which {type(model).__name__} is not.")
    if args.gradient_checkpointing and not model.supports_gradient_checkpointing:
        raise OptionError(f"{type(model).__name__} has no gradient checkpointing. Leave out that flag.")
    return Workload(
        args.batch_size or 1,
        checked_length(model, args.sequence_length),
        args.gradient_checkpointing,
        args.autocast and getattr(torch, args.autocast),
        args.device or ("cuda" if torch.cuda.is_available() else "cpu"),
        args.chunked_loss,
    )


def estimate(args: argparse.Namespace) -> str:
    ours = [name for name in args.optim or REGISTRY if name not in ("adamw", *PEERS)]
    methods = _options_by_method(ours, args.optim_args)
    dtype, folder = args.dtype and getattr(torch, args.dtype), diffusion_folder(args.model)
    model = meta_model(args.model, dtype, args.trust_remote_code) if folder is None else diffusion_model(folder, dtype)
    sizer, workload = Sizer(model, args.shards), _workload(model, args)
    # A script written for the earlier JSON may take each of its keys for an optimizer's name.
    shows_more = workload or not args.json
    more = [name for name in (*QUANTISED, *PEERS) if (name in args.optim if args.optim else shows_more)]
    advice = None if args.memory is None else recommend(sizer, methods, workload, args.memory)
    more += [advice.name] if advice and advice.name and shows_more else []
    options = {name: methods.get(name, methods.get(method_of(name), {})) for name in ("adamw", *methods, *more)}
    rows = {name: sizer.row(name, given, workload) for name, given in options.items()}
    return as_json(rows, args.memory, advice) if args.json else as_text(sizer, workload, rows, args.memory, advice)
