"""FSDP2 over gloo, with uneven and empty shards."""

import re

import pytest
import torch
import torch.distributed.checkpoint as checkpointer
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

import models
from memopt_core import REGISTRY, CheckpointError, LocalOptimizer, NanoAdam, state_bytes
from memopt_core.binding.sizes import plan
from memopt_core.distributed.averaging import rank, world_size
from memopt_core.distributed.shards import local
from support import ENTRIES, ROOT, assert_identical, randn, small_options
from traffic import bytes_sent
from workers import refusal, results_of

FALLING = {"dynamic_density": True, "end_density": 0.05, "density_interval": 2, "total_steps": 4}
# These select nothing that depends on where a shard ends.
AS_ONE_PROCESS = {
    "ldadamw, long side": (
        "ldadamw",
        {"proj_type": "reverse_std", "proj_method": "svd_lowrank", "error_storage": "full"},
    ),
    "ldadamw, svd": ("ldadamw", {"proj_method": "svd", "error_feedback": False}),
    "dct_adamw, fft": ("dct_adamw", {"sim_type": "makhoul", "error_storage": "full"}),
    "column_adafactor, all": ("column_adafactor", {"density": 1}),
    "nanoadam, all": ("nanoadam", {"k_init": 1}),
    "sparse_mfac, all": ("sparse_mfac", {"k_init": 1}),
}
WITHIN_SHARDS = {"nanoadam": ("nanoadam", FALLING), "sparse_mfac": ("sparse_mfac", {})}
SHARDING = [name for name, entry in ENTRIES.items() if entry.capabilities.shards]
AS_ONE_PROCESS |= {name: (name, {}) for name in SHARDING if name not in WITHIN_SHARDS}
CASES = AS_ONE_PROCESS | WITHIN_SHARDS


