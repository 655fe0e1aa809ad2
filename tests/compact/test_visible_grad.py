"""A compact gradient is a `.grad` that reads as zeros outside its selection, and takes writes inside it."""

import copy

import pytest
import torch
from torch import nn

import models
from memopt_core import REGISTRY, create_optimizer
from support import assert_identical, randn, small_options, through_disk

NAMES = [name for name, entry in REGISTRY.items() if entry.capabilities.compact and not entry.capabilities.streams]
pytestmark = pytest.mark.parametrize("name", NAMES)


def after_backward(name, compact=True, dtype=torch.float32):
    layer = models.seeded(nn.Linear, 12, 10).to(dtype)
    optimizer = create_optimizer(name, layer, compact_grads=compact, **small_options(name, eps=0.1))
    layer(randn(5, 12, dtype=dtype)).square().sum().backward()
    return layer, optimizer


def masked_twin(name, dtype=torch.float32):
    """A compact run, and a dense one whose gradient is zeroed outside the selection."""
    compact, dense = after_backward(name, True, dtype), after_backward(name, False, dtype)
    selected = compact[0].weight.grad != 0
    assert 0 < selected.sum() < selected.numel() / 2
    dense[0].weight.grad.mul_(selected)
    return compact, dense


READS = {
    "norm": lambda grad: [grad.norm(), grad.norm(1), grad.norm(torch.inf), grad.norm(-1), grad.data.norm(2)],
    "row norms": lambda grad: grad.norm(dim=1),
    "statistics": lambda grad: [grad.mean(), grad.std(), grad.abs().max(), grad.isfinite().all(), (grad**2).sum()],
    "views": lambda grad: [grad[2] + 0, grad.T[1:, ::2] + 0, grad.view(-1)[7:].norm(), grad[3].unbind()[4].item()],
    "joined": lambda grad: torch.cat([grad.flatten(), grad.detach().reshape(-1)]),
    "products": lambda grad: grad @ grad.T,
    "conversions": lambda grad: [grad.double(), grad.clone(), torch.tensor(grad.tolist()), torch.zeros_like(grad)],
    "numpy": lambda grad: torch.tensor(grad.detach().float().cpu().numpy()),
    "copies": lambda grad: [copy.deepcopy(grad), through_disk(grad)],
    "as a source": lambda grad: torch.ones(10, 12).add_(grad, alpha=2),
    "foreach": lambda grad: [*torch._foreach_norm([grad, grad[0]]), *torch._foreach_abs([grad])],
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("read", READS)
def test_reading(name, read, dtype):
    (layer, _), (dense, _) = runs = masked_twin(name, dtype)
    tolerance = {"rtol": 0.03, "atol": 0.03} if dtype == torch.bfloat16 else {}
    torch.testing.assert_close(READS[read](layer.weight.grad), READS[read](dense.weight.grad), **tolerance)
    assert (layer.weight.grad.shape, layer.weight.grad.dtype) == ((10, 12), dtype)
    assert "selected=" in repr(runs[0][0].weight.grad)


WRITES = {
    "scaled": lambda param: param.grad.data.mul_(0.5).div_(torch.tensor([3.0])),
    "masked": lambda param: param.grad.mul_(randn(10, 1) > 0),
    "noise": lambda param: param.grad.add_(randn(10, 12), alpha=3),
    "penalty": lambda param: param.grad.add_(param.data),
    "constant": lambda param: param.grad.add_(1),
    "itself": lambda param: param.grad.add_(param.grad),
    "a row": lambda param: param.grad[3].zero_(),
    "indexed": lambda param: param.grad.__setitem__(([1, 2], slice(2, None)), 7.0),
    "through a transpose": lambda param: param.grad.T[:6].mul_(-1),
    "copied in": lambda param: param.grad.copy_(randn(10, 12)),
    "out": lambda param: torch.tanh(param.grad, out=param.grad),
    "assigned": lambda param: setattr(param, "grad", param.grad * 0.25),
    "assigned to data": lambda param: setattr(param.grad, "data", param.grad.data / 4),
    "foreach": lambda param: torch._foreach_add_([param.grad], [randn(10, 12)]),
    "by value": lambda param: nn.utils.clip_grad_value_([param], 0.05),
    "by norm": lambda param: nn.utils.clip_grad_norm_([param], 0.05),
}


@pytest.mark.parametrize("write", WRITES)
def test_writing(name, write):
    runs = [*masked_twin(name), after_backward(name)]
    for layer, optimizer in runs:
        layer is runs[2][0] or WRITES[write](layer.weight)
        optimizer.step()
    torch.testing.assert_close(runs[0][0].weight, runs[1][0].weight)
    assert not torch.equal(runs[0][0].weight, runs[2][0].weight)


@pytest.mark.parametrize(
    "misuse",
    [
        lambda grad: grad.data_ptr(),
        lambda grad: grad.view(torch.int32),
        lambda grad: grad.t_(),
        lambda grad: grad.resize_(3),
        lambda grad: grad.set_(torch.ones(10, 12)),
    ],
)
def test_what_cannot_be_right_names_the_remedy(name, misuse):
    layer, _optimizer = after_backward(name)
    with pytest.raises(RuntimeError, match="compact_grads=False"):
        misuse(layer.weight.grad)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_stock_tools_form_nothing_dense(name, dtype, monkeypatch):
    layer, optimizer = after_backward(name, dtype=dtype)
    monkeypatch.setattr(type(layer.weight.grad.contents), "dense", None)
    scaler = torch.amp.GradScaler("cpu", init_scale=4.0)
    scaler.scale(layer(randn(5, 12, dtype=dtype)).sum()).backward()
    scaler.unscale_(optimizer)
    for foreach in (True, False):
        nn.utils.clip_grad_norm_(layer.parameters(), 0.1, foreach=foreach)
        nn.utils.clip_grad_value_(layer.parameters(), 0.1, foreach=foreach)
    assert optimizer.grad_norm().item() == pytest.approx(0.1, rel=0.02)
    layer.zero_grad(set_to_none=False)
    assert optimizer.grad_norm() == 0


def test_it_outlasts_the_step_and_accumulates_until_the_selection_moves(name):
    runs = masked_twin(name)
    for layer, optimizer in runs:
        before = layer.weight.grad.clone()
        optimizer.step()
        assert_identical(layer.weight.grad.clone(), before)
        layer(randn(5, 12, seed=1)).square().sum().backward()
        optimizer.step()
    (layer, optimizer), (dense, _) = runs
    torch.testing.assert_close(layer.weight, dense.weight)

    def go_on(layer, optimizer):
        for _ in range(2):
            layer(randn(5, 12)).sum().backward()
            optimizer.step()
        return layer.weight

    if name == "column_adafactor":  # whose columns never move
        torch.testing.assert_close(*(go_on(*run) for run in runs))
    else:
        with pytest.raises(RuntimeError, match=r"zero_grad\(\) after each step"):
            go_on(layer, optimizer)


CLEARING = [
    lambda grad: grad.fill_(0),
    lambda grad: grad.mul_(0),
    lambda grad: grad.__setitem__(slice(None), 0),
    lambda grad: grad.copy_(torch.zeros_like(grad)),
]


@pytest.mark.parametrize("clear", CLEARING)
def test_clearing_by_hand_and_loading_before_the_step(name, clear):
    runs = [after_backward(name, compact) for compact in (True, False)]
    for layer, optimizer in runs:
        for step in range(5):
            optimizer.load_state_dict(optimizer.state_dict())
            optimizer.step()
            clear(layer.weight.grad), clear(layer.bias.grad)
            layer(randn(5, 12, seed=step)).square().sum().backward()
    torch.testing.assert_close(runs[0][0].weight, runs[1][0].weight)


def test_the_model_may_be_converted_while_it_holds_gradients(name):
    runs = masked_twin(name)
    for layer, optimizer in runs:
        layer.float().double()
        optimizer.step()
    torch.testing.assert_close(runs[0][0].weight, runs[1][0].weight, rtol=1e-5, atol=1e-6)


@pytest.mark.filterwarnings("ignore:Using backward")
def test_a_gradient_with_a_graph_keeps_it_or_is_refused(name):
    runs = [after_backward(name, compact) for compact in (True, False)]
    if name.startswith("column_"):
        with pytest.raises(RuntimeError, match="kept too little"):
            runs[0][0](randn(5, 12)).square().sum().backward(create_graph=True)
        return
    for layer, optimizer in runs:
        layer.zero_grad()
        layer(randn(5, 12)).square().sum().backward(create_graph=True)
        layer.weight.grad.square().sum().backward()
        optimizer.step()
    torch.testing.assert_close(runs[0][0].weight, runs[1][0].weight)
