import itertools

import pytest
import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

import models
from memopt_core import ColumnAdam, create_optimizer
from support import assert_identical, compiled_backends, every_backend, every_dtype, randn


def moved_along(before, after, axis):
    return (before != after).movedim(axis, 0).flatten(1).any(1).nonzero().flatten().tolist()


@every_backend
@pytest.mark.parametrize("shape", [(5, 11), (3, 11, 2, 2)])
def test_each_round_is_a_fresh_torch_adamw_on_its_columns(backend, device, shape):
    param = randn(*shape, dtype=torch.float64, device=device).requires_grad_()
    optimizer = ColumnAdam([param], 0.01, density=0.25, interval=2, lr_scale=3, weight_decay=0.1, backend=backend)
    for step in range(10):
        before, param.grad = param.detach().clone(), randn(*shape, seed=step + 1, dtype=torch.float64, device=device)
        optimizer.step()
        if step % 2 == 0:
            columns = moved_along(before, param, 1)
            oracle = torch.optim.AdamW([part := before[:, columns].requires_grad_()], 0.03, weight_decay=0.1)
        part.grad = param.grad[:, columns]
        oracle.step()
        before[:, columns] = part.detach()
        assert len(columns) == 3
        torch.testing.assert_close(param.detach(), before, rtol=1e-12, atol=1e-12)


def rounds(count, **options):
    params = [torch.zeros(2, 10, requires_grad=True) for _ in range(2)]
    optimizer, seen = ColumnAdam(params, **{"density": 0.3, "interval": 1} | options), []
    for _ in range(count):
        before = [param.detach().clone() for param in params]
        sum(params).sum().backward()
        optimizer.step()
        seen.append([moved_along(old, new, 1) for old, new in zip(before, params, strict=True)])
    return list(zip(*seen, strict=True))


def test_rounds_follow_one_order_and_wrap_round():
    first, second = rounds(11)
    assert len(set(itertools.chain(*first[:3]))) == 9
    assert len(set(itertools.chain(*first[:4]))) == 10
    assert sorted(itertools.chain(*first[:10])) == sorted([*range(10)] * 3)
    assert first[10] == first[0]
    assert first != second
    assert rounds(11, seed=1)[0] != first
    assert rounds(3, interval=0)[0] == (first[0],) * 3


@pytest.mark.parametrize(
    ("make", "axis"),
    [
        (lambda: nn.Linear(8, 12), 1),
        (lambda: Conv1D(12, 8), 0),
        (lambda: nn.Embedding(12, 8), 1),
        (lambda: nn.Conv1d(8, 12, 3), 1),
        (lambda: nn.ConvTranspose2d(8, 12, 3), 0),
    ],
)
def test_a_column_is_an_input_feature(make, axis):
    layer = make()
    optimizer, before = create_optimizer("column_adam", layer, density=0.25), layer.weight.detach().clone()
    layer.weight.sum().backward()
    optimizer.step()
    assert len(moved_along(before, layer.weight, axis)) == 2
    assert (before != layer.weight).float().mean() == 0.25


def test_what_is_dense_and_its_rate():
    model = models.llama()
    optimizer = create_optimizer("column_adam", model, 1e-4, density=0.25, exclude_layers="q_proj", log_every=1)
    before = {name: param.detach().clone() for name, param in model.named_parameters()}
    sum(param.sum() for param in model.parameters()).backward()
    optimizer.step()
    for name, param in model.named_parameters():
        is_dense = "norm" in name or "q_proj" in name
        expected = 1e-4 * (1 if is_dense else 4)
        assert (before[name] - param).max().item() == pytest.approx(expected, rel=1e-3)
        assert (before[name] != param).all() == is_dense
    assert optimizer.stats()["density"] == optimizer.stats()["ever_updated_share"] == 0.25


@compiled_backends
@every_dtype
def test_kernels_follow_the_reference_over_many_tensors(backend, device, dtype):
    def run(backend):
        shapes = [(70, 130), (3, 40, 50), (9,), *[(2, 3)] * 35]
        params = [randn(*shape, dtype=dtype, device=device).requires_grad_() for shape in shapes]
        state_dtype = "bfloat16" if dtype == torch.bfloat16 else "float32"
        optimizer = ColumnAdam(params, 0.01, density=0.3, weight_decay=0.1, backend=backend, state_dtype=state_dtype)
        for step in range(2):
            for param in params:
                param.grad = randn(*param.shape, seed=step + 1, dtype=dtype, device=device)
            optimizer.step()
        return torch.cat([param.detach().flatten() for param in params])

    ours, reference = run(backend), run("torch")
    torch.testing.assert_close(ours, reference, rtol=0.02 if dtype.itemsize == 2 else 1e-5, atol=1e-3)
    assert dtype.itemsize > 2 or (ours != reference).float().mean() < 0.01


def test_the_number_of_threads_changes_no_bit():
    def run(threads):
        torch.set_num_threads(threads)
        param = randn(301, 303, dtype=torch.bfloat16).requires_grad_()
        param.grad = randn(301, 303, seed=1, dtype=torch.bfloat16)
        ColumnAdam([param], density=0.3).step()
        return param

    assert_identical(run(3), run(1))
