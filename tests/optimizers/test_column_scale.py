"""The columns' rate: ColumnAdafactor's cap, and what both column methods say about it."""

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler

from memopt_core import ColumnAdafactor, ColumnAdam, OptionError, StreamAdafactor, create_optimizer
from memopt_core.binding.summary import summarize
from support import through_disk


def weights(size=0.02):
    return torch.full((4, 160), size, dtype=torch.float64, requires_grad=True)  # 8 columns train, so n / k is 20


def change_in_a_step(optimizer, param):
    before, param.grad = param.detach().clone(), torch.ones_like(param)
    optimizer.step()
    return (before - param).max().item()


def warnings(caplog):
    return [record.message for record in caplog.records if record.levelname == "WARNING"]


@pytest.mark.parametrize(
    ("lr", "options", "rate"),
    [
        (1e-5, {}, 2e-4),
        (1e-4, {}, 1e-3),
        (1e-4, {"max_relative_step": 0.01}, 2e-4),
        (5e-3, {}, 5e-3),
        (1e-3, {"lr_scale": 7}, 7e-3),
        (1e-5, {"rank": 2}, 8e-4),
    ],
)
def test_the_rate_that_the_columns_get(lr, options, rate):
    param = weights()
    assert change_in_a_step(ColumnAdafactor([param], lr, **options), param) == pytest.approx(rate)


@pytest.mark.parametrize(
    "warm_up",
    [
        lambda optimizer: lr_scheduler.LambdaLR(optimizer, lambda _: 0.04),
        lambda optimizer: lr_scheduler.OneCycleLR(optimizer, 1e-4, 10, cycle_momentum=False),
        lambda optimizer: optimizer.param_groups[0].update(lr=4e-6),
    ],
)
def test_the_cap_is_for_the_rate_before_any_scheduler(warm_up):
    optimizer = ColumnAdafactor([param := weights()], 1e-4)
    warm_up(optimizer)
    assert change_in_a_step(optimizer, param) == pytest.approx(4e-6 * 10)


@pytest.mark.parametrize(
    ("created_at", "rates", "warns"),
    [
        (1e-3, [2e-5] * 12, True),
        (1e-3, [0, 1e-5, 2e-5] + [1e-5] * 12, True),
        (1e-3, [step * 1e-5 for step in range(30)], False),  # a long warm-up
        (1e-3, [1e-3] + [2e-5] * 12, False),  # a decay
        (4e-5, [1e-6] * 12, False),  # the cap does not bind
    ],
)
@pytest.mark.parametrize("method", [ColumnAdafactor, StreamAdafactor])  # the latter loses its gain
def test_a_cap_that_was_set_for_a_rate_that_never_comes(method, created_at, rates, warns, caplog):
    optimizer = method([param := weights()], created_at)
    for rate in rates:
        optimizer.param_groups[0]["lr"] = rate
        change_in_a_step(optimizer, param)
    assert ["stopped rising at 2e-05" in message for message in warnings(caplog)] == [True] * warns


def test_the_rank_as_peft_spells_it():
    with pytest.raises(OptionError, match="Did you mean 'rank'"):
        ColumnAdafactor([weights()], r=16)


def test_the_scale_is_saved_and_is_not_measured_again():
    optimizer = ColumnAdafactor([param := weights()], 1e-4)
    change_in_a_step(optimizer, param)
    resumed = ColumnAdafactor([larger := weights(1)], 1e-4)
    resumed.load_state_dict(through_disk(optimizer.state_dict()))
    assert change_in_a_step(resumed, larger) == pytest.approx(1e-3)


def test_a_cap_beside_a_scale_is_refused():
    with pytest.raises(OptionError, match="max_relative_step would have no effect"):
        ColumnAdafactor([weights()], lr_scale=2, max_relative_step=0.1)


def test_the_summary_says_where_the_cap_binds():
    assert "caps" not in summarize(ColumnAdafactor([weights()], 1e-5))
    line = summarize(ColumnAdafactor([weights(), weights(0.03), weights(1)], 1e-4))
    assert "caps the scale in 2 of 3 matrices: their columns get a rate of 0.001 to 0.0015, where" in line
    assert "would give 0.002." in line


def test_the_summary_says_where_there_is_a_gain():
    assert "a gain" not in summarize(StreamAdafactor([weights()], 1e-3))
    line = summarize(StreamAdafactor([weights(), weights(0.001)], 2e-5))
    assert line.endswith("1 of 2 matrices have a gain, which makes their rate 3e-05.")


