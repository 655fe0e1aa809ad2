"""Each figure of `stats()`, against the same thing worked out from weights and gradients."""

import copy

import pytest
import torch
from torch import nn

from memopt_core import REGISTRY, LocalOptimizer, NanoAdam
from memopt_core.stats.recording import Record, on_new_stats
from support import randn, small_options, through_disk

FEEDBACK = [
    ("ldadamw", {"error_storage": "full"}),
    ("ldadamw", {"error_storage": "int8", "proj_type": "right"}),
    ("dct_adamw", {"error_storage": "full"}),
    ("sparse_mfac", {}),
    ("sparse_mfac", {"strategy": "global"}),
]


def start(name, **options):
    params = [nn.Parameter(randn(*shape, seed=seed)) for seed, shape in enumerate([(9, 14), (9,), (9, 14), (3, 8, 5)])]
    return params, REGISTRY[name].optimizer(params, **small_options(name, **{"log_every": 1} | options))


def norm(tensors):
    return float(torch.cat([tensor.detach().double().flatten() for tensor in tensors]).norm())


def step(params, optimizer, number):
    """Returns the gradients, and the changes of the weights."""
    before = [param.detach().clone() for param in params]
    grads = [randn(*param.shape, seed=10 * number + index + 10) for index, param in enumerate(params)]
    sum((param * grad).sum() for param, grad in zip(params, grads, strict=True)).backward()
    optimizer.step()
    optimizer.zero_grad()
    return grads, [param.detach() - old for param, old in zip(params, before, strict=True)]


def errors(optimizer):
    states = [state for state in optimizer.state.values() if "error" in state]
    return [
        state["error"].view(len(state["error_scales"]), -1) * state["error_scales"]
        if "error_scales" in state
        else state["error"]
        for state in states
    ]


@pytest.mark.parametrize(("name", "options"), FEEDBACK)
def test_the_norms_of_error_feedback(name, options):
    params, optimizer = start(name, log_every=5, **options)
    history = [step(params, optimizer, number) for number in range(5)]
    (grads, changes), stats, error = history[-1], optimizer.stats(), norm(errors(optimizer))
    assert error > 1
    expected = {
        "grad_norm": norm(grads),
        "update_norm": norm(changes),
        "error_norm": error,
        "error_over_grad_sum": error / sum(norm(grads) for grads, _ in history),
    }
    assert {key: stats[key] for key in expected} == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize("name", ["ldadamw", "dct_adamw"])
def test_the_captured_share_is_of_the_subspace_that_the_weights_moved_in(name):
    params = [nn.Parameter(randn(9, 14, seed=seed).double()) for seed in range(2)]
    optimizer = REGISTRY[name].optimizer(params, rank=2, log_every=1)
    grads, changes = [step(params, optimizer, number) for number in range(3)][-1]
    inside = [change.svd().U[:, :2].T @ grad.double() for grad, change in zip(grads, changes, strict=True)]
    assert optimizer.stats()["captured_share"] == pytest.approx((norm(inside) / norm(grads)) ** 2)


@pytest.mark.parametrize("name", ["ldadamw", "sparse_mfac"])
def test_the_sum_of_gradient_norms_survives_a_resume_and_a_copy(name):
    params, optimizer = start(name)
    for number in range(3):
        step(params, optimizer, number)
    copied = copy.deepcopy((params, optimizer))
    resumed = start(name)
    resumed[1].load_state_dict(through_disk(optimizer.state_dict()))
    for run in ((params, optimizer), copied, resumed):
        step(*run, 3)
    assert len({each.stats()["error_over_grad_sum"] for each in (optimizer, copied[1], resumed[1])}) == 1


