"""Thin products and low-rank updates, against whole matrices in float64."""

import pytest
import scipy.fft
import torch

from memopt_core.kernels import kernels_for, reference
from memopt_core.kernels.jobs import AdamStep
from memopt_core.kernels.matrices import MatrixSum, runs_in
from memopt_core.kernels.sweeps import Descent, Targets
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


@compiled_backends
@pytest.mark.parametrize("size", [8, 16, 160, 768, 840, 536])
@pytest.mark.parametrize("over_rows", [True, False])
def test_the_fused_cosine_norms(backend, device, size, over_rows):
    lines = 301 if backend == "cpu" else 3
    matrix, grad, held = matrix_sum((size, lines) if over_rows else (lines, size), torch.float32, "int8", device)
    norms = kernels_for(backend, torch.device(device)).dct_l1_norms(matrix, over_rows)
    expected = abs(scipy.fft.dct((grad + held).numpy(), axis=1 - over_rows, norm="ortho")).sum(int(over_rows))
    assert norms is None if size % 67 == 0 else norms.cpu().numpy() == pytest.approx(expected, rel=1e-4)


SWEEPS = pytest.mark.parametrize(
    ("side", "lines", "rank", "dtype", "storage"),
    [
        (37, 700, 5, torch.float32, "int8"),
        (150, 40, 17, torch.float32, "int8 twice"),
        (21, 130, 3, torch.bfloat16, "int8"),
        (9, 5, 4, torch.float64, "full"),
    ],
)
SIDES = pytest.mark.parametrize("is_left", [True, False])


def two_sums(side, lines, dtype, storage, is_left, device):
    """Return two sums, and their values with the basis's side first."""
    made = [matrix_sum((side, lines) if is_left else (lines, side), dtype, storage, device) for _ in range(2)]
    (first, grad, held), (second, _, _) = made
    second.grad.neg_()
    wholes = torch.stack([held + grad, held - grad])
    return [first, second], wholes if is_left else wholes.mT


@compiled_backends
@SWEEPS
@SIDES
@pytest.mark.parametrize("size", [1, 1e30, 1e-30])
def test_both_products_of_a_power_iteration(backend, device, side, lines, rank, dtype, storage, is_left, size):
    sums, wholes = two_sums(side, lines, dtype, storage, is_left, device)
    real = sums[0].dtype
    basis, memory = randn(2, rank, side, dtype=real) * size, randn(2, rank, lines, seed=1, dtype=real) * size
    kernels = kernels_for(backend, torch.device(device))
    found = kernels.stretch_many(sums, basis.to(device), 0.3, memory.to(device), is_left)
    coefficients, shares, peaks = (each.cpu().double() for each in found)
    expected = 0.3 * basis.double() @ wholes + memory
    torch.testing.assert_close(coefficients / size, expected / size, rtol=0, atol=1e-4)
    torch.testing.assert_close((shares * peaks).sum(1) / size, expected @ wholes.mT / size, rtol=1e-5, atol=2e-3)
    assert 0.01 < shares.abs().max() < 1e4


@compiled_backends
@SWEEPS
@SIDES
@pytest.mark.parametrize("terms", [0, 2])
def test_a_merged_step(backend, device, side, lines, rank, dtype, storage, is_left, terms):
    sums, wholes = two_sums(side, lines, dtype, storage, is_left, device)
    sizes = [(rank, side), (rank, lines), (rank, lines), (terms * rank, side), (terms * rank, lines)]
    thin = [randn(2, *size, seed=seed, dtype=sums[0].dtype) for seed, size in enumerate(sizes)]
    thin[2].abs_()
    basis, exp_avg, exp_avg_sq, error_basis, offsets = (each.double().clone() for each in thin)
    thin, weights = [each.to(device) for each in thin], randn(2, *sums[0].like.shape, seed=9, dtype=dtype).to(device)
    projected, oriented = basis @ wholes, (lambda stack: stack if is_left else stack.mT)
    exp_avg, exp_avg_sq = 0.9 * exp_avg + 0.1 * projected, 0.99 * exp_avg_sq + 0.01 * projected**2
    update = exp_avg / (1 - 0.9**3) / ((exp_avg_sq / (1 - 0.99**3)).sqrt() + 1e-3)
    expected = weights.cpu().double() / 2 - 0.1 * oriented(basis.mT @ update)
    before = sums[1].stored.clone()

    descent = Descent(*thin[:3], 3, AdamStep(0.1, 0.9, 0.99, 1e-3, 1.0, 0), *thin[3 : 3 + terms])
    targets = Targets(weights.unbind(), [7, 8], 0.5)
    squares = kernels_for(backend, torch.device(device)).descend_many(targets, sums, descent, is_left)
    if backend == "cpu" and sums[0].grad is not None and sums[0].grad_scales is None:
        assert squares.tolist() == pytest.approx([float(each.grad.double().square().sum()) for each in sums], rel=1e-5)
    else:
        assert squares is None
    torch.testing.assert_close(
        thin[1:3], [exp_avg, exp_avg_sq], rtol=1e-5, atol=1e-4, check_dtype=False, check_device=False
    )
    assert ((weights.cpu() - expected).abs() <= expected.abs() * torch.finfo(dtype).eps + 1e-4).all()
    if not terms:
        assert torch.equal(sums[1].stored, before)
        return
    offsets[:, :rank] += projected
    for matrix, error in zip(sums, oriented(wholes + error_basis.mT @ offsets), strict=True):
        held = reference.read_sum(matrix._replace(grad=None), slice(None), slice(None)).cpu()
        assert ((held - error).abs() <= error.abs().amax(1, keepdim=True) / 127 * ("int8" in storage) + 1e-4).all()


@compiled_backends
def test_unlike_matrices_never_share_a_launch(backend, device):
    sums = [matrix_sum(shape, torch.float32, "full", device)[0] for shape in ((4, 5), (4, 6))]
    with pytest.raises(ValueError, match="alike"):
        kernels_for(backend, torch.device(device)).project_many(sums, torch.ones(2, 1, 4, device=device), True, False)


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
