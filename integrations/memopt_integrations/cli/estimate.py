"""`memopt estimate`."""

import argparse
import json
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from memopt_core import REGISTRY, OptionError
from memopt_core.binding import (
    Footprint,
    adamw_footprint,
    footprint,
    format_bytes,
    lookup,
    parse_value,
    split_options,
    suggestion,
)

_COLUMNS = {"Weights": "weight_bytes", "Gradients": "grad_bytes", "State": "state_bytes", "Total": "total_bytes"}


def _options_by_method(names: Sequence[str], texts: Sequence[str]) -> dict[str, dict[str, Any]]:
    """An option goes to every method that takes it."""
    given = split_options(",".join(texts))
    specs = {name: lookup(name).schema.specs() for name in names}
    known = {option for taken in specs.values() for option in taken}
    for option in given.keys() - known:
        raise OptionError(f"{option!r} is no option of {', '.join(names)}. {suggestion(option, known)}")
    return {
        name: {option: parse_value(taken[option], text) for option, text in given.items() if option in taken}
        for name, taken in specs.items()
    }


def _as_json(footprints: dict[str, Footprint], memory: int | None) -> str:
    def fields(each: Footprint) -> dict[str, Any]:
        fits = {} if memory is None else {"fits": each.total_bytes <= memory}
        return each._asdict() | {"total_bytes": each.total_bytes} | fits

    return json.dumps({name: fields(each) for name, each in footprints.items()}, indent=2)


def _table(footprints: dict[str, Footprint], memory: int | None) -> list[str]:
    rows = [["Optimizer", *_COLUMNS, "" if memory is None else f"Fits in {format_bytes(memory)}"]]
    for name, each in footprints.items():
        room = None if memory is None else memory - each.total_bytes
        verdict = "" if room is None else "no" if room < 0 else f"yes, leaving {format_bytes(room)}"
        rows.append([name, *(format_bytes(getattr(each, field)) for field in _COLUMNS.values()), verdict])
    return ["{:12}{:>12}{:>12}{:>12}{:>12}   {}".format(*row).rstrip() for row in rows]


def _notes(model: Any, footprints: dict[str, Footprint], shards: int) -> list[str]:
    notes = ["Activations come on top, and grow with the batch and the sequence length."]
    if shards > 1:
        notes.append("So do the layers that FSDP2 has gathered at the time.")
    if getattr(model.config, "quantization_config", None):
        notes.append("The model is counted unquantised, since all of its weights would be trained.")
    for name, each in footprints.items():
        if each.extra_bytes:
            notes.append(f"{name}'s total includes {format_bytes(each.extra_bytes)} for its Hessian probes.")
        if each.unsharded_because:
            notes.append(f"{name} is shown unsharded: {each.unsharded_because}.")
    return notes


def _title(model: nn.Module, shards: int) -> str:
    weights, dtype = sum(param.numel() for param in model.parameters()), str(model.dtype).removeprefix("torch.")
    where = f"; for each of {shards} shards" if shards > 1 else ""
    return f"{type(model).__name__}, {weights:,} weights in {dtype}{where}"


def estimate(args: argparse.Namespace) -> str:
    options = _options_by_method([name for name in args.optim or REGISTRY if name != "adamw"], args.optim_args)
    from memopt_integrations._meta.model import meta_model  # slow to import, so the options are checked first

    model = meta_model(args.model, args.dtype and getattr(torch, args.dtype), args.trust_remote_code)
    footprints = {"adamw": adamw_footprint(model, args.shards)}
    footprints |= {name: footprint(name, model, args.shards, **own) for name, own in options.items()}
    if args.json:
        return _as_json(footprints, args.memory)
    table, notes = _table(footprints, args.memory), _notes(model, footprints, args.shards)
    return "\n".join([_title(model, args.shards), "", *table, "", *notes])
