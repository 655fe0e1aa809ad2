"""AdaHessian's probe and update."""

from typing import Any

import numpy as np
from numba import prange
from torch import Tensor

from memopt_core.kernels.cpu.adam import bounded, pack_scalars, unpack_scalars
from memopt_core.kernels.cpu.formats import load, noise_bits, store
from memopt_core.kernels.cpu.runtime import Array, inline, launch, parallel, part_range, serial
from memopt_core.kernels.interface import Curvature
from memopt_core.kernels.jobs import AdamStep

_BATCH_RUNS = 1024


@serial
def _signs_range(first: int, last: int, out: Array, key: int) -> None:
    for index in range(first, last):
        store(out, index, np.float32(-1) if noise_bits(key, index) >> 31 else np.float32(1), 0)


@parallel
def _signs(parts: int, out: Array, key: int) -> None:
    for part in prange(parts):
        first, last = part_range(part, parts, len(out))
        _signs_range(first, last, out, key)


def fill_signs(out: Tensor, key: int) -> None:
    launch(_signs, len(out), out, key, writes=(out,))


@serial
def _denominators(
    out: Array, first: int, count: int, exp_avg_sq: Array, estimate: Array, run: int, scalars: Array
) -> None:
    (_, _, beta2, rest2, eps, limit), _, _ = unpack_scalars(scalars)
    real, correction1, correction2, power = scalars.dtype.type, scalars[8], scalars[9], scalars[10]
    if len(estimate):
        if run == 1:
            for index in range(count):
                out[index] = abs(load(estimate, first + index))
        else:
            for index in range(count):
                start, total = (first + index) * run, real(0)
                stop = min(start + run, len(estimate))
                for position in range(start, stop):
                    total += abs(load(estimate, position))
                out[index] = total / real(stop - start)
        for index in range(count):
            mean = bounded(out[index], limit)
            store(exp_avg_sq, first + index, beta2 * load(exp_avg_sq, first + index) + rest2 * mean * mean, 0)
    for index in range(count):
        out[index] = np.sqrt(load(exp_avg_sq, first + index) / correction2)
    for index in range(count if power != 1 else 0):
        out[index] **= power
    for index in range(count):
        out[index] = correction1 * (out[index] + eps)


@inline
def _move(
    weights: Array, grad: Array, exp_avg: Array, position: int, denominator: Any, settings: Any, key: int
) -> None:
    (beta1, rest1, _, _, _, limit), lr, decay = settings
    first = beta1 * load(exp_avg, position) + rest1 * bounded(load(grad, position), limit)
    store(exp_avg, position, first, 0)
    store(weights, position, load(weights, position) * decay - lr * (first / denominator), noise_bits(key, position))


@serial
def _update_range(
    first: int, last: int,
    weights: Array, grad: Array, exp_avg: Array, exp_avg_sq: Array, estimate: Array,
    run: int, scalars: Array, key: int,
) -> None:  # fmt: skip
    denominators, settings = np.empty(_BATCH_RUNS, scalars.dtype), unpack_scalars(scalars)
    for start in range(first, last, _BATCH_RUNS):
        count = min(_BATCH_RUNS, last - start)
        _denominators(denominators, start, count, exp_avg_sq, estimate, run, scalars)
        if run == 1:
            for index in range(count):
                _move(weights, grad, exp_avg, start + index, denominators[index], settings, key)
        else:
            for index in range(count):
                denominator = denominators[index]
                for position in range((start + index) * run, min((start + index + 1) * run, len(weights))):
                    _move(weights, grad, exp_avg, position, denominator, settings, key)


@parallel
def _update(
    parts: int,
    weights: Array, grad: Array, exp_avg: Array, exp_avg_sq: Array, estimate: Array,
    run: int, scalars: Array, key: int,
) -> None:  # fmt: skip
    for part in prange(parts):
        first, last = part_range(part, parts, len(exp_avg_sq))
        _update_range(first, last, weights, grad, exp_avg, exp_avg_sq, estimate, run, scalars, key)


def hessian_update(
    weights: Tensor, grad: Tensor, exp_avg: Tensor, curvature: Curvature, age: int, step: AdamStep
) -> None:
    corrections = step.corrections(age)[0], step.corrections(curvature.estimates)[1]
    scalars = pack_scalars(step, exp_avg.dtype, *corrections, curvature.power)
    estimate = exp_avg[:0] if curvature.estimate is None else curvature.estimate
    arguments = (weights, grad, exp_avg, curvature.exp_avg_sq, estimate, curvature.run, scalars, step.noise_key)
    launch(_update, len(weights), *arguments, writes=(weights, exp_avg, curvature.exp_avg_sq))
