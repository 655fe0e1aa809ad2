"""Adafactor on some columns. Each band is walked in the direction in which its entries are neighbours."""

from collections.abc import Sequence

from memopt_core.kernels import adafactor as field
from memopt_core.kernels.adafactor import BAND, AdafactorJob, SumOverShards, Table
from memopt_core.kernels.cpu import adafactor_columns, adafactor_rows
from memopt_core.kernels.cpu.factors import column_moments, column_offsets, part_of, summary_of
from memopt_core.kernels.cpu.runtime import Array, Kernel, empty_array, launch
from memopt_core.kernels.interface import compute_dtype


@Kernel
def _run_tiles(part: int, parts: int, stage: int, table: Array, reals: Array, weights: Array, grad: Array) -> None:
    """Run one thread's bands of every job. `weights` and `grad` are empty, and only give the dtypes."""
    for number in range(len(table)):
        job, scalars, offsets = table[number], reals[number], column_offsets(table[number])
        height, bands, all_rows = job[field.ROWS], job[field.BANDS], job[field.MATRICES] * job[field.ROWS]
        own = part_of(job, field.WEIGHTS, 0, all_rows * job[field.WIDTH], weights)
        values = part_of(job, field.GRAD, 0, len(own) if job[field.IS_DENSE_GRAD] else all_rows * len(offsets), grad)
        for tile in range((part + number) % parts, job[field.MATRICES] * bands, parts):
            matrix, band = tile // bands, tile % bands
            rows = matrix * height + min(band * BAND, height), matrix * height + min((band + 1) * BAND, height)
            if stage == field.SQUARES:
                part_of(job, field.COLUMN_MEANS, tile, len(offsets), scalars).fill(0)
                if job[field.INNER] == 1:
                    adafactor_rows.squares(job, scalars, tile, rows, offsets, values)
                else:
                    adafactor_columns.squares(job, scalars, tile, rows, offsets, values)
            elif stage == field.COLUMN_MOMENTS:
                if band == 0:
                    column_moments(job, scalars, matrix)
            elif summary_of(job, scalars, matrix)[field.FACTOR] != 0:
                stages = stage != field.APPLY, stage != field.ROW_MOMENTS and len(own) > 0
                if job[field.INNER] == 1:
                    adafactor_rows.update(job, scalars, matrix, rows, offsets, (values, own), stages)
                else:
                    adafactor_columns.update(job, scalars, matrix, rows, offsets, (values, own), stages)


def adafactor_many(jobs: Sequence[AdafactorJob], sum_over_shards: SumOverShards | None = None) -> None:
    table, weights, grad = Table(jobs), jobs[0].weights, jobs[0].grad
    reals = table.reals.astype(empty_array(compute_dtype(weights.dtype)).dtype)
    arguments = table.integers, reals, empty_array(weights.dtype), empty_array(grad.dtype)
    work = sum(job.where.count for job in jobs)
    table.run(lambda stage: launch(_run_tiles, work, stage, *arguments), sum_over_shards)
