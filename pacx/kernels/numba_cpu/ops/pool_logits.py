"""Pooling of up to three channels by a softmax of logits, which costs more than its sums.

So one routine takes a tile from its logits to its results. With `A[t] = exp(logit[t] - top)` and
`K = A / sum(t) A`:

    y[c] = sum(t) K[t] * x[c, t]
    grad_logit[t] = K[t] * (d[t] - sum(s) K[s] * d[s])      where d[t] = sum(c) grad_y[c] * x[c, t]
"""

from __future__ import annotations

from pacx.kernels.numba_cpu.affinity.exponential import LN2, finite_top
from pacx.kernels.numba_cpu.jit import inlined
from pacx.kernels.numba_cpu.ops.adapt import kernel_rows
from pacx.kernels.numba_cpu.ops.chunks import Chunked
from pacx.kernels.numba_cpu.simd.pointers import Reals
from pacx.kernels.numba_cpu.simd.prefetching import prefetch_queued
from pacx.kernels.numba_cpu.simd.stacks import load_stack, repeated, store_stack
from pacx.kernels.numba_cpu.simd.tiles import (
    at_least,
    exp2,
    fma,
    lanes,
    largest,
    load,
    splat,
    store,
    where,
)

MOST_CHANNELS = 3
CHANNELS = 1  # the plan specialises both routines for this


class Softmax(Chunked):
    panel: Reals  # a row of `A` for each tap of the tile in hand


@inlined
def _exponentiate(job: Softmax, logits: Reals) -> None:
    """Leaves `A` in the panel. This loop alone needs every register."""
    top = splat(job, -largest(job))
    for t in range(job.tap_count):
        top = at_least(top, load(logits, t * job.tap_pitch))
    top = finite_top(job, logits, top)
    for t in range(job.tap_count):
        power = (load(logits, t * job.tap_pitch) - top) * (1 / LN2)
        store(job.panel, t * lanes(job), exp2(power))
        if not t & 1:
            prefetch_queued(job.prefetches, 1)


def pool(job: Softmax, tile: int, first: int, count: int) -> None:
    _exponentiate(job, kernel_rows(job, job.kernel, tile, 0))
    x, pitch = job.x.planes + job.tiles[tile], job.x_pitch
    y, y_pitch = job.y.planes + tile * lanes(job), job.output_spans.pitch
    total, sums = splat(job, 0), repeated(splat(job, 0), CHANNELS)
    for t in range(job.tap_count):
        a = load(job.panel, t * lanes(job))
        total, sums = (
            total + a,
            fma(a, load_stack(a, x + job.taps[t].x_offset, pitch, CHANNELS), sums),
        )
    store_stack(total, y, y_pitch, sums * where(total, 1 / total, 0))


def pull_back(job: Softmax, tile: int, first: int, count: int) -> None:
    """`d`, and then the logits' gradient, take the place of the logits."""
    rows, place = kernel_rows(job, job.kernel, tile, 0), job.tiles[tile]
    _exponentiate(job, rows)
    x, grad_x, pitch = job.x.planes + place, job.grad_x.planes + place, job.x_pitch
    grad_y, y_pitch = job.grad_y.planes + tile * lanes(job), job.output_spans.pitch
    total = mean = splat(job, 0)
    for t in range(job.tap_count):
        a, at = load(job.panel, t * lanes(job)), job.taps[t].x_offset
        dot = load(grad_y, 0) * load(x, at)
        for c in range(1, CHANNELS):
            dot = fma(load(grad_y, c * y_pitch), load(x, c * pitch + at), dot)
        total, mean = total + a, fma(a, dot, mean)
        store(rows, t * job.tap_pitch, dot)
    counts, gain = where(load(job.valid.planes, tile * lanes(job)), total, 0), 1 / total
    mean *= gain
    for t in range(job.tap_count):
        a = load(job.panel, t * lanes(job))
        k = where(where(a, counts, 0), a * gain, 0)
        row, at = t * job.tap_pitch, job.taps[t].x_offset
        store(rows, row, where(k, k * (load(rows, row) - mean), 0))
        if job.grad_x.address:
            for c in range(CHANNELS):
                g = load(grad_y, c * y_pitch)
                store(grad_x, c * pitch + at, fma(k, g, load(grad_x, c * pitch + at)))
        if not t & 1:
            prefetch_queued(job.prefetches, 1)
