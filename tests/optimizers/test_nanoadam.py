import math

import numpy as np
import pytest
import torch

from memopt_core import CheckpointError, NanoAdam, OptionError, state_bytes
from support import every_backend, randn


def oracle(weights, grads, lr, betas, decay, block_size, density_at, selects_at):
    """The rule with a dense moment and age per weight, in NumPy."""
    first, second, age = np.zeros((3, len(weights)))
    for step, grad in enumerate(grads, 1):
        if selects_at(step):
            chosen = np.zeros(len(weights), bool)
            for start in range(0, len(weights), block_size):
                block = abs(weights[start : start + block_size])
                chosen[start + block.argsort(kind="stable")[: math.ceil(len(block) * density_at(step))]] = True
        age = (age + 1) * chosen
        first = (betas[0] * first + (1 - betas[0]) * grad) * chosen
        second = (betas[1] * second + (1 - betas[1]) * grad**2) * chosen
        corrections = [1 - beta ** np.maximum(age, 1) for beta in betas]
        direction = first / corrections[0] / (np.sqrt(second / corrections[1]) + 1e-8)
        weights = weights * (1 - lr * decay) - lr * direction
    return weights


def stepped(params, grads, **options):
    optimizer = NanoAdam(params, **options)
    for grad in grads:
        for member in optimizer.members():
            member.param.grad = grad.view_as(member.param).to(member.param)
        optimizer.step()
    return optimizer


@every_backend
@pytest.mark.parametrize("betas", [(0.8, 0.95), (0.0, 0.9999)])
@pytest.mark.parametrize(
    ("options", "density_at", "selects_at"),
    [
        ({"mask_interval": 1}, lambda _: 0.5, lambda _: True),
        ({"mask_interval": 0, "total_steps": 9}, lambda _: 0.5, lambda step: step in (1, 4, 8)),
        (
            {
                "mask_interval": 5,
                "dynamic_density": True,
                "end_density": 0.125,
                "density_interval": 3,
                "total_steps": 6,
            },
            lambda step: 0.5 if step < 3 else 0.3125 if step < 6 else 0.125,
            lambda step: step in (1, 3, 5, 6, 9, 10),
        ),
    ],
)
def test_follows_the_rule(backend, device, betas, options, density_at, selects_at):
    start, grads = randn(11, 13).double() / 10, randn(10, 143, seed=1).double()
    param = start.to(device, copy=True).requires_grad_()
    stepped(
        [param],
        grads,
        lr=0.02,
        betas=betas,
        weight_decay=0.1,
        k_init=0.5,
        block_size=64,
        backend=backend,
        **options,
    )
    expected = oracle(start.flatten().numpy(), grads.numpy(), 0.02, betas, 0.1, 64, density_at, selects_at)
    np.testing.assert_allclose(param.detach().cpu().flatten(), expected, rtol=1e-9, atol=1e-12)


@pytest.mark.parametrize(
    ("shape", "options"), [((60,), {"lr": 0.1, "dense_lr_scale": 0.1}), ((6, 10), {"lr": 0.01, "k_init": 1})]
)
def test_dense_parameters_and_full_density_equal_adamw(shape, options):
    ours, theirs, grads = (
        randn(*shape).requires_grad_(),
        randn(*shape).requires_grad_(),
        randn(7, *shape, seed=1),
    )
    stepped([ours], grads, weight_decay=0.1, mask_interval=2, **options)
    adamw = torch.optim.AdamW([theirs], lr=0.01, weight_decay=0.1)
    for theirs.grad in grads:
        adamw.step()
    torch.testing.assert_close(ours, theirs)


@pytest.mark.parametrize(("state_dtype", "limit"), [("float32", 0.121), (torch.bfloat16, 0.081)])
def test_state_per_weight(state_dtype, limit):
    optimizer = stepped([randn(256, 256).requires_grad_()], [randn(256, 256)], state_dtype=state_dtype)
    assert limit - 0.002 < state_bytes(optimizer) / 256**2 <= limit


def test_a_falling_density_frees_state():
    options = {
        "k_init": 0.5,
        "dynamic_density": True,
        "end_density": 0.125,
        "density_interval": 2,
        "total_steps": 2,
    }
    sizes = [state_bytes(stepped([randn(64, 64).requires_grad_()], randn(steps, 4096), **options)) for steps in (1, 6)]
    assert sizes == [12 * 2048, 12 * 512]


def test_a_bf16_second_moment_decays():
    param = randn(4000).requires_grad_()
    optimizer = stepped([param], [torch.ones(4000)] + [torch.zeros(4000)] * 300, state_dtype="bfloat16")
    assert optimizer.state[param]["exp_avg_sq"].float().mean().item() == pytest.approx(1e-3 * 0.999**300, rel=0.01)


def test_the_clipped_norm_is_that_of_the_selected_entries():
    param = torch.tensor([[4.0, 1.0, -2.0, 3.0]], requires_grad=True)
    param.grad = torch.tensor([[100.0, 3.0, 4.0, 100.0]])
    assert NanoAdam([param], k_init=0.5).clip_grad_norm_(1.0) == 5
    torch.testing.assert_close(param.grad[0, 1:3], torch.tensor([0.6, 0.8]))


def test_stats_report_density_and_turnover():
    param = torch.tensor([[0.0, 0.5, 0.6, 9.0]], requires_grad=True)
    grads = torch.tensor([[0.0, -1, 0, 0]] * 2)
    stats = stepped([param], grads, lr=1, k_init=0.5, mask_interval=2, log_every=2).stats()
    assert (stats["density"], stats["replaced_share"]) == (0.5, 0.5)


def test_damaged_offsets_never_reach_a_kernel():
    optimizer = stepped([randn(9, 9).requires_grad_()], [randn(9, 9)], k_init=0.1)
    saved = optimizer.state_dict()
    saved["state"][0]["offsets"][-1] = 81
    with pytest.raises(CheckpointError, match="damaged"):
        optimizer.load_state_dict(saved)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mask_interval": 0}, "needs total_steps"),
        ({"dynamic_density": True, "k_init": 0.1}, "needs total_steps"),
        ({"dynamic_density": True, "total_steps": 9}, "must be above end_density"),
        ({"end_density": 0.001}, "set dynamic_density=True"),
        ({"block_size": 32769}, "at most 32768"),
        ({"k_init": 0}, "above 0"),
        ({"betas": (0.9, 0.99999)}, "at most 0.9999"),
        ({"exclude_layers": {"attention"}}, "named_parameters"),
        ({"compact_grads": True, "mask_criterion": "gradients"}, "ranks the whole gradient"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(OptionError, match=message):
        NanoAdam([torch.ones(3, 3, requires_grad=True)], **options)
