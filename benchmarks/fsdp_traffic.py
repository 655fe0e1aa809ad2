"""ColumnAdam's traffic and memory under FSDP2, with compact and dense gradients, and what they mean for large models.

The model is `shapes.LLAMA`, with a unit for each layer. Its passes run in bf16, as under Accelerate's mixed precision.
Each figure comes from new processes on loopback, and is the first rank's. It needs Linux.
"""

import argparse
import json
import os
import sys

import torch
import torch.distributed as dist
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from launcher import bytes_sent, torchrun
from memopt_core import create_optimizer, state_bytes
from memopt_core.distributed.shards import local
from memory import forget_peak, resident_bytes
from shapes import LLAMA

GIB = 2**30
SET_UPS = [(dtype, gradients) for dtype in ("float32", "bfloat16") for gradients in ("dense", "compact")]


def sent_by(action) -> int:
    dist.barrier()
    before = bytes_sent()
    action()
    dist.barrier()
    return bytes_sent() - before


def work(dtype: str, gradients: str, tokens: int) -> None:
    from transformers import AutoModelForCausalLM, LlamaConfig, LlamaForCausalLM  # noqa: F401  (before the baseline)

    dist.init_process_group("gloo")
    baseline = resident_bytes("VmRSS")
    model = AutoModelForCausalLM.from_config(LlamaConfig(**LLAMA), dtype=getattr(torch, dtype))
    for unit in [*model.model.layers, model]:
        fully_shard(unit, mp_policy=MixedPrecisionPolicy(torch.bfloat16))
    optimizer = create_optimizer("column_adam", model, lr=1e-5, density=0.05, compact_grads=gradients == "compact")
    forget_peak("cpu")  # the peak of building a whole model is not training's
    ids, figures = torch.randint(LLAMA["vocab_size"], (1, tokens)), {}

    def passes() -> None:
        model(input_ids=ids, labels=ids).loss.backward()

    def step() -> None:
        passes()
        held = sum(each.nbytes for each in (*map(local, model.parameters()), *optimizer.store.gradients()))
        optimizer.clip_grad_norm_(1.0)
        optimizer.step()
        optimizer.zero_grad()
        figures["held"] = held + state_bytes(optimizer)

    step()
    figures["sent"], figures["peak"] = sent_by(step), resident_bytes("VmHWM") - baseline
    model.set_requires_gradient_sync(False)
    figures["gathers"] = sent_by(passes)
    if dist.get_rank() == 0:
        print(json.dumps({name: figure / model.num_parameters() for name, figure in figures.items()}))
    dist.destroy_process_group()


def measure(processes: int, dtype: str, gradients: str, tokens: int) -> dict[str, float]:
    output = torchrun(processes, __file__, dtype, gradients, tokens, measures_memory=True)
    figures = json.loads(output.splitlines()[-1])
    figures["gradients"] = figures["sent"] - figures["gathers"]
    print(f"{processes} processes, {dtype}, {gradients}:", *(f"{name} {value:.3f}" for name, value in figures.items()))
    return figures


def project(measured: dict[tuple[str, str], dict[str, float]], processes: int) -> None:
    print("Projected GiB per device: weights, devices, set-up, held, sent for gradients, sent in all")
    for weights in (8e9, 70e9):
        for devices in (8, 64):
            scale = (devices - 1) / devices / ((processes - 1) / processes)  # of a ring's traffic
            for set_up, figures in measured.items():
                reduced = figures["gradients"] / 2  # gloo's reduce-scatter is an all-reduce, which sends twice as much
                row = figures["held"] * processes / devices, reduced * scale, (reduced + figures["gathers"]) * scale
                print(f"{weights / 1e9:.0f}B {devices:3}", *set_up, *(f"{weights * each / GIB:.2f}" for each in row))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--processes", type=int, default=2)
    parser.add_argument("--tokens", type=int, default=4, help="for each process; a CPU's bf16 products may be slow")
    args = parser.parse_args()
    print("Bytes per weight, for each process")
    project({set_up: measure(args.processes, *set_up, args.tokens) for set_up in SET_UPS}, args.processes)


if __name__ == "__main__":
    work(sys.argv[1], sys.argv[2], int(sys.argv[3])) if "RANK" in os.environ else main()
