"""`memopt estimate`'s peaks against those of real training steps on a CPU.

The measure is the most resident memory in two steps, above what the process held before it built the model. A tiny
model trains first, so that libraries and compiled kernels, which are no tensors, are in that baseline.
"""

import argparse
import contextlib
import gc
import io
import itertools
import json
import os
import tempfile
from functools import partial

import torch
import transformers
from peft import LoraConfig, get_peft_model

from memopt_core import REGISTRY, create_optimizer
from memopt_integrations.cli import main as memopt
from memory import forget_peak, in_new_process, resident_bytes
from packing import in_nf4
from timing import machine

SHAPE = {"num_hidden_layers": 6, "hidden_size": 512, "num_attention_heads": 8, "vocab_size": 8192}
TINY = {"num_hidden_layers": 1, "hidden_size": 64, "vocab_size": 512}
LARGE = {"num_hidden_layers": 16, "hidden_size": 2048, "intermediate_size": 5632, "num_key_value_heads": 2}
MODELS = {
    "llama": (transformers.LlamaForCausalLM, {"intermediate_size": 1408, "num_key_value_heads": 2}),
    "large_llama": (transformers.LlamaForCausalLM, LARGE),
    "gpt2": (transformers.GPT2LMHeadModel, {"bos_token_id": 0, "eos_token_id": 0}),
    "bert": (transformers.BertForMaskedLM, {"intermediate_size": 2048}),
}
STORED = [
    f"{name}:{how}" for name, entry in REGISTRY.items() if entry.takes("grad_storage") for how in ("int8", "release")
]
OVER_NF4 = {"qlora": "lora", "column_adafactor_4bit": "column_adafactor"}  # for the Llamas
METHODS = ["adamw", "lora", *REGISTRY, *STORED, *OVER_NF4]


def config_of(name: str, **changes: int) -> transformers.PretrainedConfig:
    kind, own = MODELS[name]
    return kind.config_class(**SHAPE | own | changes, architectures=[kind.__name__], use_cache=False)


def train(name: str, method: str, shape: tuple[int, int], checkpointing: bool, autocast: bool, **changes: int) -> None:
    make = partial(MODELS[name][0], config_of(name, **changes))
    model = (in_nf4(make, "cpu") if method in OVER_NF4 else make()).train()
    method = OVER_NF4.get(method, method)
    if checkpointing:
        model.gradient_checkpointing_enable(gradient_checkpointing_kwargs={"use_reentrant": False})
    method, _, storage = method.partition(":")
    if method in REGISTRY:
        compact = {"compact_grads": True} if REGISTRY[method].capabilities.compact else {}
        optimizer = create_optimizer(method, model, **compact, **{"grad_storage": storage} if storage else {})
    else:
        if method == "lora":
            model = get_peft_model(model, LoraConfig(r=16, target_modules="all-linear", fan_in_fan_out=name == "gpt2"))
        optimizer = torch.optim.AdamW([param for param in model.parameters() if param.requires_grad], fused=True)
    ids = torch.randint(1, model.config.vocab_size, shape)
    forget_peak("cpu")  # quantising holds more than it keeps
    for _ in range(2):
        with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
            loss = model(input_ids=ids, labels=ids).loss
        getattr(optimizer, "backward", torch.Tensor.backward)(loss)
        optimizer.step()
        optimizer.zero_grad()


def measured(name: str, method: str, shape: tuple[int, int], checkpointing: bool, autocast: bool) -> int:
    train(name, method, (1, 16), checkpointing, autocast, **TINY)
    gc.collect()
    forget_peak("cpu")
    baseline = resident_bytes("VmRSS")
    train(name, method, shape, checkpointing, autocast)
    return resident_bytes("VmHWM") - baseline


def predicted(name: str, method: str, shape: tuple[int, int], checkpointing: bool, autocast: bool) -> int:
    method, _, storage = method.partition(":")
    flags = [f"--batch-size={shape[0]}", f"--sequence-length={shape[1]}", "--device=cpu", f"--optim={method}", "--json"]
    flags += ["--gradient-checkpointing"] * checkpointing + ["--autocast"] * autocast
    flags += [f"--optim-args=grad_storage={storage}"] if storage else []
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()) as output:
        config_of(name).save_pretrained(folder)
        memopt(["estimate", folder, *flags])
    return json.loads(output.getvalue())[method]["peak_bytes"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=["llama", "gpt2", "bert"], choices=MODELS)
    parser.add_argument("--methods", nargs="+", default=["adamw", "column_adam"], choices=METHODS)
    parser.add_argument("--lengths", nargs="+", type=int, default=[128, 512])
    parser.add_argument("--batch-size", type=int, default=2)
    parser.add_argument("--checkpointing", action="store_true", help="only with it")
    parser.add_argument("--autocast", action="store_true")
    args = parser.parse_args()
    os.environ["MALLOC_MMAP_THRESHOLD_"] = "65536"  # so that glibc gives freed tensors back
    print(machine("cpu"))
    for name, method, length, checkpointing in itertools.product(
        args.models, args.methods, args.lengths, (False, True)[args.checkpointing :]
    ):
        case = name, method, (args.batch_size, length), checkpointing, args.autocast
        real, guess = in_new_process(partial(measured, *case)), predicted(*case)
        print(
            f"{name:6}{method:18}{length:5} tokens {'checkpointing' if checkpointing else '':14}"
            f"measured {real / 2**20:6.0f} MiB, predicted {guess / 2**20:6.0f} MiB  {guess / real - 1:+.1%}",
            flush=True,
        )


if __name__ == "__main__":
    main()
