"""Threads, the disk cache, and tensors too large for 32-bit positions."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from memopt_core import NanoAdam
from memopt_core.kernels import cpu
from memopt_core.kernels.cpu.runtime import Kernel, launch
from memopt_core.kernels.matrices import MatrixSum
from support import GPU, ROOT, assert_identical, python, randn

ONE_STEP = """
import torch, memopt_core
from memopt_core.kernels.cpu.adam import _dense
torch.set_num_threads(1)
param = torch.ones(9, requires_grad=True)
param.grad = torch.ones(9)
memopt_core.NanoAdam([{"params": param, "sparse": False}], lr=0.5).step()
print("result", round(param[0].item(), 4), len(_dense.dispatcher.stats.cache_hits), _dense.dispatcher.stats.cache_path)
"""
FORKED = """
import multiprocessing, numba, torch, memopt_core
def train(threads):
    torch.set_num_threads(threads)
    param = torch.ones(20_000, requires_grad=True)
    param.grad = torch.ones(20_000)
    memopt_core.LocalAdamW([param], lr=0.5).step()
    return round(param[-1].item(), 4), torch.get_num_threads()
print("result", *train(2), numba.get_num_threads() == min(2, numba.config.NUMBA_NUM_THREADS))
with multiprocessing.get_context("fork").Pool(1) as pool:
    print("forked", *pool.apply_async(train, [2]).get(120))
"""


def test_of_two_processes_only_one_compiles_and_says_so(tmp_path):
    with ThreadPoolExecutor() as pool:
        runs = [pool.submit(python, "-c", ONE_STEP, env={"NUMBA_CACHE_DIR": str(tmp_path)}) for _ in range(2)]
    first, second = sorted((run.result() for run in runs), key=lambda output: "Compiling" not in output)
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


@pytest.mark.parametrize("over_rows", [True, False])
def test_the_number_of_threads_changes_no_bit_of_a_low_rank_pass(over_rows):
    def run(threads):
        torch.set_num_threads(threads)
        sums = [MatrixSum(randn(320, 1200, seed=seed), randn(320, 1200, seed=seed + 2)) for seed in range(2)]
        lowrank, squares = (randn(2, 5, 320), randn(2, 5, 1200)), torch.zeros(2, 1200 if over_rows else 320)
        cpu.store_sums(sums, [1, 2], lowrank=lowrank)
        product = cpu.project(sums, lowrank[not over_rows], over_rows, squares)
        return sums, product, squares, cpu.dct_l1_norms(sums, over_rows)

    assert_identical(run(1), run(5))


@Kernel
def allocate_in_the_last_part(part, parts, out, size):
    out[part] = np.ones(size if part == parts - 1 else 1).sum()


@pytest.mark.parametrize("threads", [1, 2])
def test_a_failed_allocation_on_any_thread_is_raised(threads):
    torch.set_num_threads(threads)
    launch(allocate_in_the_last_part, 10**6, out := torch.zeros(threads), 5)
    assert out.tolist() == [1, 5][-threads:]
    with pytest.raises(MemoryError):
        launch(allocate_in_the_last_part, 10**6, out, 2**59)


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
