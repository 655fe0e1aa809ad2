"""Local training in one process: the rule for H, the plain optimizers, and the retrying scaler."""

import copy
import math

import pytest
import torch

import models
from memopt_core import LocalAdamW, LocalOptimizer, LocalSGD, NanoAdam, OptionError, RetryingScaler
from support import assert_identical, randn


def layer():
    return models.seeded(torch.nn.Linear, 5, 4)


def train(model, optimizer, steps=4):
    for step in range(steps):
        model(randn(3, 5, seed=step)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    return model.state_dict()


@pytest.mark.parametrize("named", [False, True])
def test_round_lengths_follow_the_rule_under_a_cosine_schedule(named):
    def rate(step):
        return 0.1 * (step / 6 if step < 6 else (1 + math.cos(math.pi * (step - 6) / 94)) / 2)

    expected = []
    while (done := sum(expected)) < 100:
        expected.append(min(4 if done < 6 else max(math.floor((0.13 / rate(done)) ** 2), 2), 100 - done))

    rounds, params = (
        {"warmup_steps": 6, "total_steps": 100, "alpha": 0.13, "min_h": 2, "init_h": 4},
        layer().parameters(),
    )
    optimizer = LocalSGD(params, 1.0, **rounds) if named else LocalOptimizer(torch.optim.SGD(params, 1.0), **rounds)
    scheduler, announced, ends = torch.optim.lr_scheduler.LambdaLR(optimizer, rate), [], [0]
    for step in range(1, 101):
        announced.append(optimizer.get_local_step())
        ends += [step] * optimizer.step()
        scheduler.step()
    assert torch.tensor(ends).diff().tolist() == expected
    assert announced == [length for length in expected for _ in range(length)]
    assert max(expected) > 10


@pytest.mark.parametrize(
    ("lr", "step_ctr", "length"), [(0.0, 3, 47), (0.1, 0, 9), (0.1, 45, 5), (0.1, 60, 1), (1e-300, 0, 50)]
)
def test_the_edges_of_the_rule(lr, step_ctr, length):
    optimizer = LocalOptimizer(torch.optim.SGD(layer().parameters(), lr), 0, 50, alpha=0.3, step_ctr=step_ctr)
    assert optimizer.get_local_step() == length


@pytest.mark.parametrize(
    ("ours", "theirs", "options"),
    [
        (LocalSGD, torch.optim.SGD, {"weight_decay": 0.1}),
        (LocalSGD, torch.optim.SGD, {"momentum": 0.9}),
        (LocalSGD, torch.optim.SGD, {"momentum": 0.9, "nesterov": True}),
        (LocalAdamW, torch.optim.AdamW, {"weight_decay": 0.1}),
    ],
)
def test_one_process_is_the_plain_optimizer(ours, theirs, options):
    named, plain, wrapped = layer(), layer(), layer()
    expected = train(plain, theirs(plain.parameters(), 0.1, **options))
    torch.testing.assert_close(train(named, ours(named.parameters(), 0.1, init_h=3, **options)), expected)
    copied = copy.deepcopy((wrapped, LocalOptimizer(theirs(wrapped.parameters(), 0.1, **options), 0, 4, init_h=3)))
    assert_identical(train(*copied), expected)


def test_fields_that_cannot_be_averaged():
    model = layer()
    with pytest.raises(OptionError, match="something else on each worker"):
        LocalOptimizer(NanoAdam(model.parameters()), 0, 9, optim_fields_to_average=["exp_avg"])
    with pytest.raises(OptionError, match="Did you mean 'exp_avg'"):
        train(model, LocalOptimizer(torch.optim.AdamW(model.parameters()), 0, 9, optim_fields_to_average=["exp_avgg"]))
    with pytest.raises(OptionError, match="one float per weight"):
        train(model, LocalOptimizer(torch.optim.Adafactor([model.weight]), 0, 9, optim_fields_to_average=["row_var"]))


@pytest.mark.parametrize("kind", [torch.optim.SGD, lambda params: NanoAdam(params, k_init=1, compact_grads=True)])
def test_the_scaler_retries_grows_and_gives_up(kind):
    model, reference, scales = layer(), layer(), []
    optimizer, scaler = kind(model.parameters()), RetryingScaler(2.0**18, growth_interval=2, max_retries=4)

    def passes(scale):
        scales.append(scale)
        (model(torch.ones(5)).half().float().sum() * scale).backward()

    assert scaler.accumulate(optimizer, passes)
    assert scales == [2.0**18, 2.0**17, 2.0**16, 2.0**15]
    reference(torch.ones(5)).sum().backward()
    assert torch.equal(model.bias.grad, reference.bias.grad)
    assert all(scaler.accumulate(optimizer, passes) for _ in range(2))
    assert scaler.scale == 2.0**16
    assert not scaler.accumulate(optimizer, lambda scale: passes(math.nan))
    assert (scaler.scale, model.bias.grad) == (2.0**16, None)
