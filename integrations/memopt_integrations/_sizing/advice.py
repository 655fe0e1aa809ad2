"""The least change of settings with which a method fits."""

import copy
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from memopt_core import REGISTRY
from memopt_core.binding import format_bytes
from memopt_integrations._sizing.peers import LORA_RANK
from memopt_integrations._sizing.rows import Sizer
from memopt_integrations._sizing.workload import Workload

_USABLE = 0.9  # the rest is for the estimate's error, the allocator's gaps and the device's own needs
_LEANER = "compress_heads"
_LORA = f'Wrap it with LoraConfig(r={LORA_RANK}, target_modules="all-linear")'
_NF4 = 'Give it BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True)'
_FURTHER_STEPS = {"adamw": [], "lora": [_LORA], "qlora": [_NF4, _LORA]}
_OUR_STEPS = ["Take its learning rate from docs/choosing.md", "import memopt_integrations.hf"]


class Setting(NamedTuple):
    sizer: Sizer
    workload: Workload | None
    accumulation: int = 1


class Advice(NamedTuple):
    name: str | None
    arguments: dict[str, Any]  # for `TrainingArguments`
    text: str


def _settings(sizer: Sizer, workload: Workload | None) -> Iterator[Setting]:
    """From what was asked for to the leanest. Each keeps the changes before it."""
    model: Any = sizer.model
    yield Setting(sizer, workload)
    if workload and not workload.checkpointing and model.supports_gradient_checkpointing:
        yield Setting(sizer, workload := replace(workload, checkpointing=True))
    if workload:
        size = workload.batch_size
        while size > 1:
            size = next(smaller for smaller in range(size // 2, 0, -1) if workload.batch_size % smaller == 0)
            yield Setting(sizer, replace(workload, batch_size=size), workload.batch_size // size)


def _all_settings(sizer: Sizer, workload: Workload | None) -> list[Setting]:
    settings, model = list(_settings(sizer, workload)), sizer.model
    if next(model.parameters()).element_size() > 2:
        halved = Sizer(copy.deepcopy(model).to(torch.bfloat16), sizer.shards)
        settings += _settings(halved, workload and replace(workload, autocast=None))
    return settings


def _needed(setting: Setting, name: str, options: dict[str, Any], room: float) -> int | None:
    """None if it does not fit. What fails without activations is not traced."""
    if setting.sizer.footprint(name, options).total_bytes > room:
        return None
    row = setting.sizer.row(name, options, setting.workload)
    needed = row.needed_bytes + (row.footprint.grad_bytes if setting.accumulation > 1 else 0)
    return needed if needed <= room else None


def _candidates(sizer: Sizer, methods: dict[str, dict[str, Any]], traced: bool) -> list[tuple[str, dict[str, Any]]]:
    """AdamW, then those of ours that save memory, in the registry's order."""
    candidates, adamw = [("adamw", dict[str, Any]())], sizer.footprint("adamw", {}).total_bytes
    for name, entry in REGISTRY.items():
        if name not in methods or entry.local or entry.second_order:
            continue
        variants = [(sizer.footprint(name, methods[name]).total_bytes, methods[name])]
        if entry.takes(_LEANER) and _LEANER not in methods[name]:
            leaner = methods[name] | {_LEANER: True}
            if (size := sizer.footprint(name, leaner).total_bytes) < variants[0][0]:
                variants.insert(int(traced), (size, leaner))  # unknown activations want all the room there is
        candidates += [(name, options) for size, options in variants if size < adamw]
    return candidates


def _option_text(value: Any) -> str:
    if isinstance(value, tuple):
        return f"({','.join(map(str, value))})"
    return str(value).lower() if value is None or isinstance(value, bool) else str(value)


def _arguments(setting: Setting, name: str, options: dict[str, Any]) -> dict[str, Any]:
    arguments: dict[str, Any] = {"optim": name if name in REGISTRY else "adamw_torch_fused"}
    if options:
        arguments["optim_args"] = ",".join(f"{option}={_option_text(value)}" for option, value in options.items())
    if workload := setting.workload:
        arguments["per_device_train_batch_size"] = workload.batch_size
        if setting.accumulation > 1:
            arguments["gradient_accumulation_steps"] = setting.accumulation
        if workload.checkpointing:
            arguments["gradient_checkpointing"] = True
        if workload.autocast:
            arguments["bf16" if workload.autocast == torch.bfloat16 else "fp16"] = True
    return arguments


def _advice(opening: str, setting: Setting, name: str, options: dict[str, Any], needed: int) -> Advice:
    arguments, dtype = _arguments(setting, name, options), next(setting.sizer.model.parameters()).dtype
    size = (
        f"at a peak of {format_bytes(needed)}" if setting.workload else f"in {format_bytes(needed)} before activations"
    )
    steps = [f"Load the model with dtype={dtype}", *_FURTHER_STEPS.get(name, _OUR_STEPS)]
    if setting.sizer.shards > 1:
        steps.append(f"Shard it with FSDP2 over {setting.sizer.shards} devices")
    listed = ", ".join(f"{key}={value!r}".replace("'", '"') for key, value in arguments.items())
    return Advice(name, arguments, "\n  ".join([f"{opening}, {size}.", *steps, f"TrainingArguments({listed})"]))


def recommend(sizer: Sizer, methods: dict[str, dict[str, Any]], workload: Workload | None, memory: int) -> Advice:
    settings, ours = _all_settings(sizer, workload), _candidates(sizer, methods, workload is not None)
    # A close fit of all weights is still worth knowing about before LoRA, but it is called close.
    for candidates, opening in (
        (ours, "Recommended: {}"),
        ([("lora", dict[str, Any]())], "None of memopt's methods shown fits. LoRA does"),
        ([("qlora", dict[str, Any]())], "Only QLoRA fits"),
    ):
        for room, warning in ((_USABLE * memory, ""), (memory, ", with under a tenth to spare")):
            for setting in settings:
                for name, options in candidates:
                    if (needed := _needed(setting, name, options, room)) is not None:
                        return _advice(opening.format(name) + warning, setting, name, options, needed)
    remedy = "Use more devices with --shards" + (", or a shorter --sequence-length." if workload else ".")
    return Advice(None, {}, f"Nothing fits in {format_bytes(memory)}, not even QLoRA. {remedy}")
