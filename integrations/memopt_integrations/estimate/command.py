"""The command's flags, and its table or JSON."""

import argparse
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, cast

import torch

from memopt_core import REGISTRY, OptionError
from memopt_core.binding import format_bytes, lookup, parse_value, split_options, suggestion
from memopt_integrations.base.model import holds_diffusers, is_diffusion_model, meta_diffusion_model, meta_model
from memopt_integrations.estimate.advice import Advice, Setting, given_options, recommend
from memopt_integrations.estimate.peers import PEERS, QUANTISED, Packing, bits_of, method_of
from memopt_integrations.estimate.rows import Options, Row, Sizer
from memopt_integrations.estimate.trace import Workload, positions_of

_USUAL_LENGTH = 512
_COLUMNS = {"Weights": "weight_bytes", "Gradients": "grad_bytes", "State": "state_bytes", "Total": "total_bytes"}


def _options_by_method(names: Sequence[str], texts: Sequence[str]) -> dict[str, Options]:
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


def _checked_length(model: Any, length: int | None) -> int:
    limit = positions_of(model)
    if length is None:
        return min(_USUAL_LENGTH, limit or _USUAL_LENGTH)
    is_rotary = any("rotary" in name.lower() for name, _ in model.named_modules())
    if limit and length > limit and not is_rotary:
        raise OptionError(f"{type(model).__name__} has {limit} positions. Give a --sequence-length up to that.")
    return length


def _workload(model: Any, args: argparse.Namespace) -> Workload | None:
    sizes = args.batch_size, args.sequence_length, args.accumulation
    if not any((*sizes, args.gradient_checkpointing, args.chunked_loss, args.autocast, args.device)):
        return None
    if is_diffusion_model(model):
        raise OptionError("A diffusers model is estimated without activations. Leave out the flags that add them.")
    if args.chunked_loss and (model.config.is_encoder_decoder or not model.can_generate()):
        raise OptionError(f"--chunked-loss is for causal language models, which {type(model).__name__} is not.")
    if args.gradient_checkpointing and not model.supports_gradient_checkpointing:
        raise OptionError(f"{type(model).__name__} has no gradient checkpointing. Leave out that flag.")
    device = args.device or ("cuda" if torch.cuda.is_available() else "cpu")
    usual = torch.bfloat16 if device == "cuda" and model.dtype == torch.bfloat16 else None  # as with `bf16=True`
    return Workload(
        args.batch_size or 1,
        _checked_length(model, args.sequence_length),
        args.gradient_checkpointing,
        getattr(torch, args.autocast) if args.autocast else usual,
        device,
        args.chunked_loss,
        (args.accumulation or 1) > 1,
    )


def _as_json(rows: dict[str, Row], memory: int | None, advice: Advice | None) -> str:
    def fields(name: str, row: Row) -> dict[str, Any]:
        chosen = advice if advice and advice.name == name else None
        optional = {
            "peak_bytes": row.peak_bytes,
            "fits": None if memory is None else row.needed_bytes <= memory,
            "others_method": PEERS.get(name),
            "base_bits": bits_of(name),
            "recommended": chosen and chosen.arguments,
            "recommended_bytes": chosen and chosen.needed_bytes,
            "longest_sequence": chosen and chosen.longest_sequence,
            "recommended_dtype": chosen and str(chosen.dtype).removeprefix("torch."),
        }
        always = row.footprint._asdict() | {"total_bytes": row.footprint.total_bytes}
        return always | {key: value for key, value in optional.items() if value is not None}

    return json.dumps({name: fields(name, row) for name, row in rows.items()}, indent=2)


def _table(rows: dict[str, Row], memory: int | None, traced: bool, saved: Packing | None) -> list[str]:
    heads = [*_COLUMNS, "Peak"] if traced else list(_COLUMNS)
    lines = [["Optimizer", *heads, "" if memory is None else f"Fits in {format_bytes(memory)}"]]
    for name, row in rows.items():
        room = None if memory is None else memory - row.needed_bytes
        verdict = "" if room is None else "no" if room < 0 else f"yes, leaving {format_bytes(room)}"
        if verdict.startswith("yes") and saved and not saved.is_trained_by(name):
            verdict = "from the unquantised checkpoint"
        sizes = [*(getattr(row.footprint, field) for field in _COLUMNS.values()), row.needed_bytes][: len(heads)]
        lines.append([f"{name} *" if name in PEERS else name, *map(format_bytes, sizes), verdict])
    layout = "{:{width}}" + "{:>12}" * len(heads) + "   {}"
    width = max(len(line[0]) for line in lines)
    return [layout.format(*line, width=width).rstrip() for line in lines]


