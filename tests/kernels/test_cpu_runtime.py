"""Threads, the disk cache, and tensors too large for 32-bit positions."""

import os
import shutil

import pytest
import torch

from memopt_core import NanoAdam
from support import GPU, ROOT, assert_identical, python, randn

ONE_STEP = """
import torch, memopt_core
from memopt_core.kernels.cpu.adam import _dense
torch.set_num_threads(1)
param = torch.ones(9, requires_grad=True)
param.grad = torch.ones(9)
memopt_core.NanoAdam([{"params": param, "sparse": False}], lr=0.5).step()
print("result", round(param[0].item(), 4), len(_dense.plain.stats.cache_hits), _dense.plain.stats.cache_path)
"""
FORKED = """
import multiprocessing, numba, torch, memopt_core
def train(threads):
    torch.set_num_threads(threads)
    param = torch.ones(9, requires_grad=True)
    param.grad = torch.ones(9)
    memopt_core.LocalAdamW([param], lr=0.5).step()
    return round(param[0].item(), 4), torch.get_num_threads()
print("result", *train(2), numba.get_num_threads() == min(2, numba.config.NUMBA_NUM_THREADS))
with multiprocessing.get_context("fork").Pool(1) as pool:
    print("forked", *pool.apply_async(train, [2]).get(120))
"""


def test_kernels_are_cached_and_only_compiling_them_is_announced(tmp_path):
    first, second = (python("-c", ONE_STEP, env={"NUMBA_CACHE_DIR": str(tmp_path)}) for _ in range(2))
    assert (first.count("Compiling CPU kernels"), second.count("Compiling")) == (1, 0)
    assert "result 0.5 0" in first
    assert "result 0.5 1" in second


def test_kernels_follow_torchs_threads_and_a_forked_worker_can_step():
    output = python("-c", FORKED)
    assert "result 0.5 2 True" in output
    assert "forked 0.5 2" in output


def test_kernels_work_where_nothing_can_be_cached(tmp_path):
    # Files where the folders would go stop root as well, which permissions do not.
    shutil.copytree(ROOT / "memopt_core", tmp_path / "memopt_core", ignore=shutil.ignore_patterns("__pycache__"))
    blocker = tmp_path / "memopt_core" / "kernels" / "cpu" / "__pycache__"
    blocker.touch()
    env = dict.fromkeys(["NUMBA_CACHE_DIR", "XDG_CACHE_HOME", "HOME"], str(blocker / "cache"))
    assert "result 0.5 0 None" in python("-c", ONE_STEP, env=env, cwd=tmp_path)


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
