"""Threads, the disk cache, and tensors too large for 32-bit positions."""

import os
import shutil

import pytest
import torch

from memopt_core import NanoAdam
from support import GPU, ROOT, assert_identical, python, randn

ONE_STEP = """
import numba, torch, memopt_core
from memopt_core.kernels.cpu.adam import _dense
torch.set_num_threads(1)
param = torch.ones(9, requires_grad=True)
param.grad = torch.ones(9)
memopt_core.NanoAdam([param], lr=0.5).step()
print(round(param[0].item(), 4), torch.get_num_threads(), numba.get_num_threads(), len(_dense.stats.cache_hits))
"""


def test_kernels_follow_torchs_threads_and_are_cached(tmp_path):
    runs = [python("-c", ONE_STEP, env={"NUMBA_CACHE_DIR": str(tmp_path)}).split() for _ in range(2)]
    assert runs == [["0.5", "1", "1", "0"], ["0.5", "1", "1", "1"]]


def test_kernels_work_where_nothing_can_be_cached(tmp_path):
    # Files where the folders would go stop root as well, which permissions do not.
    shutil.copytree(ROOT / "memopt_core", tmp_path / "memopt_core", ignore=shutil.ignore_patterns("__pycache__"))
    blocker = tmp_path / "memopt_core" / "kernels" / "cpu" / "__pycache__"
    blocker.touch()
    env = dict.fromkeys(["NUMBA_CACHE_DIR", "XDG_CACHE_HOME", "HOME"], str(blocker / "cache"))
    assert python("-c", ONE_STEP + "print(_dense.stats.cache_path)", env=env, cwd=tmp_path).split()[::4] == [
        "0.5",
        "None",
    ]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_number_of_threads_changes_no_bit(dtype):
    def run(threads):
        torch.set_num_threads(threads)
        params = [randn(301, 303, dtype=dtype).requires_grad_(), randn(50_001, dtype=dtype).requires_grad_()]
        optimizer = NanoAdam(params, k_init=0.1, mask_interval=2, weight_decay=0.1)
        for step in range(3):
            for param in params:
                param.grad = randn(*param.shape, seed=step + 1, dtype=dtype)
            optimizer.step()
        return params

    threads = torch.get_num_threads()
    try:
        assert_identical(run(1), run(5))
    finally:
        torch.set_num_threads(threads)


@pytest.mark.skipif(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") < 12e9, reason="needs 12 GB of memory")
@pytest.mark.parametrize("device", ["cpu", *(["cuda"] if GPU else [])])
def test_positions_beyond_32_bits(device):
    param = torch.ones(2**19 + 1, 4096, dtype=torch.bfloat16, device=device)
    param[:, -1] = 0
    param.requires_grad_().grad = param.detach()  # shared, to halve the test's memory
    param.data[-1, -1] = -0.25
    NanoAdam([param], lr=0.25, k_init=1 / 4096).step()
    assert abs(param[-1, -1]) < 1e-6
    assert (param[-2:, :-1] == 1).all()
    assert not param[:-1, -1].any()
