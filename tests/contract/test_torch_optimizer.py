"""It is a normal torch optimizer."""

import copy
import inspect
import math

import pytest
import torch

from harness import SHAPES, as_parameters, loss_of, snapshot, train
from memopt_core import OptionError, state_bytes
from support import assert_identical, randn, small_options


def test_it_descends(method):
    params, optimizer = method.start()
    before = loss_of(params, 0)
    assert loss_of(train(params, optimizer, [0] * 6), 0) < before


def test_groups_have_their_own_options(auto):
    params = auto.params()
    every_column = {"density": 1} if auto.entry.takes("density") else {}
    before, (wide, bias, tall) = snapshot(params), params.items()
    optimizer = auto.build([{"params": [wide], "lr": 0.0, "name": "a label"}, {"params": [bias]}], **every_column)
    optimizer.add_param_group({"params": [tall], "lr": 1e-9, "weight_decay": 5e8})
    after = train(params, optimizer, 1)
    assert torch.equal(after["wide.weight"], before["wide.weight"])
    assert not torch.equal(after["wide.bias"], before["wide.bias"])
    torch.testing.assert_close(after["tall.weight"], before["tall.weight"] / 2)


def test_a_scheduler_may_start_from_zero(method):
    params, optimizer = method.start(dtype=torch.bfloat16, weight_decay=0.1, lr=0.1)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: step)
    before = snapshot(params)
    assert_identical(train(params, optimizer, 1), before)
    scheduler.step()
    assert all(not torch.equal(value, before[name]) for name, value in train(params, optimizer, 1).items())


def test_closures_and_step_hooks(auto):
    (params, optimizer), calls = auto.start(), []
    optimizer.register_step_pre_hook(lambda *_: calls.append("before"))
    optimizer.register_step_post_hook(lambda *_: calls.append("after"))

    def closure():
        calls.append(loss_of(params, 0))
        optimizer.backward(calls[-1])
        return calls[-1]

    with torch.no_grad():
        loss = optimizer.step(closure)
    assert calls == ["before", loss, "after"]
    assert_identical(snapshot(params), train(*auto.start(), 1))


@pytest.mark.parametrize("clip", [False, True])
def test_grad_scaler_unscales_and_skips(method, clip):
    def run(scale, steps):
        params, optimizer = method.start_waiting()
        scaler = torch.amp.GradScaler(method.device, init_scale=scale)
        for step in steps:
            before = copy.deepcopy(optimizer.state_dict()["state"])
            overflow = params["tall.weight"].square().sum() * math.inf if step is None else 0
            optimizer.backward(scaler.scale(loss_of(params, step or 0).to(method.device) + overflow))
            if clip:
                scaler.unscale_(optimizer)
                optimizer.clip_grad_norm_(1.0)
            scaler.step(optimizer)
            scaler.update()
            for param in params.values():  # as `model.zero_grad()` does
                param.grad = None
            if step is None:
                assert_identical(optimizer.state_dict()["state"], before)
        return snapshot(params), optimizer.state_dict()["state"], scaler.get_scale()

    *skipping, scale = run(1024.0, [None, 0, 1, None, 2])
    assert scale == 256
    assert_identical(skipping, run(1.0, [0, 1, 2])[:2])


def test_grad_scaler_hands_no_bf16_to_a_kernel_that_lacks_it_on_cuda(variant, monkeypatch):
    def as_on_cuda(grads, *args):
        assert torch.bfloat16 not in {grad.dtype for grad in grads}
        return unscale(grads, *args)

    def run(scaler, overflows):
        params, optimizer = variant.start(dtype=torch.bfloat16)
        for step in range(2):
            optimizer.backward(scaler.scale(loss_of(params, step)))
            scaler.step(optimizer), scaler.update(), optimizer.zero_grad()
        trained = snapshot(params)
        for name in overflows:
            optimizer.backward(scaler.scale(params[name].square().sum() * math.inf))
            scaler.step(optimizer), scaler.update(), optimizer.zero_grad()
        assert_identical(snapshot(params), trained)
        return trained

    unscale = torch._amp_foreach_non_finite_check_and_unscale_
    monkeypatch.setattr(torch, "_amp_foreach_non_finite_check_and_unscale_", as_on_cuda)
    scaled = run(scaler := torch.amp.GradScaler("cpu", init_scale=1024.0), ["tall.weight", "wide.bias"])
    assert scaler.get_scale() == 256
    assert_identical(scaled, run(torch.amp.GradScaler("cpu", enabled=False), []))


