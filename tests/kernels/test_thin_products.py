"""Thin products and low-rank updates, against whole matrices in float64."""

import pytest
import scipy.fft
import torch

from memopt_core.kernels import kernels_for, reference
from memopt_core.kernels.matrices import MatrixSum, runs_in
from support import compiled_backends, every_backend, randn

CASES = pytest.mark.parametrize(
    ("shape", "rank", "dtype", "storage"),
    [
        ((37, 1100), 5, torch.float32, "int8"),
        ((21, 130), 2, torch.float32, "int8 alone"),
        ((530, 33), 17, torch.float32, "full"),
        ((21, 130), 2, torch.bfloat16, "int8"),
        ((21, 130), 3, torch.bfloat16, "alone"),
        ((21, 130), 3, torch.float16, "full"),
        ((21, 300), 2, torch.float32, "int8 twice"),
        ((9, 5), 4, torch.float64, "int8"),
        ((1, 1), 1, torch.float32, "alone"),
    ],
)


def matrix_sum(shape, dtype, storage, device="cpu"):
    grad, stored, scales = randn(*shape, dtype=dtype), randn(*shape, seed=1, dtype=dtype), None
    if "int8" in storage:
        stored, scales = (stored * 30).to(torch.int8), randn(shape[0], runs_in(shape[1]), seed=2).abs() / 30
    held = stored.double() * (1 if scales is None else scales.repeat_interleave(128, 1)[:, : shape[1]])
    parts = (None if "alone" in storage else grad, stored, scales)
    on_device = MatrixSum(*(part if part is None else part.to(device) for part in parts), first_row=3)
    if "twice" in storage:
        return on_device._replace(grad=on_device.stored.neg(), grad_scales=on_device.scales / 4), -held / 4, held
    return on_device, 0 if "alone" in storage else grad.double(), held


@every_backend
@CASES
def test_reading_and_projecting(backend, device, shape, rank, dtype, storage):
    kernels, (matrix, grad, held) = (
        kernels_for(backend, torch.device(device)),
        matrix_sum(shape, dtype, storage, device),
    )
    close = {"rtol": 0, "atol": 1e-12 if dtype == torch.float64 else 2e-4, "check_dtype": False, "check_device": False}
    rows, columns = slice(shape[0] // 3, None), slice(shape[1] // 3, shape[1] + 9)
    torch.testing.assert_close(kernels.read_sum(matrix, rows, columns), (grad + held)[rows, columns], **close)
    for over_rows, whole in ((True, grad + held), (False, (grad + held).T)):
        thin = randn(len(whole), rank, seed=3, dtype=matrix.dtype).T
        torch.testing.assert_close(kernels.project(matrix, thin.to(device), over_rows), thin.double() @ whole, **close)
        squares = kernels.project(matrix, thin.to(device), over_rows, with_squares=True)[rank]
        torch.testing.assert_close(squares, whole.square().sum(0), **close | {"rtol": 1e-5})


@every_backend
@CASES
@pytest.mark.parametrize("by_row", [True, False])
def test_a_scaled_update(backend, device, shape, rank, dtype, storage, by_row):
    matrix, grad, held = matrix_sum(shape, dtype, storage, device)
    weights, factors = randn(*shape, seed=5, dtype=dtype), randn(shape[not by_row], seed=6, dtype=matrix.dtype)
    expected = weights.double() / 2 + (grad + held) * (factors[:, None] if by_row else factors)
    weights = weights.to(device)
    kernels_for(backend, torch.device(device)).add_scaled(weights, matrix, factors.to(device), by_row, 0.5, 77)
    assert ((weights.cpu() - expected).abs() <= expected.abs() * torch.finfo(dtype).eps + 1e-5).all()


@pytest.mark.parametrize("size", [8, 16, 160, 768, 840, 88])
@pytest.mark.parametrize("over_rows", [True, False])
def test_the_fused_cosine_norms(size, over_rows):
    matrix, grad, held = matrix_sum((size, 301) if over_rows else (301, size), torch.float32, "int8")
    norms = kernels_for("cpu", torch.device("cpu")).dct_l1_norms(matrix, over_rows)
    expected = abs(scipy.fft.dct((grad + held).numpy(), axis=1 - over_rows, norm="ortho")).sum(int(over_rows))
    assert norms is None if size % 11 == 0 else norms.numpy() == pytest.approx(expected, rel=1e-5)


def updated(kernels, matrix, rank):
    left, right = (randn(rank, side, seed=side, dtype=matrix.dtype) for side in matrix.like.shape)
    kernels.add_lowrank(matrix, left.to(matrix.like.device), right.to(matrix.like.device), 0.5, 77)
    return left.double().T @ right.double()


@every_backend
@CASES
def test_an_update_is_within_one_step_of_the_format(backend, device, shape, rank, dtype, storage):
    kernels, (matrix, grad, held) = (
        kernels_for(backend, torch.device(device)),
        matrix_sum(shape, dtype, storage, device),
    )
    expected = grad + held / 2 + updated(kernels, matrix, rank)
    actual = reference.read_sum(
        matrix._replace(grad=None, stored=matrix.stored.to(matrix.dtype)), slice(None), slice(None)
    )
    gap = expected.abs().amax(1, keepdim=True) / 127 if "int8" in storage else expected.abs() * torch.finfo(dtype).eps
    assert ((actual.cpu() - expected).abs() <= gap + 1e-5).all()


@compiled_backends
@pytest.mark.parametrize(("dtype", "storage"), [(torch.float32, "int8"), (torch.bfloat16, "alone")])
def test_back_ends_round_with_the_same_noise(backend, device, dtype, storage):
    ours, theirs = matrix_sum((70, 300), dtype, storage, device)[0], matrix_sum((70, 300), dtype, storage)[0]
    updated(kernels_for(backend, torch.device(device)), ours, 3)
    updated(reference, theirs, 3)
    assert (ours.stored.cpu() != theirs.stored).float().mean() < 0.002


@every_backend
def test_a_small_entry_beside_a_large_one_is_not_lost(backend, device):
    grad = torch.full((64, 256), 0.1, device=device)
    grad[:, ::128] = 127
    matrix = MatrixSum(grad, torch.zeros_like(grad, dtype=torch.int8), torch.zeros(64, 2, device=device))
    kernels_for(backend, torch.device(device)).add_lowrank(
        matrix, grad.new_zeros(1, 64), grad.new_zeros(1, 256), 1.0, 1
    )
    assert matrix.stored[grad < 1].float().mean().item() == pytest.approx(0.1, abs=0.005)
