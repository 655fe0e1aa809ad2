import copy
import math

import pytest
import torch
import torch.distributed as dist
from torch import nn

import models
from memopt_core import LocalAdamW, LocalOptimizer, LocalSGD, create_optimizer, reestimate_batchnorm, wrap_ddp
from memopt_core.distributed import averaging
from support import assert_identical, randn, through_disk
from traffic import bytes_sent
from workers import refusal, shared_results_of

KINDS = {
    "wrapper": lambda model, **more: LocalOptimizer(torch.optim.AdamW(model.parameters(), 0.01), 0, 10, **more),
    "named": lambda model, **more: create_optimizer("local_adamw", model, 0.01, total_steps=10, **more),
}

MID_ROUND = {"params": [], "rounds": {"steps_done": 1, "length": 2, "steps_left": 1, "bytes_sent": 0}}


def network(batchnorm=False):
    middle = nn.BatchNorm1d(64) if batchnorm else nn.Tanh()
    return models.seeded(lambda: nn.Sequential(nn.Linear(32, 64, bias=not batchnorm), middle, nn.Linear(64, 4)))


def weights(model):
    return copy.deepcopy(model.state_dict())


def take_step(model, optimizer, step):
    model(randn(8, 32, seed=10 * step + dist.get_rank())).square().mean().backward()
    averaged = optimizer.step()
    optimizer.zero_grad()
    return averaged


def sent_per_step(optimizer_of):
    model = network()
    optimizer = optimizer_of(model)
    wrapped, sent = wrap_ddp(model, optimizer), []
    for step in range(6):
        dist.barrier()
        before = bytes_sent()
        take_step(wrapped, optimizer, step)
        dist.barrier()
        sent.append(bytes_sent() - before)
    return {"weights": weights(model), "sent": sent}


def interrupted_run(kind, interrupt):
    model = network(batchnorm=True)
    optimizer, seen = KINDS[kind](model, init_h=4), {}
    optimizer.attach(model)
    for step in range(10):
        if step == 6 and interrupt:
            seen["own"] = weights(model)
            with optimizer.averaged():
                seen["average"] = weights(model)
                reestimate_batchnorm(model, [randn(8, 32)])
                seen["saved"] = through_disk((model.state_dict(), optimizer.state_dict()))
            if interrupt == "resume":
                model = network(batchnorm=True)
                optimizer = KINDS[kind](model, init_h=4)
                optimizer.attach(model)
                model.load_state_dict(seen["saved"][0])
                optimizer.load_state_dict(seen["saved"][1])
        take_step(model, optimizer, step)
    return seen | {"final": {name: value for name, value in weights(model).items() if "tracked" not in name}}


def uneven_workers(kind):
    """Rank 1 never has a gradient for the last layer, and overflows on the step that ends a round."""
    model, odd = network(), dist.get_rank() == 1
    moments = {"optim_fields_to_average": ["exp_avg"]} if kind == "wrapper" else {"avg_m": True}
    optimizer, scaler = KINDS[kind](model, init_h=2, **moments), torch.amp.GradScaler("cpu")
    for step in range(4):
        loss = (model[0] if odd else model)(randn(8, 32, seed=step)).square().mean()
        scaler.scale(loss * (math.inf if odd and step == 1 else 1)).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    return weights(model), optimizer.state[model[0].weight]["exp_avg"]


def averages():
    averaging.BUCKET_ENTRIES, rank = 16, dist.get_rank()
    tensors = [
        randn(5, 3, 7, seed=rank).permute(2, 0, 1),
        randn(seed=rank),
        torch.full((40,), 6e4, dtype=torch.float16),
    ]
    with torch.profiler.profile(record_shapes=True) as profile:
        averaging.average_(tensors)
    sizes = [event.input_shapes[0][0] for event in profile.events() if event.name == "gloo:all_reduce"]
    averaging.BUCKET_ENTRIES = 1 << 22
    pair, in_pair = dist.new_group([0, 1]), torch.tensor([float(rank)])
    if rank < 2:
        averaging.average_([in_pair], pair)
    return {"tensors": tensors, "largest_message": max(sizes), "in_pair": in_pair}


