"""The compiled Adam kernels against the torch ones, and rounding in all of them."""

import pytest
import torch

from memopt_core.kernels import kernels_for, reference
from memopt_core.kernels.interface import MAX_AGE, SparseMoments, compute_dtype
from memopt_core.kernels.jobs import AdamJob, AdamStep
from memopt_core.kernels.layout import BlockLayout, BlockSelection
from support import DTYPES, assert_identical, compiled_backends, every_backend, randn

STEP = AdamStep(lr=0.01, beta1=0.9, beta2=0.999, eps=1e-8, decay=0.99, noise_key=12345)
SIZE = 20_011
# Each combination is a build of its own.
every_dtype_and_state = pytest.mark.parametrize(
    ("dtype", "half_state"),
    [
        *((dtype, False) for dtype in DTYPES),
        (torch.bfloat16, True),
        *(pytest.param(dtype, True, marks=pytest.mark.exhaustive) for dtype in DTYPES if dtype != torch.bfloat16),
    ],
    ids=str,
)


def assert_same_rounding(actual, expected):
    """The noise is shared, so half formats differ only where fp32's last bit tips the rounding."""
    actual = actual.cpu()
    if expected.element_size() == 2:
        assert (actual != expected).float().mean() < 0.002
    tolerance = {2: 2**-7, 4: 1e-5, 8: 1e-12}[expected.element_size()]
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance * 1e-2)


def random_moments(count, dtype):
    ages = torch.randint(0, 3, (count,), generator=torch.Generator().manual_seed(0))
    ages[::5], ages[1::5] = MAX_AGE - 1, 700
    return SparseMoments(randn(count, seed=2, dtype=dtype), randn(count, seed=3, dtype=dtype).abs(), ages.short())


def copies(tensors, device):
    return [tensor.to(device, copy=True) for tensor in tensors]


@compiled_backends
@every_dtype_and_state
def test_dense_adamw(backend, device, dtype, half_state):
    moments = random_moments(SIZE, torch.bfloat16 if half_state else compute_dtype(dtype))
    expected = [randn(SIZE, dtype=dtype), randn(SIZE, seed=1, dtype=dtype), *moments[:2]]
    actual = copies(expected, device)
    reference.adamw_many([AdamJob(*expected, 3, STEP)])
    kernels_for(backend, torch.device(device)).adamw_many([AdamJob(*actual, 3, STEP)])
    for left, right in zip(actual, expected, strict=True):
        assert_same_rounding(left, right)


@compiled_backends
@every_dtype_and_state
def test_sparse_adamw(backend, device, dtype, half_state):
    compact, decay = (True, 1.0) if half_state else (False, 0.99)
    weights, step = randn(SIZE, dtype=dtype), STEP._replace(decay=decay)
    selection = reference.select_blocks(weights, BlockLayout(SIZE, 1000, 0.1), False)
    count = selection.layout.count
    grad = randn(count, seed=1, dtype=compute_dtype(dtype)) if compact else randn(SIZE, seed=1, dtype=dtype)
    moments = random_moments(count, torch.bfloat16 if half_state else compute_dtype(dtype))
    our_weights, our_grad, offsets, *our_moments = copies([weights, grad, selection.offsets, *moments], device)
    reference.adamw_many([AdamJob(weights, grad, *moments[:2], 2, step, selection, moments.ages, compact)])
    where = BlockSelection(selection.layout, offsets)
    job = AdamJob(our_weights, our_grad, *our_moments[:2], 2, step, where, our_moments[2], compact)
    kernels_for(backend, torch.device(device)).adamw_many([job])
    for left, right in zip([our_weights, *our_moments], [weights, *moments], strict=True):
        assert_same_rounding(left, right)


@every_backend
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("old_density", "new_density"), [(0.3, 0.3), (0.5, 0.1), (0.001, 0.6)])
def test_moments_follow_their_weights(backend, device, dtype, old_density, new_density):
    old = reference.select_blocks(randn(2500), BlockLayout(2500, 300, old_density), False)
    new = reference.select_blocks(randn(2500) + randn(2500, seed=1), BlockLayout(2500, 300, new_density), False)
    moments = random_moments(old.layout.count, dtype)
    aged = moments._replace(ages=((moments.ages.long() & MAX_AGE) + 7).clamp(max=MAX_AGE).short())
    expected = [field.new_zeros(2500).index_put((old.positions(),), field)[new.positions()] for field in aged]
    old, new = (BlockSelection(selection.layout, selection.offsets.to(device)) for selection in (old, new))
    kernels = kernels_for(backend, torch.device(device))
    assert_identical(kernels.move_moments(SparseMoments(*copies(moments, device)), old, new, 7), expected)


def decayed(weights, decay, backend):
    zeros = [torch.zeros_like(weights), *(torch.zeros_like(weights, dtype=torch.float32) for _ in range(2))]
    kernels_for(backend, weights.device).adamw_many([AdamJob(weights, *zeros, 1, STEP._replace(decay=decay))])
    return weights


@every_backend
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_every_half_value_survives_an_empty_step(backend, device, dtype):
    values = torch.arange(-(2**15), 2**15, device=device).short().view(dtype)
    normal = ~(values.float().abs() < 1e-37)  # a GPU may flush fp32's subnormals
    assert_identical(decayed(values.clone(), 1.0, backend)[normal], values[normal])


@every_backend
@pytest.mark.parametrize(
    ("dtype", "value", "gap"),
    [(torch.bfloat16, -1.5, 2**-7), (torch.float16, 1.5, 2**-10), (torch.float16, -3 * 2**-24, 2**-24)],
)
def test_rounding_is_unbiased(backend, device, dtype, value, gap):
    weights = torch.full((40_000,), value, dtype=dtype, device=device)
    gaps_moved = (abs(value) - decayed(weights, 1 - 0.1 * gap / abs(value), backend).double().abs()) / gap
    assert set(gaps_moved.tolist()) == {0, 1}
    assert gaps_moved.mean().item() == pytest.approx(0.1, abs=0.006)
