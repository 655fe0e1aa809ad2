"""The least change of settings with which a method fits."""

import copy
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from memopt_core import REGISTRY, OptionError
from memopt_core.binding import format_bytes
from memopt_integrations._sizing.quantised import QUANTISED, Packing, bits_of
from memopt_integrations._sizing.recipe import Choice, code, options_text, training_arguments
from memopt_integrations._sizing.rows import Sizer
from memopt_integrations._sizing.workload import Workload

_USABLE = 0.9  # the rest is for the estimate's error, the allocator's gaps and the device's own needs
# In the order of what they cost in quality and convenience. Each keeps those before it.
_LEANER = (("compress_heads", True), ("grad_storage", "int8"), ("grad_storage", "release"))

Candidate = tuple[str, dict[str, Any]]


class Setting(NamedTuple):
    sizer: Sizer
    workload: Workload | None
    accumulation: int = 1


class Advice(NamedTuple):
    name: str | None
    arguments: dict[str, Any]  # for `TrainingArguments`
    text: str
    dtype: torch.dtype | None = None


def _settings(sizer: Sizer, workload: Workload | None) -> Iterator[Setting]:
    """Yield settings from those asked for to the leanest. Each keeps the changes before it."""
    model: Any = sizer.model
    yield Setting(sizer, workload)
    if workload and not workload.checkpointing and model.supports_gradient_checkpointing:
        yield Setting(sizer, workload := replace(workload, checkpointing=True))
    if workload:
        size = workload.batch_size
        while size > 1:
            size = next(smaller for smaller in range(size // 2, 0, -1) if workload.batch_size % smaller == 0)
            yield Setting(sizer, replace(workload, batch_size=size), workload.batch_size // size)


def _all_settings(sizer: Sizer, workload: Workload | None) -> Iterator[Setting]:
    if sizer.dtype != torch.float16:  # in which gradients underflow, and a loss scaler refuses to work
        yield from _settings(sizer, workload)
    if sizer.dtype != torch.bfloat16:
        halved = Sizer(copy.deepcopy(sizer.model).to(torch.bfloat16), sizer.shards)
        yield from _settings(halved, workload and replace(workload, autocast=None))


def _needed_bytes(choice: Choice, room: float) -> int | None:
    """Return the bytes needed, or None if it does not fit or would be refused. It traces only what may fit."""
    name, options, sizer, workload, accumulation = choice
    plan = sizer.plan(name, options)
    if plan.footprint.total_bytes > room or plan.footprint.unsharded_because:
        return None
    if (accumulation > 1 and not plan.accumulates) or (
        workload and workload.autocast == torch.float16 and not plan.scales
    ):
        return None
    row = sizer.row(name, options, workload)
    needed = row.needed_bytes + (row.footprint.grad_bytes if accumulation > 1 else 0)
    return needed if needed <= room else None


def _variants(sizer: Sizer, name: str, given: dict[str, Any]) -> list[dict[str, Any]]:
    """Return the options as given, and then ever leaner ones. What the user has set stays."""
    variants = [given]
    for option, value in _LEANER:
        if REGISTRY[name].takes(option) and option not in given:
            leaner = variants[-1] | {option: value}
            with suppress(OptionError):  # it clashes with a given option
                if sizer.footprint(name, leaner).total_bytes < sizer.footprint(name, variants[-1]).total_bytes:
                    variants.append(leaner)
    return variants


def _candidates(sizer: Sizer, methods: dict[str, dict[str, Any]], traced: bool) -> list[Candidate]:
    """Return AdamW, then memopt's methods that save memory, in the registry's order."""
    candidates: list[Candidate] = [("adamw", {})]
    adamw = sizer.footprint("adamw", {}).total_bytes
    for name, entry in REGISTRY.items():
        if name not in methods or entry.local or entry.second_order:
            continue
        variants = _variants(sizer, name, methods[name])
        if not traced and len(variants) > 1 and "compress_heads" in variants[1].keys() - variants[0].keys():
            del variants[0]  # unknown activations want the room
        candidates += [(name, each) for each in variants if sizer.footprint(name, each).total_bytes < adamw]
    return candidates


def _changes(choice: Choice, asked: Setting, given: dict[str, Any]) -> list[str]:
    """List how a choice differs from the settings of the table."""
    added = {option: value for option, value in choice.options.items() if option not in given}
    changes = [options_text(added)] if added else []
    if choice.sizer.dtype != asked.sizer.dtype:
        changes.append("weights in bfloat16")
    if choice.workload and asked.workload and choice.workload.checkpointing != asked.workload.checkpointing:
        changes.append("gradient checkpointing")
    if choice.accumulation > 1:
        changes.append(f"the batch split into {choice.accumulation} passes")
    return changes


def _advice(opening: str, choice: Choice, needed: int, changes: list[str]) -> Advice:
    size = (
        f"at a peak of {format_bytes(needed)}" if choice.workload else f"in {format_bytes(needed)} before activations"
    )
    unlike = f" Unlike the table, that is with {', and '.join(changes)}." if changes else ""
    text = "\n".join([f"{opening}, {size}.{unlike}", "", *code(choice)])
    return Advice(choice.name, training_arguments(choice), text, choice.sizer.dtype)


def recommend(sizer: Sizer, methods: dict[str, dict[str, Any]], workload: Workload | None, memory: int) -> Advice:
    settings, ours = list(_all_settings(sizer, workload)), _candidates(sizer, methods, workload is not None)
    saved = Packing.of_checkpoint(sizer.model)
    if saved and saved.bits not in (4, 8):
        return Advice(None, {}, f"Cannot size this {saved.library} checkpoint. Give the one that it was made from.")
    # 8 bits are slower than 4, so they are for a checkpoint that has them, or for those who ask for nothing else.
    packed = [(row, methods.get(row, methods.get(name))) for row, (name, _) in QUANTISED.items()]
    over_base = [(row, options) for row, options in packed if options is not None]
    # A close fit of all weights is still worth knowing about before LoRA, but it is called close.
    for candidates, opening in (
        (ours, "Recommended: {}"),
        (over_base, "Recommended: {}"),
        ([("lora", dict[str, Any]())], "None of memopt's methods shown fits. LoRA does"),
        ([("qlora", dict[str, Any]())], "Only QLoRA fits"),
    ):
        candidates = [each for each in candidates if saved is None or bits_of(each[0]) == saved.bits]
        for room, warning in ((_USABLE * memory, ""), (memory, ", with under a tenth to spare")):
            for choice in (Choice(name, options, *setting) for setting in settings for name, options in candidates):
                if (needed := _needed_bytes(choice, room)) is not None:
                    changes = _changes(
                        choice, Setting(sizer, workload), dict(over_base).get(choice.name, methods.get(choice.name, {}))
                    )
                    return _advice(opening.format(choice.name) + warning, choice, needed, changes)
    if saved and not any(bits_of(row) == saved.bits for row in ("qlora", *dict(over_base))):
        return Advice(None, {}, "No method shown trains this quantised checkpoint. Leave out --optim.")
    remedy = "Use more devices with --shards" + (", or a shorter --sequence-length." if workload else ".")
    return Advice(None, {}, f"Nothing fits in {format_bytes(memory)}, not even QLoRA. {remedy}")
