"""Traffic and peak memory under DDP, and what those bytes would mean for large models.

The model is `whole_training.py`'s. Each figure comes from new processes on loopback.
"""

import gc
import os
import sys

import torch
import torch.distributed as dist

from launcher import bytes_sent, torchrun
from memopt_core import state_bytes, wrap_ddp
from memory import resident_bytes
from shapes import LLAMA
from whole_training import SEQUENCE, new_model, optimizer_for

GIB = 2**30
METHODS = ["column_adafactor", "column_adam", "nanoadam", "column_adam:compact_grads=false"]


def work(method: str) -> None:
    baseline = resident_bytes("VmRSS")
    dist.init_process_group("gloo")
    model = new_model("cpu", "float32")
    optimizer = optimizer_for(method, model)
    wrapped = wrap_ddp(model, optimizer)
    for _ in range(2):
        ids, before = torch.randint(LLAMA["vocab_size"], (1, SEQUENCE)), bytes_sent()
        wrapped(input_ids=ids, labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        dist.barrier()
    figures = bytes_sent() - before, resident_bytes("VmHWM") - baseline, state_bytes(optimizer)
    if dist.get_rank() == 0:
        print(*(figure / model.num_parameters() for figure in figures))
    del wrapped, optimizer  # if DDP outlives its group, freeing it can deadlock with gloo's threads
    gc.collect()
    dist.destroy_process_group()


def measure(processes: int, method: str) -> list[float]:
    output = torchrun(processes, __file__, method, measures_memory=True)
    sent, peak, state = map(float, output.split()[-3:])
    print(f"{processes} processes, {method}: per weight, {sent:.4f} bytes sent per step and a peak of {peak:.2f}")
    return [sent, peak, state]


def main() -> None:
    measured = {method: measure(2, method) for method in METHODS}
    print("Projected GiB per device, for bf16 weights and compact gradients: model, devices, method, held, sent")
    for weights in (8e9, 70e9):
        for devices in (8, 64):
            ring = 2 * (devices - 1) / devices  # an all-reduce's traffic over that of two devices
            for method in METHODS[:2]:
                sent, _, state = measured[method]
                row = 2 + sent + state, sent * ring
                print(
                    f"{weights / 1e9:.0f}B {devices:3} {method:12}", *(f"{weights * each / GIB:7.2f}" for each in row)
                )


if __name__ == "__main__":
    work(sys.argv[1]) if "RANK" in os.environ else main()
