"""What `memopt estimate` prints."""

import json
from typing import Any

from memopt_core.binding import format_bytes
from memopt_integrations._meta.diffusion import is_diffusion_model
from memopt_integrations._sizing.advice import Advice
from memopt_integrations._sizing.peers import PEERS
from memopt_integrations._sizing.quantised import QUANTISED, Packing, bits_of
from memopt_integrations._sizing.rows import Row, Sizer
from memopt_integrations._sizing.workload import Workload

_COLUMNS = {"Weights": "weight_bytes", "Gradients": "grad_bytes", "State": "state_bytes", "Total": "total_bytes"}


def as_json(rows: dict[str, Row], memory: int | None, advice: Advice | None) -> str:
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
        notes.append(
            "The peak has activations, logits and temporaries. With accumulation, add the gradients once more."
        )
        if not workload.chunked_loss and type(sizer.model).__name__.endswith("ForCausalLM"):
            notes.append("TRL's SFTTrainer never holds all logits. For that, add --chunked-loss.")
        if (
            hasattr(getattr(sizer.model, "config", None), "vision_config")
            and sizer.model.main_input_name == "input_ids"
        ):
            notes.append("That is for text alone. Images come on top.")
        if workload.device == "cuda":
            notes.append("CUDA's kernels are imitated. Its context and the allocator's gaps come on top.")
        else:
            notes.append("These are a CPU's kernels. For a GPU, add --device cuda.")
    bases = {4: "NF4 weights", 8: "int8 weights"}
    notes += [
        f"{name} is optim={QUANTISED[name][0]!r} over {bases[QUANTISED[name][1]]}."
        for name in rows
        if name in QUANTISED
    ]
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
    if workload:
        length = "" if model.main_input_name == "pixel_values" else f" of {workload.sequence_length:,} tokens"
        lines.append(
            f"Batch size {workload.batch_size}{length}, on {workload.device}"
            + (", with gradient checkpointing" if workload.checkpointing else "")
            + (", with a chunked loss" if workload.chunked_loss else "")
            + (f", under autocast to {workload.autocast}" if workload.autocast else "")
        )
    return [line.replace("torch.", "") for line in lines]


def as_text(
    sizer: Sizer, workload: Workload | None, rows: dict[str, Row], memory: int | None, advice: Advice | None
) -> str:
    table = _table(rows, memory, workload is not None, Packing.of_checkpoint(sizer.model))
    ending = ["", advice.text] if advice else []
    return "\n".join([*_title(sizer, workload), "", *table, "", *_notes(sizer, workload, rows), *ending])