def test_a_figure_that_cannot_be_known_is_left_out():
    params, optimizer = start("ldadamw", log_every=0)
    step(params, optimizer, 0)
    optimizer.set_options(log_every=1)
    step(params, optimizer, 1)
    assert "grad_norm" in optimizer.stats()
    assert "error_over_grad_sum" not in optimizer.stats()

    params, optimizer = start("ldadamw", error_storage="grad")
    _, changes = [step(params, optimizer, number) for number in range(2)][-1]
    stats = optimizer.stats()
    assert (stats["error_norm"], stats["update_norm"]) == pytest.approx((norm(errors(optimizer)), norm(changes)), 1e-3)
    assert stats.keys().isdisjoint({"grad_norm", "error_over_grad_sum", "captured_share"})


@pytest.mark.parametrize("compact", [False, True])
def test_nanoadams_update_counts_are_the_steps_at_which_a_weight_moved(compact):
    params = [nn.Parameter(randn(20, 30, seed=seed) / 30) for seed in range(2)]
    options = small_options("nanoadam", log_every=1, compact_grads=compact)
    optimizer = NanoAdam(params, track_updates=True, **options)
    counts = sum(torch.stack(step(params, optimizer, number)[1]) != 0 for number in range(8)).double()
    expected = {
        "ever_updated_share": float((counts > 0).double().mean()),
        "update_count_mean": float(counts[counts > 0].mean()),
        "update_count_max": float(counts.max()),
    }
    assert expected["ever_updated_share"] > optimizer.stats()["density"] == 0.25
    assert {key: optimizer.stats()[key] for key in expected} == pytest.approx(expected)


def test_nanoadams_effective_rate_for_a_steady_gradient_and_only_on_request():
    for tracked in (True, False):
        param = nn.Parameter(randn(20, 30) / 30)
        optimizer = NanoAdam([param], **small_options("nanoadam", log_every=4, track_updates=tracked))
        for _ in range(4):
            param.grad = torch.full_like(param, 5.0).index_fill(0, torch.arange(10), 0)
            optimizer.step()
        assert optimizer.stats().get("effective_lr") == (pytest.approx(0.01 / 5, rel=1e-3) if tracked else None)


@pytest.mark.parametrize("kind", ["named", "around torch", "around ours"])
def test_local_training_reports_its_round_and_moments(kind):
    params, optimizer = start("local_adamw", log_every=2, init_h=3)
    if kind != "named":
        inner = torch.optim.AdamW(params) if kind == "around torch" else REGISTRY["ldadamw"].optimizer(params, rank=2)
        optimizer = LocalOptimizer(inner, 0, 10, init_h=3, log_every=2)
    on_new_stats(optimizer, (heard := []).append, prefix="")
    grads, _ = [step(params, optimizer, number) for number in range(2)][-1]
    expected = {"step": 2, "local_steps": 3, "bytes_sent": 0, "grad_norm": norm(grads), "weight_norm": norm(params)}
    for name in ("exp_avg", "exp_avg_sq"):
        moments = [optimizer.state[param][name] for param in params]
        expected |= {f"{name}_l2": norm(moments), f"{name}_l1": sum(float(each.abs().sum()) for each in moments)}
    step(params, optimizer, 2)
    assert {key: optimizer.stats()[key] for key in expected} == pytest.approx(expected, rel=1e-5)
    assert heard == [optimizer.stats()]


@pytest.mark.parametrize("name", [name for name, entry in REGISTRY.items() if not entry.second_order])
def test_other_steps_make_no_record_and_each_listener_hears_each_record_once(name, monkeypatch):
    params, optimizer = start(name, log_every=3)
    heard, made = ([], []), []
    monkeypatch.setattr(Record, "finish", lambda *args, finish=Record.finish: made.append(finish(*args)))
    for listener in heard:
        on_new_stats(optimizer, listener.append)
    for number in range(7):
        step(params, optimizer, number)
    assert len(made) == 2
    assert [[stats["memopt/step"] for stats in listener] for listener in heard] == [[3, 6]] * 2
    last = heard[0][-1]
    assert last["memopt/step_seconds"] > 0
    assert last["memopt/peak_device_bytes"] > last["memopt/state_bytes"] > 0
