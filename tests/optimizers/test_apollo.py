"""APOLLO against its rule in NumPy."""

import numpy as np
import pytest
import scipy.stats
import torch

from memopt_core import Apollo
from memopt_core.kernels.noise import PROJECTION_STREAM, noise_key
from memopt_core.optimizers.apollo import projection
from support import every_backend, randn

LR, RANK, GAP, DECAY = 0.01, 3, 3, 0.5


def drawn(period, side, like):
    return projection(noise_key(0, period, 0) ^ PROJECTION_STREAM, RANK, side, like)


def oracle(weights, grads, scale, axis):
    """With the shorter side first. Also returns how often the limit held."""
    first = second = previous = limited = 0
    for step, grad in enumerate(grads, 1):
        small = drawn((step - 1) // GAP, len(grad), torch.from_numpy(grad)).numpy() @ grad
        first, second = 0.9 * first + 0.1 * small, 0.999 * second + 0.001 * small**2
        adam = first / (1 - 0.9**step) / (np.sqrt(second / (1 - 0.999**step)) + 1e-6)
        change = np.sqrt(scale) * np.linalg.norm(adam, axis=axis) / (np.linalg.norm(small, axis=axis) + 1e-8) * grad
        if previous and np.linalg.norm(change) > 1.01 * previous:
            change, limited = change * 1.01 * previous / np.linalg.norm(change), limited + 1
        weights, previous = weights * (1 - LR * DECAY) - LR * change, np.linalg.norm(change)
    return weights, limited


def trained(weights, grads, **options):
    param = weights.clone().requires_grad_()
    optimizer = Apollo([param], LR, rank=RANK, update_proj_gap=GAP, weight_decay=DECAY, **options)
    for grad in grads:
        param.grad = grad.clone()
        optimizer.step()
    return param.detach()


@every_backend
@pytest.mark.parametrize("shape", [(7, 140), (140, 7), (8, 8)])
@pytest.mark.parametrize(("scale", "scale_type"), [(None, "channel"), (4, "tensor")])
def test_it_follows_the_rule(backend, device, shape, scale, scale_type):
    weights, grads = randn(*shape, seed=1).double(), randn(8, *shape).double()
    grads[0] = 0  # which must set no limit
    grads[4:] = grads[3]
    actual = trained(weights.to(device), grads.to(device), scale=scale, scale_type=scale_type, backend=backend).cpu()
    if shape[0] > shape[1]:
        actual, weights, grads = actual.T, weights.T, grads.mT
    axis = 0 if scale_type == "channel" else None
    expected, limited = oracle(weights.numpy(), grads.numpy(), scale or min(shape) / RANK, axis)
    assert 0 < limited < 7
    np.testing.assert_allclose(actual, expected, atol=1e-10)


@pytest.mark.parametrize("tiny", [1e-12, 1e-9, 1e-8])
@pytest.mark.parametrize("scale_type", ["channel", "tensor"])
def test_a_negligible_update_does_not_hold_back_the_next(tiny, scale_type):
    weights, grads = randn(9, 12, seed=1) * 0, randn(6, 9, 12)
    usual = trained(weights, grads * torch.arange(6).clamp(max=1)[:, None, None], scale_type=scale_type)
    grads[0] *= tiny
    torch.testing.assert_close(trained(weights, grads, scale_type=scale_type), usual, atol=1e-3, rtol=0)


def test_stacked_experts_are_separate_matrices():
    weights, grads = randn(3, 9, 12, seed=1), randn(5, 3, 9, 12)
    separately = [trained(weights[expert], grads[:, expert]) for expert in range(3)]
    torch.testing.assert_close(trained(weights, grads), torch.stack(separately))


def test_projections_are_normal_and_independent():
    first, second = (drawn(period, 20_000, randn(1)) * RANK**0.5 for period in range(2))
    assert scipy.stats.kstest(first.ravel(), "norm").pvalue > 0.001
    assert (torch.cat([first, second]).corrcoef() - torch.eye(2 * RANK)).abs().max() < 0.03
