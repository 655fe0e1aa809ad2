"""torch's own clipping and clearing act on whatever holds the gradient."""

import pytest
import torch
from torch import nn

from harness import loss_of, snapshot, train
from support import assert_identical


@pytest.mark.parametrize("foreach", [None, False, True])
def test_clipping_by_norm_bounds_the_step(method, foreach):
    def run(clip):
        params, optimizer = method.start_waiting()
        for step in range(3):
            optimizer.backward(loss_of(params, step) * 10**step)
            clip(params.values(), optimizer)
            optimizer.step()
            optimizer.zero_grad()
        return snapshot(params)

    def stock(params, optimizer):
        assert nn.utils.clip_grad_norm_(params, 0.5, foreach=foreach) > 1
        assert optimizer.grad_norm() <= 0.5001

    def by_hand(params, optimizer):
        factor = 0.5 / torch.cat([param.grad.flatten() for param in params]).norm()
        optimizer.clip_grad_norm_(float(optimizer.grad_norm() * factor))

    clipped = run(stock)
    torch.testing.assert_close(clipped, run(by_hand), rtol=1e-3, atol=1e-4)
    assert not torch.equal(clipped["wide.weight"], run(lambda *_: None)["wide.weight"])


def test_clipping_by_value(method):
    params, optimizer = method.start_waiting()
    optimizer.backward(loss_of(params, 0))
    nn.utils.clip_grad_value_(params.values(), 0.01)
    assert optimizer.grad_norm(torch.inf).item() == pytest.approx(0.01)


@pytest.mark.parametrize("set_to_none", [True, False])
def test_the_models_zero_grad_discards_a_pass(method, set_to_none):
    params, optimizer = method.start_waiting()
    model = nn.ParameterList(params.values())
    for step in range(4):
        optimizer.backward(-3 * loss_of(params, 9))
        model.zero_grad(set_to_none)
        optimizer.backward(loss_of(params, step))
        optimizer.step()
        model.zero_grad(set_to_none)
    assert_identical(snapshot(params), train(*method.start_waiting(), 4))
