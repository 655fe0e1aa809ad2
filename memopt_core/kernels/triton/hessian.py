"""AdaHessian's probe and update."""

import triton
import triton.language as tl
from torch import Tensor

from memopt_core.kernels.interface import Curvature, gradient_limit
from memopt_core.kernels.jobs import AdamStep
from memopt_core.kernels.triton.adam import bounded
from memopt_core.kernels.triton.formats import load, noise_bits, scalar, store
from memopt_core.kernels.triton.runtime import TILE, compute_type, launch, launch_tiles, tile_indices


@triton.jit(do_not_specialize=["key"])
def _signs(out: tl.tensor, numel: tl.tensor, key: tl.tensor, TILE: tl.constexpr) -> None:
    positions = tile_indices(TILE)
    bits = noise_bits(key, positions)
    store(out + positions, tl.where(bits >> 31 == 1, -1.0, 1.0), positions < numel, bits * 0)


def fill_signs(out: Tensor, key: int) -> None:
    launch_tiles(_signs, len(out), out, len(out), key, writes=(out,))


@triton.jit(do_not_specialize=["key"])
def _update(
    weights: tl.tensor, grad: tl.tensor, exp_avg: tl.tensor, exp_avg_sq: tl.tensor, estimate: tl.tensor,
    numel: tl.tensor, run: tl.tensor,
    lr: tl.float64, beta1: tl.float64, beta2: tl.float64, eps: tl.float64, decay: tl.float64,
    key: tl.tensor, limit: tl.float64, correction1: tl.float64, correction2: tl.float64,
    POWER: tl.constexpr, REAL: tl.constexpr, RUNS: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    runs = tile_indices(RUNS)[:, None]
    sizes = tl.minimum(numel - runs * run, run)
    second = load(exp_avg_sq + runs, sizes > 0, REAL)
    if estimate is not None:
        sums = tl.zeros((RUNS, WIDTH), REAL)
        for start in range(0, run, WIDTH):
            places = start + tl.arange(0, WIDTH)[None, :]
            sums += tl.abs(load(estimate + runs * run + places, places < sizes, REAL))
        mean = bounded(tl.sum(sums, 1, keep_dims=True) / tl.maximum(sizes, 1).to(REAL), limit, REAL)
        second = scalar(beta2, REAL) * second + scalar(1 - beta2, REAL) * mean * mean
        tl.debug_barrier()  # several warps may hold one run, and all must have read its old value
        tl.store(exp_avg_sq + runs, second, mask=sizes > 0)
    root = tl.sqrt(second / scalar(correction2, REAL))
    if POWER == 0:
        root = tl.full((RUNS, 1), 1, REAL)
    elif POWER != 1:
        root = tl.exp(tl.log(root) * scalar(POWER, REAL))
    denominator = scalar(correction1, REAL) * (root + scalar(eps, REAL))
    for start in range(0, run, WIDTH):
        places = start + tl.arange(0, WIDTH)[None, :]
        positions, valid = runs * run + places, places < sizes
        value = bounded(load(grad + positions, valid, REAL), limit, REAL)
        first = scalar(beta1, REAL) * load(exp_avg + positions, valid, REAL) + scalar(1 - beta1, REAL) * value
        tl.store(exp_avg + positions, first, mask=valid)
        updated = load(weights + positions, valid, REAL) * scalar(decay, REAL) - scalar(lr, REAL) * (
            first / denominator
        )
        store(weights + positions, updated, valid, noise_bits(key, positions))


def hessian_update(
    weights: Tensor, grad: Tensor, exp_avg: Tensor, curvature: Curvature, age: int, step: AdamStep
) -> None:
    width = min(TILE, triton.next_power_of_2(curvature.run))
    launch(
        _update,
        triton.cdiv(len(curvature.exp_avg_sq), TILE // width),
        *(weights, grad, exp_avg, curvature.exp_avg_sq, curvature.estimate, len(weights), curvature.run),
        *(*step, gradient_limit(weights.dtype), step.corrections(age)[0], step.corrections(curvature.estimates)[1]),
        POWER=curvature.power,
        REAL=compute_type(weights),
        RUNS=TILE // width,
        WIDTH=width,
        writes=(weights, exp_avg, curvature.exp_avg_sq),
    )