def test_clipping_returns_the_norm_and_enforces_it(method):
    params, optimizer = method.start()
    optimizer.backward(loss_of(params, 0))
    norm = optimizer.clip_grad_norm_(math.inf)
    assert norm > 1
    assert optimizer.clip_grad_norm_(0.5) == norm
    assert optimizer.grad_norm().item() == pytest.approx(0.5, rel=1e-5)


def test_a_deep_copy_runs_on_alone(method):
    params, optimizer = method.start()
    train(params, optimizer, 2)
    copied = copy.deepcopy((params, optimizer))
    assert_identical(train(*copied, range(2, 4)), train(params, optimizer, range(2, 4)))


def test_the_model_may_be_converted_and_compiled_after_set_up(auto):
    def run(late):
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Linear(8, 9), torch.nn.Tanh(), torch.nn.Linear(9, 8))
        optimizer = auto.entry.create(model if late else model.double(), **small_options(auto.name))
        forward = torch.compile(model.double(), backend="eager") if late else model
        for step in range(2):
            optimizer.backward(forward(randn(4, 8, seed=step).double()).square().sum())
            optimizer.step()
            optimizer.zero_grad()
        return model.state_dict()

    assert_identical(run(late=True), run(late=False))


def test_a_step_bumps_version_counters(method):
    params, optimizer = method.start_waiting()
    optimizer.backward(loss_of(params, 0))
    stale = [param.square().sum() for param in params.values()]
    optimizer.step()
    for loss in stale:
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


def test_randomness_is_our_own(method):
    def run(seed, global_seed):
        torch.manual_seed(global_seed)
        before = torch.get_rng_state()
        result = train(*method.start(dtype=torch.bfloat16, seed=seed, weight_decay=0.1), 2)
        assert torch.equal(torch.get_rng_state(), before)
        return torch.cat([value.flatten() for value in result.values()])

    first = run(0, 0)
    assert torch.equal(first, run(0, 1))
    assert not torch.equal(first, run(1, 0))


def test_state_is_as_declared_and_stays_flat(method):
    params, optimizer = method.start(log_every=2)
    declared = sum(optimizer.declared_state_bytes().values())
    assert optimizer.stats() == {}
    for step in range(4):
        train(params, optimizer, [step])
        assert state_bytes(optimizer) == declared
    stats = optimizer.stats()
    assert (stats["step"], stats["state_bytes"]) == (4, declared)
    assert all(type(value) is float and math.isfinite(value) for value in stats.values())


def test_a_step_allocates_nothing_the_size_of_the_model(auto):
    params, optimizer = auto.start({f"layer{index}.weight": (128, 128) for index in range(24)})
    with torch.profiler.profile(profile_memory=True) as profile:  # it sees only frees of what it saw allocated
        train(params, optimizer, 2)
        optimizer.backward(loss_of(params, 2))
        with torch.profiler.record_function("measured"):
            optimizer.step()
    events = sorted(profile.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    measured = events[[event.name() for event in events].index("measured") :]
    changes = torch.tensor([0] + [event.nbytes() for event in measured if event.name() == "[memory]"])
    assert changes.cumsum(0).max() < sum(param.nbytes for param in params.values()) / 2


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_gpu_step_does_not_wait_for_the_host(auto):
    params = as_parameters(auto.params(), "cuda")
    optimizer = auto.build(params)
    for step in range(4):
        optimizer.backward(loss_of(params, step))
        torch.cuda.set_sync_debug_mode("error" if step else "default")
        try:
            optimizer.clip_grad_norm_(1.0)
            optimizer.step()
        finally:
            torch.cuda.set_sync_debug_mode("default")
        optimizer.zero_grad()
    assert optimizer.steps_taken == 4


def test_options_are_checked_in_the_constructor_and_in_groups(auto):
    params = list(auto.params(SHAPES).values())
    assert list(inspect.signature(auto.entry.optimizer).parameters)[:2] == ["params", "lr"]
    for bad, message in [
        ({"weight_dacay": 0.1}, "Did you mean 'weight_decay'"),
        ({"amsgrad": True}, "no option 'amsgrad'"),
        ({"lr": -1}, "lr must be a number, at least 0; got -1"),
        *(({name: object()}, f"{name} must be") for name in auto.entry.schema.specs()),
    ]:
        with pytest.raises(OptionError, match=message):
            auto.build(params, **bad)
        with pytest.raises(OptionError, match=message):
            auto.build([{"params": params, **bad}])
    with pytest.raises(OptionError, match="whole optimizer"):
        auto.build([{"params": params, "log_every": 7}])


def test_recording_does_not_change_the_run(auto):
    assert_identical(train(*auto.start(log_every=1), 4), train(*auto.start(log_every=0), 4))
