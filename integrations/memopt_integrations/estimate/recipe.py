"""A recommendation as code that can be pasted."""

import json
from typing import Any, NamedTuple

import torch
import transformers
from torch import nn

from memopt_core import REGISTRY
from memopt_integrations.base.model import is_diffusion_model
from memopt_integrations.estimate.peers import LORA_RANK, QUANTISED, Packing, bits_of, method_of, task_head
from memopt_integrations.estimate.rows import Options, Sizer
from memopt_integrations.estimate.trace import Workload

_ADAMW_RATE = 2e-5
# Multiples of AdamW's learning rate, as in docs/choosing.md.
_RATE_MULTIPLES = dict.fromkeys(
    ("adamw", "stream_adafactor", "column_adafactor", "column_adam", "nanoadam", "apollo", *QUANTISED), 1
)
_RATE_MULTIPLES |= dict.fromkeys(("ldadamw", "dct_adamw"), 3) | {"lora": 10, "qlora": 10}
_RENAMED = "activation_checkpointing"  # by Transformers 5, which warns of the old name
_CHECKPOINTING = (
    _RENAMED if _RENAMED in transformers.TrainingArguments.__dataclass_fields__ else "gradient_checkpointing"
)
_NF4 = 'load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True, bnb_4bit_compute_dtype={}'


class Choice(NamedTuple):
    """A row and the settings to run it with."""

    name: str
    options: Options
    sizer: Sizer
    workload: Workload | None
    accumulation: int = 1


def _option_text(value: Any) -> str:
    if isinstance(value, tuple):
        return f"({','.join(map(str, value))})"
    return str(value).lower() if value is None or isinstance(value, bool) else str(value)


def options_text(options: Options) -> str:
    return ",".join(f"{option}={_option_text(value)}" for option, value in options.items())


def training_arguments(choice: Choice) -> dict[str, Any]:
    options = dict(choice.options)
    # `Trainer` has arguments of its own for these.
    rate, own = options.pop("lr", None), {key: options.pop(key) for key in ("weight_decay",) if key in options}
    method = method_of(choice.name)
    arguments: dict[str, Any] = {"optim": method if method in REGISTRY else "adamw_torch_fused"}
    is_sharded, is_bf16 = choice.sizer.shards > 1, choice.sizer.dtype == torch.bfloat16
    if options:
        arguments["optim_args"] = options_text(options)
    if multiple := _RATE_MULTIPLES.get(choice.name):
        rate = rate or float(f"{multiple * _ADAMW_RATE:.1g}")
    arguments |= own | ({"learning_rate": rate} if rate else {})
    if not choice.sizer.plan(choice.name, choice.options).scales:
        arguments["max_grad_norm"] = 0.0
    if workload := choice.workload:
        arguments["per_device_train_batch_size"] = workload.batch_size
        if choice.accumulation > 1:
            arguments["gradient_accumulation_steps"] = choice.accumulation
        if choice.accumulation > 1 and is_sharded:  # or every rank would hold whole gradients
            arguments["accelerator_config"] = {"gradient_accumulation_kwargs": {"sync_each_batch": True}}
        if workload.checkpointing:
            arguments[_CHECKPOINTING] = True
        if workload.autocast and (method in REGISTRY or not (is_sharded and is_bf16)):
            arguments["bf16" if workload.autocast == torch.bfloat16 else "fp16"] = True
            arguments |= {"use_cpu": True} if workload.device == "cpu" else {}  # or it would refuse them
        elif workload.chunked_loss:
            arguments["bf16"] = False  # TRL's default is the reverse
        if workload.chunked_loss:
            arguments |= {"max_length": workload.sequence_length, _CHECKPOINTING: workload.checkpointing}
    else:  # the activations are unknown, and Trainer's default of 8 sequences would often not fit
        arguments["per_device_train_batch_size"] = 1
        if getattr(choice.sizer.model, "supports_gradient_checkpointing", False):
            arguments[_CHECKPOINTING] = True
    return arguments | ({"fsdp": True, "fsdp_config": {"version": 2}} if is_sharded else {})