def _notes(sizer: Sizer, workload: Workload | None, rows: dict[str, Row]) -> list[str]:
    notes = [f"* {name} is not memopt's: {PEERS[name]}." for name in rows if name in PEERS]
    if workload is None:
        flags = "" if is_diffusion_model(sizer.model) else " Give --batch-size and --sequence-length to add them."
        notes.append(f"Activations come on top, and often decide.{flags}")
        if sizer.shards > 1:
            notes.append("So do the layers that FSDP2 has gathered at the time.")
    else:
        flag = "" if workload.accumulates else " If you accumulate gradients, give --accumulation."
        notes.append(f"The peak has activations, logits and temporaries.{flag}")
        if not workload.chunked_loss and type(sizer.model).__name__.endswith("ForCausalLM"):
            notes.append("TRL's SFTTrainer never holds all logits. For that, add --chunked-loss.")
        if workload.chunked_loss:
            head = format_bytes(cast(Any, sizer.model).get_output_embeddings().weight.nbytes)
            notes.append(
                f"Liger's and Cut Cross-Entropy's losses form the head's whole gradient, of {head}, in each pass "
                "of any method that trains the head. Over a quantised base, and with layers=linear, it is frozen."
            )
        if hasattr(sizer.model.config, "vision_config") and sizer.model.main_input_name == "input_ids":
            notes.append("That is for text alone. Images come on top.")
        if workload.device == "cuda":
            notes.append("CUDA's kernels are imitated. Its context and the allocator's gaps come on top.")
        else:
            notes.append("These are a CPU's kernels. For a GPU, add --device cuda.")
    bases = {4: "NF4 weights", 8: "int8 weights"}
    notes += [f"{row} is optim={name!r} over {bases[bits]}." for row, (name, bits) in QUANTISED.items() if row in rows]
    if saved := Packing.of_checkpoint(sizer.model):
        usable = ", ".join(filter(saved.is_trained_by, rows)) or "no row shown"
        notes.append(f"This checkpoint is quantised, and {usable} can train it. The others need the unquantised one.")
        if saved.bits and saved.library != "bitsandbytes":
            notes.append(f"Its {saved.library} weights are counted as bitsandbytes would store them.")
    for name, (each, _, passing) in rows.items():
        if passing:
            notes.append(f"{name} also needs {format_bytes(passing)} for one dense gradient at a time.")
        if each.extra_bytes:
            notes.append(f"{name}'s total includes {format_bytes(each.extra_bytes)} for its Hessian probes.")
        if each.unsharded_because:
            notes.append(f"{name} is shown unsharded: {each.unsharded_because}.")
    return notes


def _title(sizer: Sizer, workload: Workload | None) -> list[str]:
    model: Any = sizer.model
    weights = sum(param.numel() for param in model.parameters())
    where = f"; for each of {sizer.shards} shards" if sizer.shards > 1 else ""
    lines = [f"{type(model).__name__}, {weights:,} weights in {sizer.dtype}{where}"]
    lines += ["The weights include those of a reference model"] * sizer.has_reference
    if workload:
        length = "" if model.main_input_name == "pixel_values" else f" of {workload.sequence_length:,} tokens"
        lines.append(
            f"Batch size {workload.batch_size}{length}, on {workload.device}"
            + (", with gradient checkpointing" if workload.checkpointing else "")
            + (", with accumulation" if workload.accumulates else "")
            + (", with a chunked loss" if workload.chunked_loss else "")
            + (f", under autocast to {workload.autocast}" if workload.autocast else "")
        )
    return [line.replace("torch.", "") for line in lines]


def estimate(args: argparse.Namespace) -> str:
    """Return what `memopt estimate` prints for these arguments."""
    ours = [name for name in args.optim or REGISTRY if name not in ("adamw", *PEERS)]
    methods = _options_by_method(ours, args.optim_args)
    dtype = args.dtype and getattr(torch, args.dtype)
    if holds_diffusers(folder := Path(args.model).expanduser()):
        model = meta_diffusion_model(folder, dtype)
    else:
        model = meta_model(args.model, dtype, args.trust_remote_code)
    sizer, workload = Sizer(model, args.shards, args.reference), _workload(model, args)
    asked = Setting(sizer, workload, args.accumulation or 1)
    advice = None if args.memory is None else recommend(asked, methods, args.memory)
    names = ["adamw", *methods, *(name for name in (*QUANTISED, *PEERS) if not args.optim or name in args.optim)]
    names += [advice.name] if advice and advice.name else []
    rows = {name: sizer.row(name, given_options(methods, name), workload) for name in names}
    if args.json:
        return _as_json(rows, args.memory, advice)
    table = _table(rows, args.memory, workload is not None, Packing.of_checkpoint(model))
    ending = ["", advice.text] if advice else []
    return "\n".join([*_title(sizer, workload), "", *table, "", *_notes(sizer, workload, rows), *ending])
