"""ColumnAdafactor's rule, against NumPy and torch's Adafactor, and its fused kernels against the rule."""

import numpy as np
import pytest
import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

import models
from memopt_core import ColumnAdafactor, OptionError, create_optimizer, state_bytes
from support import assert_identical, compiled_backends, every_backend, every_dtype, randn


class Experts(nn.Module):
    def __init__(self, is_transposed):
        super().__init__()
        self.weight, self.is_transposed = nn.Parameter(randn(3, 20, 24) / 5), is_transposed


class Oracle:
    """The rule for one matrix, whose columns are its second dimension."""

    def __init__(self):
        self.r, self.c, self.t = 0, 0, 0

    def update(self, grad, beta2, clip):
        self.t += 1
        self.r = beta2 * self.r + (1 - beta2) * (grad**2 + 1e-30).mean(1)
        self.c = beta2 * self.c + (1 - beta2) * (grad**2 + 1e-30).mean(0)
        update = grad / (np.sqrt(np.outer(self.r / (1 - beta2**self.t), self.c / self.c.mean())) + 1e-8)
        update /= np.maximum(1, np.sqrt((update**2).mean(1, keepdims=True)) / clip)
        return update / np.maximum(1, np.sqrt(self.c / sorted(self.c)[(len(self.c) - 1) // 2]))


LAYERS = {  # with the columns' dimension, and the scale's share
    "linear": (lambda: nn.Linear(20, 150), 1, 1),
    "gpt2": (lambda: Conv1D(150, 20), 0, 1),
    "embedding": (lambda: nn.Embedding(9, 40), 1, 0.5),
    "convolution": (lambda: nn.Conv1d(20, 6, 3), 1, 1),
    "transposed": (lambda: nn.ConvTranspose2d(20, 6, 2), 0, 1),
    "experts": (lambda: Experts(False), 2, 1),
    "transposed experts": (lambda: Experts(True), 1, 1),
}


@every_backend
@pytest.mark.parametrize("kind", LAYERS)
def test_it_follows_the_rule(backend, device, kind):
    (make, axis, share), lr = LAYERS[kind], 1e-4
    layer = models.seeded(make).to(device, torch.float64)
    optimizer = create_optimizer("column_adafactor", layer, lr, betas=(0.5, 0.9), weight_decay=30, backend=backend)
    expected, count = layer.weight.detach().cpu().numpy().copy(), 3 if "experts" in kind else 1
    oracles, scale = [Oracle() for _ in range(count)], share * expected.shape[axis] / 8
    for step in range(7):
        grad = randn(*expected.shape, seed=step, dtype=torch.float64).pow(3) * 4**step  # growth makes it clip
        layer.weight.grad = grad.to(device)
        optimizer.step()
        columns = optimizer.state[layer.weight]["columns"].tolist()
        weights, grads = (np.moveaxis(each, axis, -1) for each in (expected, grad.numpy()))
        thin = grads[..., columns]
        clip, parts = 32 if kind == "embedding" else 2, thin.reshape(count, -1, 8)
        updates = [oracle.update(part, 0.9, clip) for oracle, part in zip(oracles, parts, strict=True)]
        weights[..., columns] = weights[..., columns] * (1 - lr * 30) - lr * scale * np.reshape(updates, thin.shape)
        np.testing.assert_allclose(layer.weight.detach().cpu(), expected, rtol=1e-11, atol=1e-14)


@pytest.mark.parametrize("kind", LAYERS)
def test_a_gradient_from_before_the_optimizer_does_not_change_what_a_column_is(kind):
    def run(gradient_first):
        layer = models.seeded(LAYERS[kind][0])
        grad = randn(*layer.weight.shape)
        layer.weight.grad = grad if gradient_first else None
        optimizer = create_optimizer("column_adafactor", layer, 0.01)
        layer.weight.grad = grad
        optimizer.step()
        return layer.weight

    assert_identical(run(True), run(False))


def test_with_like_columns_the_first_step_is_that_of_torchs_adafactor():
    grad = randn(16, 8, dtype=torch.float64)
    grad /= grad.norm(dim=0)
    ours, theirs = (torch.ones_like(grad).requires_grad_() for _ in range(2))
    for param, optimizer in ((ours, ColumnAdafactor([ours], 0.01)), (theirs, torch.optim.Adafactor([theirs], 0.01))):
        param.grad = grad.clone()
        optimizer.step()
    torch.testing.assert_close(ours, theirs)


@every_backend
def test_a_row_with_its_first_gradient_takes_at_most_two_steps(backend, device):
    param = torch.ones(500, 8, device=device, requires_grad=True)
    optimizer = ColumnAdafactor([param], 0.01, backend=backend)
    for step in range(10):
        param.grad = torch.zeros_like(param)
        param.grad[step] = 1
        optimizer.step()
    torch.testing.assert_close(param[4:10].detach(), torch.full_like(param[4:10], 0.98))


@every_backend
def test_a_rare_tokens_row_takes_at_most_32_steps(backend, device):
    param = torch.ones(2, 8, device=device, requires_grad=True)
    optimizer = ColumnAdafactor([("embed_tokens.weight", param)], 1e-4, betas=(0.9, 0.9999), backend=backend)
    for step in range(2):
        param.grad = torch.zeros_like(param)
        param.grad[step] = 1
        optimizer.step()
        optimizer.state[param]["step"] = 5000  # so that the second row's update would be 63
    torch.testing.assert_close(1 - param[1].detach().cpu(), torch.full((8,), 32e-4), rtol=1e-3, atol=0)


@every_backend
@pytest.mark.parametrize(
    ("sizes", "steps"),
    [
        ([1] * 16 + [1e-4] * 48, [1] * 16),
        ([1] * 2 + [1e-5] * 62, [1] * 2),
        ([1] * 16 + [1e-2] * 8 + [1e-5] * 40, [1] * 16),
        ([30] + [1] * 15 + [1e-4] * 48, [1 / 30] + [1] * 15),
        ([30] * 2 + [1] * 62, [1 / 30] * 2 + [1] * 62),
    ],
    ids=["most are faint", "two are live", "two levels of faint", "an outlier among the live", "only outliers"],
)
def test_the_median_is_that_of_the_live_columns(backend, device, sizes, steps):
    param = torch.ones(6, 64, device=device, dtype=torch.float64, requires_grad=True)
    order = torch.randperm(64, generator=torch.Generator().manual_seed(0))
    param.grad = torch.tensor(sizes).to(param)[order].expand(6, -1).contiguous()
    ColumnAdafactor([param], 0.01, density=1, backend=backend).step()
    taken = (1 - param[0].detach().cpu())[order.argsort()] / 0.01
    assert taken[: len(steps)].tolist() == pytest.approx(steps, rel=1e-3)


@pytest.mark.parametrize("name", ["lm_head.weight", "embed_tokens.weight"])
def test_a_rare_token_gets_its_true_probability(name):
    head, tokens = torch.zeros(2, 8, requires_grad=True), torch.tensor([1] + [0] * 49)
    head.data[1] = -np.log(49) / 8  # it starts at the truth
    optimizer = ColumnAdafactor([(name, head)], 1e-3)
    for token in tokens.repeat(10):
        nn.functional.cross_entropy(head.sum(1), token).backward()
        optimizer.step()
        optimizer.zero_grad()
    assert head.detach().sum(1).softmax(0)[1] == pytest.approx(1 / 50, rel=0.15)


@every_backend
def test_columns_without_a_gradient_do_not_hold_the_others_back(backend, device):
    param = torch.ones(6, 8, device=device, requires_grad=True)
    param.grad = torch.zeros_like(param)
    param.grad[:, :2] = 1
    ColumnAdafactor([param], 0.01, backend=backend).step()
    torch.testing.assert_close(param.detach(), 1 - 0.01 * param.grad)


@pytest.mark.parametrize(
    ("width", "options", "count"),
    [(4096, {}, 208), (160, {}, 8), (161, {}, 16), (5, {}, 5), (100, {"density": 1}, 100), (100, {"rank": 3}, 3)],
)
def test_how_many_columns_train_and_that_they_stay(width, options, count):
    param = torch.ones(2, width, requires_grad=True)
    optimizer = ColumnAdafactor([param], 1e-5, **options)
    for step in range(120):
        param.grad = randn(2, width, seed=step)
        optimizer.step()
    assert (param != 1).any(0).sum() == count
    assert state_bytes(optimizer) == 4 * (2 + 2 * count + 1)


def test_rank_and_density_exclude_each_other_but_a_group_may_choose():
    first, second = (torch.ones(2, 100, requires_grad=True) for _ in range(2))
    with pytest.raises(OptionError, match="Give only one"):
        ColumnAdafactor([first], rank=4, density=0.05)
    optimizer = ColumnAdafactor([{"params": first, "rank": 3}, {"params": second}], density=0.1)
    (first + second).sum().backward()
    optimizer.step()
    assert [len(optimizer.state[param]["columns"]) for param in (first, second)] == [3, 16]


@compiled_backends
@every_dtype
def test_kernels_follow_the_rule_over_many_tensors(backend, device, dtype):
    def run(backend):
        shapes = [(300, 130), (3, 40, 50), (9,), (2, 900), (2, 9, 200), *[(2, 3)] * (35 if backend != "triton" else 0)]
        params = [randn(*shape, dtype=dtype, device=device).requires_grad_() for shape in shapes]
        optimizer = ColumnAdafactor(params, 0.01, density=0.3, weight_decay=0.1, backend=backend)
        for step in range(2):
            for param in params:
                param.grad = randn(*param.shape, seed=step + 1, dtype=dtype, device=device) ** 3
            optimizer.step()
        return torch.cat([param.detach().flatten() for param in params])

    ours = run(backend)
    reference = run("torch")[: len(ours)]
    torch.testing.assert_close(ours, reference, rtol=0.02 if dtype.itemsize == 2 else 1e-5, atol=1e-5)
    assert dtype.itemsize > 2 or (ours != reference).float().mean() < 0.001


def test_the_number_of_threads_changes_no_bit():
    def run(threads):
        torch.set_num_threads(threads)
        param = randn(901, 303).requires_grad_()
        param.grad = randn(901, 303, seed=1)
        (optimizer := ColumnAdafactor([param], density=0.3)).step()
        return param, optimizer.state[param]

    assert_identical(run(3), run(1))
