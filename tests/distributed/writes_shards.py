"""Writes `tests/checkpoints/two_shards.v1`. It was run once, from that folder, with release 0.1 (754dff7) on the path:

torchrun --nproc-per-node 2 ../distributed/writes_shards.py
"""

from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as checkpointer
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.fsdp import fully_shard

from memopt_core import create_optimizer

FOLDER = "two_shards.v1"
OPTIONS = {
    "nanoadam": {"k_init": 0.25, "block_size": 8, "mask_interval": 3},
    "ldadamw": {"rank": 2},
    "dct_adamw": {"rank": 2},
    "sparse_mfac": {"k_init": 0.25, "block_size": 8, "m": 3, "damp": 0.1},
}


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.experts = nn.Parameter(torch.randn(3, 4, 5))
        self.first, self.last = nn.Linear(5, 7, bias=False), nn.Linear(7, 1, bias=False)

    def forward(self, inputs):
        return self.last(self.first((inputs @ self.experts).tanh().sum(0)).sin()).square().mean()


def start(name):
    torch.manual_seed(0)
    model = fully_shard(Network())
    return model, create_optimizer(name, model, lr=0.01, **OPTIONS[name])


def train(model, optimizer, steps):
    for step in steps:
        inputs = torch.arange(48.0).add(step * 48).square().sin().view(12, 4)
        model(inputs[dist.get_rank() :: dist.get_world_size()]).backward()
        optimizer.step()
        optimizer.zero_grad()
    return [param.full_tensor().detach() for param in model.parameters()]


def checkpoint_of(model, optimizer):
    return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))


if __name__ == "__main__":
    dist.init_process_group("gloo")
    runs = {name: start(name) for name in OPTIONS}
    for run in runs.values():
        train(*run, range(2))
    checkpointer.save({name: checkpoint_of(*run) for name, run in runs.items()}, checkpoint_id=FOLDER)
    later = {name: train(*run, range(2, 4)) for name, run in runs.items()}
    if dist.get_rank() == 0:
        torch.save(later, Path(FOLDER) / "later.pt")
    dist.destroy_process_group()
