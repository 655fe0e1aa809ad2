import math
import re

import pytest
import torch

from memopt_core import CheckpointError, OptionError, SparseMFAC, state_bytes
from support import assert_identical, every_backend, randn, through_disk

SIZES = [70, 33, 1]


def explicit_solution(grads, m, damp, density, spans):
    """The total change at lr=1, from a dense window and the full Fisher matrix in float64."""
    error, window = torch.zeros(grads.shape[1], dtype=grads.dtype), torch.zeros(m, grads.shape[1], dtype=torch.float64)
    change = 0
    for step, grad in enumerate(grads):
        present = ~grad.isnan()
        error, row = error + grad.nan_to_num(), torch.zeros_like(error)
        for start, stop in spans:
            ranking = (error.abs() * present)[start:stop].argsort(descending=True, stable=True)
            chosen = start + ranking[: math.ceil((stop - start) * density)]
            row[chosen] = (error * present)[chosen]
        error, window[step % m] = error - row, row
        fisher = damp * torch.eye(len(row), dtype=torch.float64) + window.T @ window / m
        change = change - torch.linalg.solve(fisher, row.double()) * present
    return change


def total_change(grads, device="cpu", **options):
    """NaN marks a parameter that has no gradient at that step. The weights start from zero at every step."""
    params = [torch.zeros(size, dtype=grads.dtype, device=device, requires_grad=True) for size in SIZES]
    optimizer, change = SparseMFAC(params, lr=1, block_size=32, **options), 0
    for grad in grads:
        for param, part in zip(params, grad.split(SIZES), strict=True):
            param.grad = None if part.isnan().any() else part.to(device)
            param.data.zero_()
        optimizer.step()
        optimizer.load_state_dict(through_disk(optimizer.state_dict()))
        change = change + torch.cat(params).detach().double().cpu()
    return change


SPANS = {"block": [(0, 32), (32, 64), (64, 70), (70, 102), (102, 103), (103, 104)], "global": [(0, 104)]}


@every_backend
@pytest.mark.parametrize("strategy", SPANS)
@pytest.mark.parametrize(("m", "density", "spread"), [(4, 0.25, 1.0), (5, 1.0, 1e-4), (1, 0.25, 1.0)])
def test_equals_an_explicit_solve_after_wrapping(backend, device, strategy, m, density, spread):
    grads = randn(104) + spread * randn(7, 104, seed=1)
    grads[5, 70:103] = math.nan
    actual = total_change(grads, device, m=m, damp=1e-6, k_init=density, strategy=strategy, backend=backend)
    expected = explicit_solution(grads, m, 1e-6, density, SPANS[strategy])
    assert (actual - expected).norm() < 1e-5 * expected.norm()


@pytest.mark.parametrize("strategy", SPANS)
def test_the_bf16_window(strategy):
    grads = randn(3, 104).mul(4).round()  # sums that bf16 holds exactly
    options = {"m": 2, "damp": 0.1, "k_init": 0.25, "strategy": strategy}
    assert_identical(total_change(grads, use_bf16=True, **options), total_change(grads, **options))


@pytest.mark.parametrize(("use_bf16", "per_weight"), [(False, 4 + 16 * 6 / 64), (True, 2 + 16 * 4 / 64)])
def test_state_size(use_bf16, per_weight):
    param = torch.ones(8192, requires_grad=True)
    param.grad = randn(8192)
    optimizer = SparseMFAC([param], m=16, k_init=1 / 64, use_bf16=use_bf16)
    optimizer.step()
    assert state_bytes(optimizer) == 8192 * per_weight + 8 * 16**2


def test_a_global_window_grows_for_a_new_group():
    first, second = (torch.zeros(size, dtype=torch.float64, requires_grad=True) for size in (40, 24))
    optimizer, grads = SparseMFAC([first], lr=1, m=3, damp=0.1, k_init=1, strategy="global"), randn(5, 64).double()
    grads[:2, 40:] = math.nan
    for step, grad in enumerate(grads):
        if step == 2:
            optimizer.add_param_group({"params": [second]})
        first.grad, second.grad = grad.split([40, 24])
        optimizer.step()
    torch.testing.assert_close(torch.cat([first, second]), explicit_solution(grads, 3, 0.1, 1, [(0, 64)]))


def test_a_window_that_cannot_fit_is_refused_with_sizes_that_do():
    params = [torch.empty(10**8, requires_grad=True)]
    with pytest.raises(OptionError, match=r"needs 54\.8 TiB on cpu") as refusal:
        SparseMFAC(params, m=10**5, k_init=1)
    suggested = int(re.search(r"m=(\d+) with k_init=1 ", str(refusal.value))[1])
    assert SparseMFAC(params, m=suggested, k_init=1).defaults["m"] >= 1


@pytest.mark.parametrize("strategy", SPANS)
def test_a_damaged_window_never_reaches_a_kernel(strategy):
    param = torch.ones(50, requires_grad=True)
    param.grad = randn(50)
    optimizer = SparseMFAC([param], m=2, strategy=strategy)
    optimizer.step()
    saved = through_disk(optimizer.state_dict())
    (saved["state"][0] if strategy == "block" else saved["param_groups"][0]["shared"])["window_offsets"][0] = 50
    with pytest.raises(CheckpointError, match="damaged"):
        optimizer.load_state_dict(saved)
