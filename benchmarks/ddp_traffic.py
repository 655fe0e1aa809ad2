"""NanoAdam's traffic and peak memory under DDP, and what those bytes would mean for large models.

The model is `whole_training.py`'s. Each figure comes from new processes on loopback.
"""

import os
import subprocess
import sys
from pathlib import Path

import torch
import torch.distributed as dist

from memopt_core import create_optimizer, state_bytes, wrap_ddp
from whole_training import CONFIG, SEQUENCE, new_model, resident_bytes

sys.path.append(str(Path(__file__).parent.parent / "examples"))
from traffic import bytes_sent

GIB = 2**30


def work(compact: bool) -> None:
    baseline = resident_bytes("VmRSS")
    dist.init_process_group("gloo")
    model = new_model("cpu", "float32")
    optimizer = create_optimizer("nanoadam", model, lr=1e-4, compact_grads=compact)
    wrapped = wrap_ddp(model, optimizer) if dist.get_world_size() > 1 else model
    for _ in range(3):
        ids, before = torch.randint(CONFIG["vocab_size"], (1, SEQUENCE)), bytes_sent()
        wrapped(input_ids=ids, labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        dist.barrier()
    figures = bytes_sent() - before, resident_bytes("VmHWM") - baseline, state_bytes(optimizer)
    if dist.get_rank() == 0:
        print(*(figure / model.num_parameters() for figure in figures))
    dist.destroy_process_group()


def measure(processes: int, gradients: str) -> list[float]:
    launcher = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        f"--nproc-per-node={processes}",
        "--master-addr=127.0.0.1",
    ]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "MALLOC_MMAP_THRESHOLD_": "65536"}
    output = subprocess.run(
        [*launcher, __file__, gradients], env=environment, check=True, stdout=subprocess.PIPE
    ).stdout
    sent, peak, state = map(float, output.split()[-3:])
    print(f"{processes} process(es), {gradients}: per weight, {sent:.4f} bytes sent per step and a peak of {peak:.2f}")
    return [sent, peak, state]


def main() -> None:
    measure(1, "compact")
    (compact, _, state), (dense, _, _) = measure(2, "compact"), measure(2, "dense")
    print("Projected GiB per device in bf16: model, devices, held (DDP, FSDP2), sent (DDP, dense DDP, FSDP2)")
    for weights in (8e9, 70e9):
        for devices in (8, 64):
            ring = 2 * (devices - 1) / devices  # an all-reduce's traffic over that of two devices
            held = weights * (2 + compact + state), weights * (2 + 2 + state) / devices
            sent = weights * compact * ring, weights * dense / 2 * ring, weights * dense / 2 * ring * 1.5
            print(f"{weights / 1e9:.0f}B {devices:3}", *(f"{figure / GIB:7.2f}" for figure in (*held, *sent)))


if __name__ == "__main__":
    work(sys.argv[1] == "compact") if "RANK" in os.environ else main()
