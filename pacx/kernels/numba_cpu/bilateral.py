"""Forward pooling of up to three channels, with each affinity used straight from its register.

With so few channels, writing K to the cache and reading it back costs as much as applying it.
"""

from __future__ import annotations

from collections.abc import Collection

from pacx.kernels.numba_cpu.gaussian import needs_shift
from pacx.kernels.numba_cpu.guide import head_inputs, load_centres, negated_distance
from pacx.kernels.numba_cpu.jit import device
from pacx.kernels.numba_cpu.job import DATA_OFFSET, TAP_WORDS, Job
from pacx.kernels.numba_cpu.simd.memory import Pointer, advance, integers
from pacx.kernels.numba_cpu.simd.tiles import Tile, exp2, fma, lanes, load, splat, store, where
from pacx.spec.problem import Problem


def suits(problem: Problem, operands: Collection[str]) -> bool:
    options = problem.options
    return (
        (options.operator, options.affinity, problem.heads) == ("pool", "gaussian", 1)
        and problem.in_channels <= 3
        and not {"grad_y", "mask", "output_mask", "weight"} & {*operands}
        and not needs_shift(problem, "centre" in operands)
    )


@device
def _add(result: Pointer, at: int, total: Tile, gain: Tile) -> None:
    store(result, at, fma(total, gain, load(result, at)))


def pool(job: Job, s: Pointer, tile: int, first: int, count: int) -> None:
    """`result[c] += sum(t) A[t] * x[c, t]`, over `sum(t) A[t]` if normalised."""
    load_centres(job, s, tile)
    inputs, tap, pitch = head_inputs(job, s, tile, 0), integers(job.tap_table), job.data_spans.pitch
    cell = integers(job.tile_table)[tile]
    data, presence = advance(s, job.at.data + cell), advance(s, job.at.presence + cell)
    total = sum0 = sum1 = sum2 = splat(s, 0)
    for _ in range(job.tap_count):
        offset = tap[DATA_OFFSET]
        affinity = where(load(presence, offset), exp2(negated_distance(inputs, tap, 0)), 0)
        total, sum0 = total + affinity, fma(affinity, load(data, offset), sum0)
        if count > 1:
            sum1 = fma(affinity, load(data, offset + pitch), sum1)
            sum2 = fma(affinity, load(data, offset + (count - 1) * pitch), sum2)
        tap = advance(tap, TAP_WORDS)
    gain = 1 / total if job.normalize else splat(s, 1)
    result, pitch = advance(s, job.at.result + tile * lanes(s)), job.output_spans.pitch
    _add(result, 0, sum0, gain)
    if count > 1:
        _add(result, pitch, sum1, gain)
    if count > 2:
        _add(result, 2 * pitch, sum2, gain)
