"""Pooling on one tile and one chunk of channels."""

from __future__ import annotations

from pacx.kernels.numba_cpu.jit import inlined
from pacx.kernels.numba_cpu.ops.adapt import (
    Adapting,
    add_to_gradient,
    channels_of,
    element,
    heads_of,
    kernel_rows,
    load_divisor,
)
from pacx.kernels.numba_cpu.ops.chunks import Chunked
from pacx.kernels.numba_cpu.simd.integers import min
from pacx.kernels.numba_cpu.simd.pointers import Reals
from pacx.kernels.numba_cpu.simd.prefetching import prefetch_queued
from pacx.kernels.numba_cpu.simd.stacks import load_stack, repeated, store_stack
from pacx.kernels.numba_cpu.simd.tiles import Tile, fma, lane_sum, lanes, load, splat, store, where

READS_X = True  # the plan specialises `pool_backward` for this


def weigh_kernel(job: Adapting, tile: int, head: int) -> None:
    """`K[t] *= w[t]`, once for all channels."""
    kernel = kernel_rows(job, job.kernel, tile, head)
    for t in range(job.tap_count):
        w = element(job.tap_weight, job.taps[t].index)
        store(kernel, t * job.tap_pitch, load(kernel, t * job.tap_pitch) * w)


@inlined
def _pool_group(job: Chunked, kernel: Reals, x: Reals, y: Reals, gain: Tile, channels: int) -> None:
    sums, y_pitch = repeated(splat(job, 0), channels), job.output_spans.pitch
    for t in range(job.tap_count):
        k = load(kernel, t * job.tap_pitch)
        sums = fma(k, load_stack(k, x + job.taps[t].x_offset, job.x_pitch, channels), sums)
    store_stack(gain, y, y_pitch, fma(sums, gain, load_stack(gain, y, y_pitch, channels)))


def pool(job: Chunked, tile: int, first: int, count: int) -> None:
    """`y[c] += gain * sum(t) K[t] * x[c, t]`; up to three channels share each load of K."""
    for head in range(*heads_of(job, first, count)):
        kernel = kernel_rows(job, job.kernel, tile, head)
        low, end = channels_of(job, head, first, count)
        gain = load_divisor(job, tile, head)[1] if job.defers_gain else splat(job, 1)
        while low < end:
            x = job.x.planes + (low * job.x_pitch + job.tiles[tile])
            y = job.y.planes + (low * job.output_spans.pitch + tile * lanes(job))
            if end - low > 2:
                _pool_group(job, kernel, x, y, gain, 3)
            elif end - low == 2:
                _pool_group(job, kernel, x, y, gain, 2)
            else:
                _pool_group(job, kernel, x, y, gain, 1)
            prefetch_queued(job.prefetches, 1)
            low += 3


def pool_backward(job: Chunked, tile: int, first: int, count: int) -> None:
    """`grad_x += w * K * grad_y`. With `d = sum(c) grad_y * x`, K gets `w * d` and w `K * d`."""
    weight, place, lane = job.tap_weight, job.tiles[tile], tile * lanes(job)
    x, grad_x, grad_y = job.x.planes + place, job.grad_x.planes + place, job.grad_y.planes + lane
    wants_x = bool(job.grad_x.address) if READS_X else True
    for head in range(*heads_of(job, first, count)):
        low, end = channels_of(job, head, first, count)
        kernel = kernel_rows(job, job.kernel, tile, head)
        grad_kernel = kernel_rows(job, job.grad_kernel, tile, head)
        for t in range(job.tap_count):
            tap, row = job.taps[t], t * job.tap_pitch
            w, k = element(weight, tap.index), load(kernel, row)
            weighted, dot = k * w, splat(job, 0)
            for c in range(low, end):
                g, at = load(grad_y, c * job.output_spans.pitch), c * job.x_pitch + tap.x_offset
                if READS_X:
                    dot = fma(g, load(x, at), dot)
                if wants_x:
                    store(grad_x, at, fma(weighted, g, load(grad_x, at)))
            if READS_X:
                store(grad_kernel, row, fma(dot, w, load(grad_kernel, row)))
            prefetch_queued(job.prefetches, 1)
            if weight.sums:
                present = load(job.presence.planes, place + tap.x_offset)
                counts = where(load(job.valid.planes, lane), present, 0)
                add_to_gradient(job, weight, tap.index, lane_sum(where(counts, k * dot, 0)))


def pool_grad_kernel(job: Chunked, tile: int, first: int, count: int) -> None:
    """K's share of `pool_backward`, to the bit. Three taps share each load of `grad_y`."""
    x, grad_y = job.x.planes + job.tiles[tile], job.grad_y.planes + tile * lanes(job)
    for head in range(*heads_of(job, first, count)):
        low, end = channels_of(job, head, first, count)
        grad_kernel, last = kernel_rows(job, job.grad_kernel, tile, head), job.tap_count - 1
        for group in range(0, job.tap_count, 3):
            x0, x1 = x + job.taps[group].x_offset, x + job.taps[min(group + 1, last)].x_offset
            x2 = x + job.taps[min(group + 2, last)].x_offset
            dot = dot1 = dot2 = splat(job, 0)
            for c in range(low, end):
                g, at = load(grad_y, c * job.output_spans.pitch), c * job.x_pitch
                dot, dot1 = fma(g, load(x0, at), dot), fma(g, load(x1, at), dot1)
                dot2 = fma(g, load(x2, at), dot2)
            for t in range(group, min(group + 3, job.tap_count)):
                w, row = element(job.tap_weight, job.taps[t].index), t * job.tap_pitch
                store(grad_kernel, row, fma(dot, w, load(grad_kernel, row)))
                dot, dot1 = dot1, dot2
            prefetch_queued(job.prefetches, 1)
