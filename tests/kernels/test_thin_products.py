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
        ((9, 5), 4, torch.float64, "full"),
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


def two_sums(shape, dtype, storage, device):
    """Return two unequal sums, and stacks of their gradients and of their stored terms."""
    (first, grad, held), (second, _, _) = (matrix_sum(shape, dtype, storage, device) for _ in range(2))
    second.like.neg_()
    grad = grad + torch.zeros_like(held)
    return [first, second], torch.stack([grad, -grad]), torch.stack([held, -held if "alone" in storage else held])


def assert_near(actual, expected, tolerance, rtol=0):
    torch.testing.assert_close(actual, expected, rtol=rtol, atol=tolerance, check_dtype=False, check_device=False)


@every_backend
@CASES
def test_reading_and_projecting(backend, device, shape, rank, dtype, storage):
    kernels, (sums, grads, held) = kernels_for(backend, torch.device(device)), two_sums(shape, dtype, storage, device)
    tolerance = 1e-12 if dtype == torch.float64 else 2e-4
    rows, columns = slice(shape[0] // 3, None), slice(shape[1] // 3, shape[1] + 9)
    assert_near(kernels.read_sum(sums[0], rows, columns), (grads + held)[0, rows, columns], tolerance)
    for over_rows, wholes in ((True, grads + held), (False, (grads + held).mT)):
        thin = randn(2, wholes.shape[1], rank, seed=3, dtype=sums[0].dtype).mT
        squares = torch.ones(2, wholes.shape[2], dtype=thin.dtype, device=device)
        assert_near(kernels.project(sums, thin.to(device), over_rows, squares), thin.double() @ wholes, tolerance)
        assert_near(squares, 1 + grads.square().sum(1 if over_rows else 2), tolerance, rtol=1e-5)


@every_backend
@CASES
@pytest.mark.parametrize("terms", ["low rank", "rows' factors", "columns' factors and low rank", "none"])
def test_a_stored_sum_is_within_one_step_of_the_format(backend, device, shape, rank, dtype, storage, terms):
    sums, grads, held = two_sums(shape, dtype, storage, device)
    expected, real, given = held / 2, sums[0].dtype, {}
    if "factors" in terms:
        factors = randn(2, *((shape[0], 1) if "rows" in terms else (1, shape[1])), seed=6, dtype=real)
        grads, given["factors"] = grads * factors, factors.to(device)
    if "low rank" in terms:
        left, right = (randn(2, rank, side, seed=side, dtype=real) for side in shape)
        expected, given["lowrank"] = expected + left.double().mT @ right.double(), (left.to(device), right.to(device))
    kernels_for(backend, torch.device(device)).store_sums(sums, [7, 8], 0.5, **given)
    for matrix, exact in zip(sums, expected + grads, strict=True):
        stored = matrix._replace(grad=None, is_float64=True)
        gap = exact.abs().amax(1, keepdim=True) / 127 if "int8" in storage else exact.abs() * torch.finfo(dtype).eps
        assert ((reference.read_sum(stored, slice(None), slice(None)).cpu() - exact).abs() <= gap + 1e-5).all()


@compiled_backends
@pytest.mark.parametrize("size", [2, 16, 45, 160, 768, 840, 536])
@pytest.mark.parametrize("over_rows", [True, False])
def test_the_cosine_norms(backend, device, size, over_rows):
    lines = 301 if backend == "cpu" else 2
    sums, grads, held = two_sums((size, lines) if over_rows else (lines, size), torch.float32, "int8", device)
    norms = kernels_for(backend, torch.device(device)).dct_l1_norms(sums, over_rows)
    expected = abs(scipy.fft.dct((grads + held).numpy(), axis=2 - over_rows, norm="ortho")).sum(1 + over_rows)
    if size % 67 == 0:
        assert norms is None
    else:
        assert norms.cpu().numpy() == pytest.approx(expected, rel=1e-4, abs=1e-5)


@every_backend
@pytest.mark.parametrize("over_rows", [True, False])
def test_a_shard_without_rows(backend, device, over_rows):
    kernels, sums = kernels_for(backend, torch.device(device)), two_sums((0, 6), torch.float32, "int8", device)[0]
    left, right = torch.ones(2, 3, 0, device=device), torch.ones(2, 3, 6, device=device)
    kernels.store_sums(sums, [7, 8], lowrank=(left, right))
    thin, expected = (left, right * 0) if over_rows else (right, left)
    assert torch.equal(kernels.project(sums, thin, over_rows), expected)
    assert kernels.read_sum(sums[0], slice(None), slice(2, 5)).shape == (0, 3)
    norms = kernels.dct_l1_norms(sums, False)
    assert backend == "torch" or torch.equal(norms, right[:, 0] * 0)


@compiled_backends
def test_unlike_matrices_never_share_a_launch(backend, device):
    sums = [matrix_sum(shape, torch.float32, "full", device)[0] for shape in ((4, 5), (4, 6))]
    with pytest.raises(ValueError, match="alike"):
        kernels_for(backend, torch.device(device)).project(sums, torch.ones(2, 1, 4, device=device), True)


@compiled_backends
@pytest.mark.parametrize("dtype", [torch.int8, torch.float8_e4m3fn, torch.complex64])
def test_a_format_is_not_guessed_from_its_size(backend, device, dtype):
    matrix = MatrixSum(torch.ones(4, 5, device=device), torch.empty(4, 5, dtype=dtype, device=device))
    with pytest.raises(ValueError, match=str(dtype)):
        kernels_for(backend, torch.device(device)).store_sums([matrix], [1])


@compiled_backends
@pytest.mark.parametrize("rank", [0, 3])
@pytest.mark.parametrize(("dtype", "storage"), [(torch.float32, "int8"), (torch.bfloat16, "full")])
def test_back_ends_round_with_the_same_noise(backend, device, dtype, storage, rank):
    def stored_by(kernels, device):
        sums = two_sums((40, 1100), dtype, storage, device)[0]
        lowrank = tuple(randn(2, rank, side, seed=side, device=device) for side in (40, 1100))
        kernels.store_sums(sums, [7, 8], 0.5, lowrank=lowrank if rank else None)
        return torch.stack([matrix.stored.cpu() for matrix in sums])

    ours, theirs = stored_by(kernels_for(backend, torch.device(device)), device), stored_by(reference, "cpu")
    assert (ours != theirs).float().mean() < 0.002


@every_backend
def test_a_small_entry_beside_a_large_one_is_not_lost(backend, device):
    grad = torch.full((64, 256), 0.1, device=device)
    grad[:, ::128] = 127
    matrix = MatrixSum(grad, torch.zeros_like(grad, dtype=torch.int8), torch.zeros(64, 2, device=device))
    kernels_for(backend, torch.device(device)).store_sums([matrix], [1])
    assert matrix.stored[grad < 1].float().mean().item() == pytest.approx(0.1, abs=0.005)