def _loading_line(model: Any, quantised: bool) -> str:
    kind, arguments = type(model).__name__, [json.dumps(str(model.config.name_or_path)), f"dtype={model.dtype}"]
    if getattr(transformers, kind, None) is not type(model):
        heads = getattr(model.config, "auto_map", {})
        kind = next((head for head, path in heads.items() if path.endswith(f".{kind}")), "AutoModel")
        arguments.append("trust_remote_code=True")
    if quantised:
        arguments.append("quantization_config=quantiser")
    return f"model = transformers.{kind}.from_pretrained({', '.join(arguments)})"


def _lora_line(model: nn.Module) -> str:
    head = set(task_head(model))
    trained = [name for name, child in model.named_children() if head & set(child.parameters())]
    saving = f", modules_to_save={json.dumps(trained)}" if trained else ""
    return f'model = peft.get_peft_model(model, peft.LoraConfig(r={LORA_RANK}, target_modules="all-linear"{saving}))'


def _diffusion_code(choice: Choice) -> list[str]:
    model: Any = choice.sizer.model
    options = {"lr": training_arguments(choice).get("learning_rate", _ADAMW_RATE)} | choice.options
    listed, folder = ", ".join(f"{key}={value!r}" for key, value in options.items()), model.config["_name_or_path"]
    creation = f'memopt_core.create_optimizer("{choice.name}", model' if choice.name in REGISTRY else None
    loading = f"{json.dumps(folder)}, torch_dtype={choice.sizer.dtype}"
    return [
        "import diffusers, torch" + (", memopt_core" if creation else ""),
        f"model = diffusers.{type(model).__name__}.from_pretrained({loading})",
        "# A pipeline's text encoders and autoencoder come on top, unless you compute their outputs beforehand.",
        f"optimizer = {creation or 'torch.optim.AdamW(model.parameters(), fused=True'}, {listed})",
    ]


def code(choice: Choice) -> list[str]:
    if is_diffusion_model(choice.sizer.model):
        return _diffusion_code(choice)
    is_trl = bool(choice.workload and choice.workload.chunked_loss)
    model, is_lora, is_ours = choice.sizer.model, choice.name in ("lora", "qlora"), method_of(choice.name) in REGISTRY
    is_quantised = bool(bits_of(choice.name)) and Packing.of_checkpoint(model) is None  # as it loads
    modules = ["torch", "transformers", *["trl"] * is_trl, *["peft"] * is_lora, *["memopt_integrations.hf"] * is_ours]
    lines = [f"import {', '.join(modules)}"]
    if is_quantised:
        settings = _NF4.format(model.dtype) if bits_of(choice.name) == 4 else "load_in_8bit=True"
        lines.append(f"quantiser = transformers.BitsAndBytesConfig({settings})")
    lines += [_loading_line(model, is_quantised), *([_lora_line(model)] if is_lora else [])]
    if choice.sizer.shards > 1:
        lines.append(f"# Launch it with torchrun --nproc-per-node {choice.sizer.shards}.")
    if (multiple := _RATE_MULTIPLES.get(choice.name)) is None:
        lines.append(f"# Set learning_rate: {choice.name} needs another one than AdamW.")
    else:
        times = "" if multiple == 1 else f"{multiple:.0f} times "
        more = " Try three times that too." * (choice.name in QUANTISED)
        lines.append(f"# Tune learning_rate, starting from {times}what you would give AdamW.{more}")
    listed = (f"{key}={value!r}".replace("'", '"') for key, value in training_arguments(choice).items())
    kind = "trl.SFTConfig" if is_trl else "transformers.TrainingArguments"
    return [*lines, f"args = {kind}({', '.join(listed)})"]
