"""Updates during the backward pass, under DDP and FSDP2, against one process with a larger micro-batch."""

from contextlib import nullcontext
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.utils.checkpoint import checkpoint
from transformers.pytorch_utils import Conv1D

import models
from memopt_core import create_optimizer, wrap_ddp
from memopt_core.distributed.averaging import rank, world_size
from memopt_core.distributed.shards import is_sharded, local
from memopt_core.gradients.release import ReleasedGradient
from support import assert_identical, randn
from workers import shared_results_of

ROWS = 4


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(randn(3, 16, 16) / 4)

    def forward(self, inputs):
        return sum((inputs @ expert).tanh() for expert in self.weight)


class Network(nn.Module):
    """A row passes through the layers that its `route` names, so each rank's pass reaches other ones."""

    reentrant = None

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([nn.Linear(16, 16), Conv1D(16, 16), Experts(), nn.Linear(16, 16)])
        self.unused = nn.Linear(16, 16)

    def forward(self, hidden, route):
        for layer, takes in zip(self.layers, route.T, strict=True):
            if takes.any():
                plain = self.reentrant is None
                output = layer(hidden) if plain else checkpoint(layer, hidden, use_reentrant=self.reentrant)
                hidden = hidden + output.sin() * takes[:, None]
        return hidden.square().mean()


CASES = {
    "ddp": {},
    "ddp, each rank its own layers": {"drops": True},
    "ddp, columns": {"drops": True, "density": 0.5, "compact_grads": True},
    "ddp, reentrant": {"reentrant": True},
    "ddp, released": {"drops": True, "name": "column_adafactor", "grad_storage": "release", "density": 0.5},
    "fsdp2": {},
    "fsdp2, columns": {"density": 0.5, "compact_grads": True, "reentrant": False},
    "fsdp2, in torch": {"backend": "torch"},
    "fsdp2, released": {"name": "column_adafactor", "grad_storage": "release", "density": 0.5},
}


def trained(case, name="stream_adafactor", drops=False, reentrant=None, **options):
    model, passes = models.seeded(Network).double(), 3 if name == "stream_adafactor" else 1
    model.reentrant, shards = reentrant, world_size() > 1 and "fsdp2" in case
    for unit in [*model.layers, model] if shards else ():
        fully_shard(unit)
    options |= {"accumulation_steps": passes} if passes > 1 else {}
    optimizer = create_optimizer(name, model, 0.01, weight_decay=0.1, seed=rank(), **options)
    wrapped, norms = model if shards or world_size() == 1 else wrap_ddp(model, optimizer), []
    for number in range(3 * passes):
        inputs, own = randn(ROWS, 16, seed=number).double().requires_grad_(), slice(rank(), None, world_size())
        route = randn(ROWS, 4, seed=number) > (0.5 if drops else -9)
        route[1::2] &= number != 2 or not drops  # so that one rank's pass reaches no parameter
        is_last = number % passes == passes - 1
        with nullcontext() if is_last or wrapped is model else wrapped.no_sync():
            (wrapped(inputs[own], route[own]) * (50 if number == 4 else 1)).backward()
        assert drops or isinstance(local(model.layers[0].weight.grad), ReleasedGradient)
        if is_last:
            norms.append(optimizer.clip_grad_norm_(0.1 if passes > 1 else torch.inf))
            optimizer.step()
            optimizer.zero_grad()
    return [(param.full_tensor() if is_sharded(param) else param).detach() for param in model.parameters()], norms


def shards_in_bf16():
    """Every rank has the whole batch, so the gradients are one process's, and so must the rounding be."""
    model = models.seeded(Network).bfloat16()
    optimizer = create_optimizer("stream_adafactor", fully_shard(model) if world_size() > 1 else model, 1e-4)
    for seed in range(3):
        model(randn(ROWS, 16, seed=seed).bfloat16(), torch.ones(ROWS, 4, dtype=torch.bool)).backward()
        optimizer.step()
    return [
        (each.full_tensor() if is_sharded(each) else each).detach() for each in model.parameters() if each.dim() > 1
    ]


def events_of_a_pass():
    model, events = nn.Sequential(*(nn.Linear(8, 8, bias=False) for _ in range(4))), []
    optimizer = create_optimizer("stream_adafactor", model)
    wrapped, reduce, update = wrap_ddp(model, optimizer), dist.all_reduce, optimizer.update
    for layer in model:
        layer.weight.register_hook(lambda _: events.append("gradient"))

    def noting_reduce(tensor, *args, **kwargs):
        events.extend(["started" if kwargs.get("async_op") else "blocked"] * tensor.is_floating_point())
        return reduce(tensor, *args, **kwargs)

    optimizer.update = lambda bucket: (events.append("update"), update(bucket))
    with mock.patch("torch.distributed.all_reduce", noting_reduce):
        wrapped(randn(2, 8)).sum().backward()
    return events


def on_each_rank(folder):
    runs = {case: trained(case, **options) for case, options in CASES.items()}
    return runs | {"bf16": shards_in_bf16(), "events": events_of_a_pass()}


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    return shared_results_of(on_each_rank, 2, tmp_path_factory)


@pytest.mark.parametrize("case", CASES)
def test_it_equals_one_process(ranks, case):
    assert_identical(ranks[0][case], ranks[1][case])
    torch.testing.assert_close(ranks[0][case], trained(case, **CASES[case]), rtol=1e-8, atol=1e-10)


def test_shards_round_as_one_process_does(ranks):
    for found, expected in zip(ranks[0]["bf16"], shards_in_bf16(), strict=True):
        assert (found != expected).float().mean() < 0.01


def test_a_reduction_overlaps_the_next_layers_backward_pass(ranks):
    assert ranks[0]["events"] == ["gradient", "started", *["gradient", "started", "update"] * 3, "update"]