class Network(nn.Module):
    """On three ranks, the sides of 4 and 1 leave a rank with nothing."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(*sides) for sides in [(9, 131), (131, 131), (131, 4), (4, 7), (7, 1)])
        self.experts = nn.Parameter(randn(4, 9, 9) / 3)

    def forward(self, inputs):
        inputs = (inputs @ self.experts).tanh().sum(0)
        for layer in self.layers:
            inputs = (layer(inputs) * 2).sin()
        return inputs.square().mean()


def start(case):
    name, options = CASES[case]
    model = models.seeded(Network).double()
    if world_size() > 1:
        for part in [*model.layers, model]:
            fully_shard(part)
    seed = {"seed": rank()} if ENTRIES[name].takes("seed") else {}  # the first rank's must win
    return model, ENTRIES[name].create(model, **small_options(name, weight_decay=0.1, **seed | options))


def train(model, optimizer, steps):
    norms = []
    for step in steps:
        model(randn(12, 9, seed=step).double()[rank() :: world_size()]).backward()
        norms.append(optimizer.clip_grad_norm_(0.1))
        optimizer.step()
        optimizer.zero_grad()
    return {
        name: value.full_tensor() if isinstance(value, DTensor) else value for name, value in model.state_dict().items()
    }, norms


def checkpoint_of(model, optimizer):
    return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))


def resumed(case, folder):
    model, optimizer = start(case)
    checkpointer.load(saved := checkpoint_of(model, optimizer), checkpoint_id=folder)
    set_state_dict(model, optimizer, model_state_dict=saved["model"], optim_state_dict=saved["optimizer"])
    return model, optimizer


def three_ways(case, folder):
    model, optimizer = start(case)
    checkpoint_of(model, optimizer)  # saving before the first step must not disturb the run either
    train(model, optimizer, range(2))
    checkpointer.save(checkpoint_of(model, optimizer), checkpoint_id=folder / case)
    return [train(*run, range(2, 4))[0] for run in ((model, optimizer), resumed(case, folder / case))], train(
        *start(case), range(4)
    )


def selects_within_its_shard():
    model, optimizer = start("nanoadam")
    sharded = model.layers[1].weight
    own = sharded.to_local().detach().clone().requires_grad_()
    alone = NanoAdam([own], **small_options("nanoadam", weight_decay=0.1, **FALLING))
    for step in range(3):
        model(randn(4, 9, seed=step).double()).backward()
        own.grad = sharded.grad.to_local().clone()
        for each in (optimizer, alone):
            each.step()
            each.zero_grad()
    return torch.equal(own, sharded.to_local())


def state_and_traffic(name):
    model = nn.Sequential(nn.Linear(512, 768), nn.Linear(768, 512))
    optimizer = ENTRIES[name].create(
        fully_shard(model) if world_size() > 1 else model, **({"m": 8} if name == "sparse_mfac" else {})
    )
    for _ in range(2):
        model(torch.ones(512)).sum().backward()
        before = bytes_sent()
        optimizer.step()
    return state_bytes(optimizer), (bytes_sent() - before) / (2 * 512 * 768 * 4)


def stats_and_sizes(case):
    name, options = CASES[case]
    model, optimizer = start(case)
    optimizer.set_options(log_every=1)
    train(model, optimizer, range(1))
    held = {"state_bytes": state_bytes(optimizer), "weight_bytes": sum(local(p).nbytes for p in model.parameters())}
    planned = held  # `memopt estimate` knows only registered names
    if name in REGISTRY:
        planned = plan(name, Network().double(), world_size(), **small_options(name, **options)).footprint._asdict()
    train(model, optimizer, range(1, 3))
    return optimizer.stats(), held, {key: planned[key] for key in held}


def refusals():
    def build(name, **options):
        return refusal(lambda: ENTRIES[name].create(fully_shard(nn.Linear(40, 40)), **options))

    model = fully_shard(nn.Linear(4, 4))
    return {name: build(name) for name in ENTRIES} | {
        "compact": build("nanoadam", compact_grads=True),
        "grad": build("ldadamw", error_storage="grad"),
        "global": build("sparse_mfac", strategy="global"),
        "wrapper": refusal(lambda: LocalOptimizer(torch.optim.SGD(model.parameters()), 0, 1)),
    }


def on_each_rank(folder):
    return {
        "runs": {case: three_ways(case, folder) for case in CASES},
        "selects within its shard": selects_within_its_shard(),
        "sizes": {name: state_and_traffic(name) for name in SHARDING},
        "stats": {case: stats_and_sizes(case) for case in CASES},
        "refusals": refusals(),
    }


def test_results_resumption_and_sizes(tmp_path):
    ranks = results_of(on_each_rank, 3, tmp_path)
    for case, ((continued, after_loading), unbroken) in ranks[0]["runs"].items():
        assert_identical(continued, unbroken[0])
        assert_identical(after_loading, unbroken[0])
        if case in AS_ONE_PROCESS:
            torch.testing.assert_close(
                unbroken,
                train(*start(case), range(4)),
                rtol=1e-5,
                atol=1e-6,
                msg=lambda text, case=case: f"{case}: {text}",
            )
    for result in ranks:
        assert result["selects within its shard"]
        for name, (size, sent_per_gradient_byte) in result["sizes"].items():
            # APOLLO's projections, and the numbers and moments of the Adafactors' columns.
            columns = {"column_adafactor": 32 + 40, "stream_adafactor": 512 + 768}.get(name, 0)
            replicated = 2 * 16 * 512 * 4 if name == "apollo" else 8 * columns
            assert size - replicated == pytest.approx((state_and_traffic(name)[0] - replicated) / len(ranks), rel=0.05)
            assert sent_per_gradient_byte < {"apollo": 0.1, "ldadamw": 0.25, "dct_adamw": 0.3}.get(name, 0.001), name

    for case, (stats, held, planned) in ranks[0]["stats"].items():
        assert held == planned, case
        if case in AS_ONE_PROCESS:
            alone = stats_and_sizes(case)[0]
            for name in alone.keys() - {"state_bytes", "step_seconds", "peak_device_bytes"}:
                assert stats[name] == pytest.approx(alone[name], rel=1e-4, abs=1e-12), (case, name)

    refused = ranks[0]["refusals"]
    assert "FSDP2 reduces dense gradients" in refused["compact"]
    assert "int8" in refused["grad"]
    assert "use 'block'" in refused["global"]
    assert "whole model" in refused["wrapper"]
    table = (ROOT / "docs" / "distributed.md").read_text()
    assert [name for name in ENTRIES if refused[name] == "accepted"] == SHARDING
    for name in REGISTRY:  # the table's other columns are tested in test_ddp.py and test_local_rounds.py
        cells = re.search(rf"^\| `{name}` \|(.*)\|$", table, re.MULTILINE)[1].split("|")
        assert cells[2].strip().startswith("no") == (refused[name] != "accepted"), name


@pytest.mark.parametrize("name", ENTRIES)
def test_flattened_parameters_are_refused(name):
    for mark in ("_is_flat_param", "ds_id"):
        setattr(param := nn.Parameter(torch.ones(9)), mark, True)
        with pytest.raises(TypeError, match="Use FSDP2"):
            ENTRIES[name].optimizer([param])


def test_sharded_state_is_refused_without_shards():
    model, optimizer = start("ldadamw")
    train(model, optimizer, range(1))
    saved = optimizer.state_dict()
    saved["state"][0] = {"saved_on_4_ranks": True} | saved["state"][0]
    with pytest.raises(CheckpointError, match="saved in 4 shards"):
        optimizer.load_state_dict(saved)
