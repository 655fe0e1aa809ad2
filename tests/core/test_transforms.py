import numpy as np
import pytest
import scipy.fft
import scipy.linalg
import torch

from memopt_core import dct2, dct3_matrix, hadamard_transform, transforms
from support import randn


@pytest.mark.parametrize("size", [1, 2, 3, 8, 97, 768])
@pytest.mark.parametrize("dim", [0, -1])
def test_the_dct_and_its_inverse(size, dim):
    values = randn(size, 2, size).double()
    np.testing.assert_allclose(dct2(values, dim), scipy.fft.dct(values.numpy(), norm="ortho", axis=dim), atol=1e-12)
    inverse = scipy.fft.dct(values[:, 0].numpy(), type=3, norm="ortho", axis=0)
    np.testing.assert_allclose(dct3_matrix(size, torch.float64) @ values[:, 0], inverse, atol=1e-12)


@pytest.mark.parametrize("blocks", [(1,), (2,), (2048,), (512, 256), (64, 32, 1)])
def test_hadamard(blocks):
    matrix = scipy.linalg.block_diag(*(scipy.linalg.hadamard(size) / size**0.5 for size in blocks))
    values = randn(sum(blocks), 3).double()
    np.testing.assert_allclose(hadamard_transform(values, 0), matrix @ values.numpy(), atol=1e-12)


def test_a_large_fp32_matrix_has_float64_angles():
    assert (dct3_matrix(2048) - dct3_matrix(2048, torch.float64)).abs().max() < 4e-9


def test_tables_are_shared_and_callers_get_copies():
    shared = transforms.table("dct", 6, torch.float32, "cpu")
    dct3_matrix(6).zero_()
    assert transforms.table("dct", 6, torch.float32, "cpu") is shared
    assert shared.any()
