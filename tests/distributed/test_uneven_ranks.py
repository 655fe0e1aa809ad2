"""Ranks that differ in what they use, train or read. Replicas end equal, and equal to one process."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

import models
from memopt_core import create_optimizer, wrap_ddp
from memopt_core.distributed.averaging import rank, world_size
from support import ENTRIES, assert_identical, randn, small_options
from workers import refusal, shared_results_of

COMPACT = [name for name, entry in ENTRIES.items() if entry.takes("compact_grads") and not entry.capabilities.streams]
CASES = {name: (name, {"init_h": 4, "total_steps": 7} if entry.local else {}) for name, entry in ENTRIES.items()}
CASES |= {f"{name}, compact": (name, {"compact_grads": True}) for name in COMPACT}
CASES |= {
    f"{name}, grad": (name, {"error_storage": "grad"}) for name in ENTRIES if ENTRIES[name].takes("error_storage")
}
CASES["adahessian, interval"] = ("adahessian", {"hessian_interval": 2})


class Experts(nn.Module):
    def __init__(self, bias=True):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(8, 8, bias=bias) for _ in range(5))

    def forward(self, inputs, used):
        for index in used:
            inputs = self.layers[index](inputs).sin()
        return inputs.square().sum()


def start(case, model, **ddp_options):
    name, options = CASES[case]
    options = ({"error_storage": "full"} if ENTRIES[name].takes("error_storage") else {}) | options
    optimizer = ENTRIES[name].create(model, **small_options(name, weight_decay=0.1, **options))
    return optimizer, wrap_ddp(model, optimizer, **ddp_options) if world_size() > 1 else model


def changing(case):
    """Layer 1 is used by one rank at a time, 2 by none; 3 is unfrozen in mid-run, and 4 frozen."""
    model = models.seeded(Experts).double()
    model.layers[3].requires_grad_(False)
    optimizer, wrapped = start(case, model, find_unused_parameters=True)
    for step in range(7):
        model.layers[3].requires_grad_(step >= 2)
        model.layers[4].requires_grad_(step < 5)
        loss = 0
        for own in [rank()] if world_size() > 1 else range(2):
            used = [0, 3, 4] + [1] * (step > 0 and step % 2 == own)
            loss += wrapped(randn(4, 8, seed=2 * step + own).double(), used) * world_size() / 2
        optimizer.backward(loss)
        optimizer.step()
        optimizer.zero_grad()
    return model.state_dict()


def stock_loop(name, dtype, bias, reentrant=False):
    """With stock tools, and norms that rank 0 alone reads. Without biases, DDP itself has nothing to reduce."""
    model, norms = models.seeded(Experts, bias).to(dtype), []
    if reentrant:
        model.forward = lambda inputs, used, whole=model.forward: checkpoint(whole, inputs, used, use_reentrant=True)
    optimizer, wrapped = start(f"{name}, compact", model)
    scaler = torch.amp.GradScaler("cpu", init_scale=8.0)
    for step in range(5):
        for own in [rank()] if world_size() > 1 else range(2):
            inputs = randn(4, 8, seed=2 * step + own, dtype=dtype).requires_grad_()
            poison = torch.inf if (step, own) == (1, 1) else 1
            scaler.scale(wrapped(inputs, range(5)) * poison * world_size() / 2).backward()
        scaler.unscale_(optimizer)
        if rank() == 0 and step != 1:
            norms += [optimizer.grad_norm().item(), model.layers[0].weight.grad.norm().item()]
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        nn.utils.clip_grad_value_(model.parameters(), 0.02)
        scaler.step(optimizer)
        scaler.update()
        model.zero_grad()
    assert (optimizer.steps_taken, list(dict(model.named_parameters()))[-1][:8]) == (4, "layers.4")
    return model.state_dict(), norms


def stock_loops():
    settings = [(torch.float32, True), (torch.float32, False), (torch.float32, True, True), (torch.bfloat16, True)]
    return [stock_loop(name, *each) for each in settings for name in COMPACT]


def joined(case):
    optimizer, wrapped = start(case, model := models.seeded(Experts))

    def train():
        with wrapped.join():
            for step in range(2 + rank()):
                optimizer.backward(wrapped(randn(4, 8, seed=step), range(5)))
                optimizer.step()
                optimizer.zero_grad()

    outcome = refusal(train)
    return model.state_dict() if outcome == "accepted" else outcome


def reads_alone_and_reduces_by_hand():
    optimizer, wrapped = start("adahessian", models.seeded(Experts))
    optimizer.backward(wrapped(randn(4, 8), range(5)))
    rank() or optimizer.grad_norm()
    optimizer = create_optimizer("nanoadam", layer := nn.Linear(8, 8), compact_grads=True)
    optimizer.replicated = False
    layer(randn(8)).sum().backward()
    return refusal(lambda: dist.all_reduce(layer.weight.grad))


def on_each_rank(folder):
    return {
        "changing": {case: changing(case) for case in CASES},
        "stock": stock_loops(),
        "joined": {case: joined(case) for case in CASES},
        "static": refusal(lambda: start("adahessian", Experts(), static_graph=True)),
        "by hand": reads_alone_and_reduces_by_hand(),
    }


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    return shared_results_of(on_each_rank, 2, tmp_path_factory)


@pytest.mark.parametrize("case", CASES)
def test_unused_frozen_and_unfrozen_parameters(ranks, case):
    first, second = (each["changing"][case] for each in ranks)
    assert_identical(first, second)
    untrained = models.seeded(Experts).double().state_dict()
    assert [torch.equal(first[key], untrained[key]) for key in first if "weight" in key] == [0, 0, 1, 0, 0]
    if not ENTRIES[CASES[case][0]].local:
        torch.testing.assert_close(first, changing(case), rtol=1e-5, atol=1e-7)


def test_stock_tools_on_compact_gradients(ranks):
    for (first, norms), (second, _), alone in zip(*(each["stock"] for each in ranks), stock_loops(), strict=True):
        assert_identical(first, second)
        tolerance = 0.05 if first["layers.0.weight"].dtype == torch.bfloat16 else 1e-4
        torch.testing.assert_close((first, norms), alone, rtol=tolerance, atol=tolerance)
    assert "wrap_ddp() sends it" in ranks[0]["by hand"]
    assert "static_graph=True cannot" in ranks[0]["static"]


@pytest.mark.parametrize("case", CASES)
def test_join_works_or_is_refused_on_every_rank(ranks, case):
    first, second = (each["joined"][case] for each in ranks)
    assert_identical(first, second)
    entry = ENTRIES[CASES[case][0]]
    assert ("as many batches" in first) == (
        entry.local or entry.second_order or entry.capabilities.streams or case.endswith(("compact", "grad"))
    )
