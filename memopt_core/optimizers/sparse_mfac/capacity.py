"""Refusing a window that cannot fit, before any of it is allocated."""

import math

import torch

from memopt_core.options import OptionError
from memopt_core.stats.devices import format_bytes, total_memory

_SOLVE_BYTES = 3 * 8  # per entry of the m by m matrix: itself, its damped copy, and the factors
_SUGGESTED_SHARE = 0.5  # of the free memory, since activations need room too


def check_fits(device: torch.device, other_bytes: int, row_bytes: int, m: int, k_init: float) -> None:
    """Raise if a window of `m` rows of `row_bytes` cannot fit beside `other_bytes` of weights, gradients and errors."""
    total, needed = total_memory(device), m * row_bytes + _SOLVE_BYTES * m * m
    if total is None or other_bytes + needed <= total:
        return
    room = max(0, total - other_bytes)
    budget = room * _SUGGESTED_SHARE
    fitting_m = int((math.sqrt(row_bytes**2 + 4 * _SOLVE_BYTES * budget) - row_bytes) / (2 * _SOLVE_BYTES))
    fitting_density = k_init * (budget - _SOLVE_BYTES * m * m) / (m * row_bytes)
    remedies = [f"m={fitting_m} with k_init={k_init:g}"] if fitting_m else []
    if fitting_density >= 1e-3:  # below that, one entry per block sets the size
        remedies.append(f"m={m} with k_init={fitting_density:.2g}")
    remedy = f"{' or '.join(remedies)} would fit." if remedies else "No window fits: use nanoadam or ldadamw."
    raise OptionError(
        f"Sparse M-FAC's window needs {format_bytes(needed)} on {device}, which has {format_bytes(room)} "
        f"beside the weights, gradients and errors. {remedy}"
    )
