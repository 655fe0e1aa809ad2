"""The time that a training step keeps the host busy, which bounds its speed on a fast GPU.

It needs Triton, peft and a C compiler, but no GPU. The model has Llama-3-8B's tensors with every side divided by 64,
and reads two tokens, so it has almost no arithmetic. It trains in bf16 with autocast, checkpointing and clipping.
memopt's Triton kernels go through their real launchers to a driver that runs nothing.
"""

import argparse
import cProfile
import pstats
from collections.abc import Callable
from functools import partial

import torch
from transformers import LlamaConfig, LlamaForCausalLM

import stand_in_driver
from memopt_core import REGISTRY, create_optimizer
from packing import in_nf4
from timing import interleaved, machine, print_ratios

NARROWED = {"vocab_size": 2004, "hidden_size": 64, "intermediate_size": 224, "num_attention_heads": 4}
METHODS = ["frozen", "adamw", "lora", "column_adafactor", "stream_adafactor"]


def new_model(method: str, args: argparse.Namespace) -> torch.nn.Module:
    config = LlamaConfig(num_hidden_layers=args.layers, num_key_value_heads=1, use_cache=False, **NARROWED)
    make = partial(LlamaForCausalLM._from_config, config, dtype=torch.bfloat16)
    model = in_nf4(make, "cpu") if args.load_in_4bit else make()
    enable = getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable
    enable({"use_reentrant": False})
    if method == "lora":
        from peft import LoraConfig, get_peft_model

        return get_peft_model(model, LoraConfig(r=16, target_modules="all-linear"))
    for param in model.parameters() if method == "frozen" else ():
        param.requires_grad_(param.dim() < 2)
    return model


def training_step(method: str, args: argparse.Namespace) -> Callable[[], None]:
    model, ids = new_model(method, args).train(), torch.tensor([[1, 2]])
    if method in REGISTRY:
        options = {"accumulation_steps": args.accumulation} if REGISTRY[method].capabilities.streams else {}
        optimizer = create_optimizer(method, model, 2e-5, compact_grads=True, **options)
        clip = optimizer.clip_grad_norm_
    else:
        params = [param for param in model.parameters() if param.requires_grad]
        optimizer = torch.optim.AdamW(params, 2e-5, fused=True)
        clip = partial(torch.nn.utils.clip_grad_norm_, params, foreach=True)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, total_iters=10**6)

    def step() -> None:
        for _ in range(args.accumulation):
            with torch.autocast("cpu", torch.bfloat16):
                loss = model(input_ids=ids, labels=ids).loss
            loss.backward()
        clip(1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()

    return step


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "methods", nargs="*", default=METHODS, help=f"by default {' '.join(METHODS)}; the first is the peer"
    )
    parser.add_argument("--accumulation", type=int, default=1, help="passes in a step")
    parser.add_argument("--load-in-4bit", action="store_true", help="NF4 weights, which make `lora` QLoRA")
    parser.add_argument("--layers", type=int, default=32, help="of the model")
    parser.add_argument("--rounds", type=int, default=21, help="steps to take the median of")
    parser.add_argument("--profile", action="store_true", help="print where the last method's time goes")
    args = parser.parse_args()
    torch.set_num_threads(1)
    stand_in_driver.install()
    steps = {name: training_step(name, args) for name in args.methods if not (args.load_in_4bit and name == "adamw")}
    print(machine("cpu"))
    print_ratios(interleaved(steps, args.rounds, "cpu"), args.methods[0])
    if args.profile:
        with cProfile.Profile() as profile:
            interleaved(dict([steps.popitem()]), args.rounds, "cpu", warm_up=0)
        pstats.Stats(profile).strip_dirs().sort_stats("cumulative").print_stats(150)


if __name__ == "__main__":
    main()
