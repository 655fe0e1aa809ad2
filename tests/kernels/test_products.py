"""The selected entries of weight gradients, against the whole gradient in float64."""

import pytest
import torch

from memopt_core.gradients import block_entries as products
from memopt_core.kernels import kernels_for
from memopt_core.kernels.layout import BlockLayout
from support import every_backend, every_dtype, randn


def start(backend, device, rows, columns, block_size, density):
    kernels, layout = (
        kernels_for(backend, torch.device(device)),
        BlockLayout(rows * columns, block_size, density),
    )
    selection = kernels.select_blocks(randn(layout.numel, seed=9, device=device), layout, False)
    return kernels, selection, torch.ones(layout.count, device=device)


@every_backend
@pytest.mark.parametrize(
    "dtype", [torch.float32, torch.bfloat16, pytest.param(torch.float16, marks=pytest.mark.exhaustive)]
)
@pytest.mark.parametrize(
    ("tokens", "rows", "columns", "block_size", "density"),
    [
        (130, 300, 267, 4096, 0.01),
        (1, 5, 3, 4, 0.5),
        (64, 700, 1, 64, 0.1),
        (7, 1, 700, 100, 0.1),
        (0, 9, 9, 16, 1.0),
    ],
)
def test_sampled_product(backend, device, dtype, tokens, rows, columns, block_size, density):
    kernels, selection, out = start(backend, device, rows, columns, block_size, density)
    left = randn(tokens, rows, dtype=dtype, device=device)
    right = randn(tokens, columns, seed=1, dtype=dtype, device=device)
    kernels.sampled_product(out, left, right, selection)
    expected = 1 + (left.double().T @ right.double()).view(-1)[selection.positions()]
    torch.testing.assert_close(out.double(), expected, rtol=1e-5, atol=1e-4)


@every_backend
def test_tiles_that_start_in_mid_row(backend, device, monkeypatch):
    monkeypatch.setattr(products, "_CPU_TILE_ENTRIES", 300)
    monkeypatch.setattr(products, "_GPU_TILE_ENTRIES", 300)
    kernels, selection, out = start(backend, device, 31, 47, 100, 0.3)
    left, right = randn(20, 31, device=device), randn(20, 47, seed=1, device=device)
    products.add_tiled_product(kernels, out, left, right, selection)
    torch.testing.assert_close(out, 1 + (left.T @ right).view(-1)[selection.positions()])


@every_backend
@every_dtype
@pytest.mark.parametrize("padding_idx", [None, 3, -1])
def test_embedding_with_repeated_and_absent_ids(backend, device, dtype, padding_idx):
    kernels, selection, out = start(backend, device, 50, 37, 128, 0.2)
    out = out.to(torch.promote_types(dtype, torch.float32))
    ids = torch.tensor([3, 49, 0, 3, 3, 17, 49, 18] * 3, device=device)
    grads = randn(len(ids), 37, dtype=dtype, device=device)
    products.add_embedding(kernels, out, ids, grads, padding_idx, selection)
    weight = torch.zeros(50, 37, dtype=torch.float64, device=device, requires_grad=True)
    torch.nn.functional.embedding(ids, weight, padding_idx).backward(grads.double())
    torch.testing.assert_close(out, 1 + weight.grad.view(-1)[selection.positions()].to(out.dtype))