def mistakes():
    def diverging(seed, init_h):
        model = network()
        model[0].weight.data += seed
        optimizer = KINDS["named"](model, init_h=init_h)
        while not take_step(model, optimizer, 0):
            pass

    optimizer, rank = KINDS["named"](network()), dist.get_rank()
    rank_zeros = optimizer.state_dict() | {"worker": {"rank": 0, "workers": dist.get_world_size()}}
    return [
        refusal(lambda: diverging(rank, 1)),
        refusal(lambda: diverging(0, 1 + rank)),
        refusal(lambda: optimizer.load_state_dict(rank_zeros)),
        refusal(lambda: optimizer.load_state_dict({"state": {}, "param_groups": [MID_ROUND]})),
    ]


def on_each_rank(folder):
    model = network(batchnorm=True)
    reestimate_batchnorm(model, (randn(8, 32, seed=2 * dist.get_rank() + batch) for batch in range(2)))
    return {
        "ddp": sent_per_step(lambda model: torch.optim.SGD(model.parameters(), 0.1)),
        "h1": sent_per_step(lambda model: LocalOptimizer(torch.optim.SGD(model.parameters(), 0.1), 0, 6)),
        "h1 named": sent_per_step(lambda model: LocalSGD(model.parameters(), 0.1)),
        "h3": sent_per_step(lambda model: LocalAdamW(model.parameters(), init_h=3)),
        "runs": {kind: {way: interrupted_run(kind, way) for way in ("", "look", "resume")} for kind in KINDS},
        "uneven": {kind: uneven_workers(kind) for kind in KINDS},
        "averages": averages(),
        "mistakes": mistakes(),
        "running_mean": model[1].running_mean,
    }


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    return shared_results_of(on_each_rank, 3, tmp_path_factory)


def test_sgd_with_rounds_of_one_step_equals_ddp(ranks):
    for name in ("h1", "h1 named"):
        torch.testing.assert_close(ranks[0][name]["weights"], ranks[0]["ddp"]["weights"])


def test_nothing_crosses_between_rounds(ranks):
    model_bytes = sum(param.nbytes for param in network().parameters())
    for rank in ranks:
        assert all(sent > model_bytes for sent in rank["ddp"]["sent"])
        assert [sent > model_bytes / 8 for sent in rank["h3"]["sent"]] == [False, False, True] * 2  # barriers aside


@pytest.mark.parametrize("kind", KINDS)
def test_looking_and_resuming_in_mid_round_change_nothing(ranks, kind):
    runs = [rank["runs"][kind] for rank in ranks]
    for run in runs:
        for way in run.values():
            assert_identical(way["final"], runs[0][""]["final"])
    own = torch.stack([run["look"]["own"]["0.weight"] for run in runs])
    assert not torch.equal(own[0], own[1])
    torch.testing.assert_close(runs[2]["look"]["average"]["0.weight"], own.mean(0))


@pytest.mark.parametrize("kind", KINDS)
def test_another_number_of_workers_resumes_from_the_average(ranks, kind, caplog):
    (average, state), model = ranks[0]["runs"][kind]["look"]["saved"], network(batchnorm=True)
    model.load_state_dict(average)
    KINDS[kind](model, init_h=4).load_state_dict(state)
    assert_identical(model.state_dict(), average)
    assert "written by 3 workers and there are now 1" in caplog.text


def test_missing_gradients_and_a_skipped_step_hang_nothing(ranks):
    assert_identical(ranks[1]["uneven"], ranks[0]["uneven"])
    assert all(value.isfinite().all() for kind in KINDS for value in ranks[1]["uneven"][kind][0].values())


def test_averaging_is_bounded_in_fp32_and_within_a_group(ranks):
    result = ranks[0]["averages"]
    torch.testing.assert_close(
        result["tensors"][0], sum(randn(5, 3, 7, seed=rank) for rank in range(3)).permute(2, 0, 1) / 3
    )
    assert (result["tensors"][2] == 6e4).all()
    assert result["largest_message"] == 16
    assert [rank["averages"]["in_pair"].item() for rank in ranks] == [0.5, 0.5, 2]


def test_workers_that_disagree_are_told(ranks):
    for message, cause in zip(
        ranks[1]["mistakes"], ["different weights", "different steps", "state of worker 0", "own weights"], strict=True
    ):
        assert cause in message


def test_batchnorm_is_reestimated_over_batches_and_workers(ranks):
    inputs = torch.cat([randn(8, 32, seed=seed) for seed in range(6)])
    torch.testing.assert_close(ranks[2]["running_mean"], network(batchnorm=True)[0](inputs).mean(0))
