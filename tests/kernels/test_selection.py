"""Block selection against a sort in plain Python."""

import math
from fractions import Fraction

import pytest
import torch

from memopt_core.kernels import kernels_for
from memopt_core.kernels.layout import BlockLayout
from support import every_backend, every_dtype, randn


def sorted_selection(values, block_size, density, largest):
    ranks = [(math.isnan(value), 0 if math.isnan(value) else abs(value)) for value in values.tolist()]
    chosen = []
    for start in range(0, len(ranks), block_size):
        block = range(start, min(start + block_size, len(ranks)))
        count = math.ceil(len(block) * Fraction(str(density)))
        chosen += sorted(sorted(block, key=ranks.__getitem__, reverse=largest)[:count])
    return chosen


def check(values, block_size, density, largest, backend, device):
    layout = BlockLayout(len(values), block_size, density)
    selection = kernels_for(backend, torch.device(device)).select_blocks(values.to(device), layout, largest)
    assert selection.offsets.dtype == torch.int16
    assert selection.positions().tolist() == sorted_selection(values, block_size, density, largest)


@every_backend
@every_dtype
@pytest.mark.parametrize("largest", [False, True])
def test_ties_signed_zeros_and_non_finite_values(backend, device, dtype, largest):
    values = (randn(700) * 2).round()
    values[::7], values[3::50], values[5::90], values[300:560] = -0.0, math.inf, -math.inf, math.nan
    check(values.to(dtype), 128, 0.2, largest, backend, device)


@every_backend
@pytest.mark.parametrize(
    ("numel", "block_size", "density"),
    [(0, 64, 0.5), (1, 4096, 0.01), (5, 1, 0.3), (300, 100, 0.07), (97, 32, 1.0), (333, 65, 0.6),
     (4096 * 5 + 1, 4096, 0.01), (40000, 32768, 0.1), (40000, 32768, 1e-6)],
)  # fmt: skip
def test_sizes_and_densities(backend, device, numel, block_size, density):
    check(randn(numel), block_size, density, False, backend, device)


@every_backend
@pytest.mark.parametrize("largest", [False, True])
def test_ordered_constant_and_periodic_blocks(backend, device, largest):
    ramp = torch.arange(1024.0)
    check(
        torch.cat([ramp, ramp.flip(0), ramp * 0, ramp % 32 + ramp / 1e4]),
        1024,
        0.01,
        largest,
        backend,
        device,
    )


@every_backend
@every_dtype
def test_gather_adds_the_selected_entries(backend, device, dtype):
    kernels, values = kernels_for(backend, torch.device(device)), randn(3000, dtype=dtype, device=device)
    selection = kernels.select_blocks(values, BlockLayout(3000, 700, 0.5), False)
    out = torch.ones(1500, dtype=torch.promote_types(dtype, torch.float32), device=device)
    kernels.gather_add(out, values, selection)
    assert torch.equal(out, 1 + values[selection.positions()].to(out.dtype))