@pytest.mark.parametrize(
    ("kind", "options", "remedy"),
    [
        (ColumnAdafactor, {"lr": 1.5e-3}, None),
        (ColumnAdafactor, {"lr": 3e-3}, "at most 0.001"),
        (ColumnAdafactor, {"lr": 1e-3, "lr_scale": 20}, "Remove lr_scale"),
        (ColumnAdafactor, {"lr": 3e-3, "lr_scale": 1}, "at most 0.001"),
        (ColumnAdam, {"lr": 4e-5}, None),
        (ColumnAdam, {"lr": 1e-4}, None),
        (ColumnAdam, {"lr": 1e-3, "lr_scale": 20}, "Remove lr_scale"),
    ],
)
def test_a_rate_that_is_too_high_gets_one_warning_at_set_up(kind, options, remedy, caplog):
    optimizer = kind([param := weights()], **options)
    assert [remedy in each for each in warnings(caplog)] == ([True] if remedy else [])
    change_in_a_step(optimizer, param)
    assert len(warnings(caplog)) == bool(remedy)


@pytest.mark.parametrize("name", ["column_adafactor", "column_adam", "nanoadam", "stream_adafactor"])
@pytest.mark.parametrize("peak", [2e-5, 5e-4])
@pytest.mark.parametrize("has_scheduler", [False, True])
def test_a_rate_that_rises_past_the_first_gets_the_scale_of_its_peak(name, peak, has_scheduler):
    def changes(created_at, resumes_at=None):
        torch.manual_seed(0)
        layer, found = nn.Linear(160, 64, bias=False, dtype=torch.float64), []
        nn.init.normal_(layer.weight, std=0.02)
        optimizer = create_optimizer(name, layer, created_at)
        has_scheduler and optimizer.param_groups[0].update(initial_lr=created_at)
        for step, share in enumerate((0, 0.1, 1, 0.5, 0.2)):
            if step == resumes_at:
                saved = through_disk(optimizer.state_dict())
                optimizer.remove_hooks()
                (optimizer := create_optimizer(name, layer, created_at)).load_state_dict(saved)
            optimizer.param_groups[0]["lr"], before = share * peak, layer.weight.detach().clone()
            layer(torch.ones(160, dtype=torch.float64)).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
            found.append((before - layer.weight).max().item())
        return found[2:]

    assert changes(0) == pytest.approx(changes(peak), rel=0.01)
    assert changes(0) == changes(0, resumes_at=2) == changes(0, resumes_at=3)


@pytest.mark.parametrize("name", ["column_adafactor", "column_adam", "nanoadam", "stream_adafactor"])
def test_a_layer_that_is_unfrozen_after_an_unplanned_peak_gets_the_scale_of_that_peak(name):
    def change(planned):
        torch.manual_seed(0)
        early, late = layers = nn.ModuleList(nn.Linear(160, 64, bias=False, dtype=torch.float64) for _ in range(2))
        nn.init.normal_(late.weight, std=0.02)
        optimizer, before = create_optimizer(name, layers, planned), late.weight.detach().clone()
        for layer, lr in ((early, 5e-4), (late, 1e-5)):
            optimizer.param_groups[0].update(initial_lr=planned, lr=lr)
            layer(torch.ones(160, dtype=torch.float64)).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
        return (before - late.weight).max().item()

    assert change(1e-5) == pytest.approx(change(5e-4), rel=0.01)


def test_a_rate_that_rises_too_high_gets_one_warning(caplog):
    optimizer = ColumnAdafactor([param := weights()], 0)
    for lr, count in ((1e-5, 0), (5e-4, 0), (3e-3, 1), (9e-3, 1)):
        optimizer.param_groups[0]["lr"] = lr
        change_in_a_step(optimizer, param)
        assert len(warnings(caplog)) == count


def test_weights_that_are_loaded_later_are_judged_at_the_first_step(caplog):
    layer = nn.Linear(160, 4, bias=False, device="meta")
    optimizer = create_optimizer("column_adafactor", layer, 0.1)
    torch.utils.swap_tensors(layer.weight, nn.Parameter(weights()))
    assert not warnings(caplog)
    change_in_a_step(optimizer, layer.weight)
    assert "too high" in caplog.text


@pytest.mark.parametrize(("lr", "rate"), [(1e-5, 2e-4), (1e-4, 1e-3), (5e-3, 5e-3)])
def test_column_adam_has_the_cap_too_and_keeps_its_columns(lr, rate):
    optimizer = ColumnAdam([param := weights()], lr)
    assert [change_in_a_step(optimizer, param) for _ in range(120)] == pytest.approx([rate] * 120)
    assert (param != 0.02).any(0).sum() == 8
