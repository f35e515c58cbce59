"""Pooling on one tile and one chunk of channels."""

from __future__ import annotations

from pacx.kernels.numba_cpu.job import Job
from pacx.kernels.numba_cpu.ops.adapt import kernel_rows, load_divisor
from pacx.kernels.numba_cpu.ops.vectors import add_to_gradient, element
from pacx.kernels.numba_cpu.simd.tiles import fma, lane_sum, lanes, load, splat, store, where


def weigh_kernel(job: Job, tile: int, head: int) -> None:
    """`K[t] *= w[t]`, once for all channels."""
    kernel = kernel_rows(job, job.planes.kernel, tile, head)
    for t in range(job.tap_count):
        w = element(job.tap_weight, job.taps[t].index)
        store(kernel, t * job.tap_pitch, load(kernel, t * job.tap_pitch) * w)


def pool(job: Job, tile: int, first: int, count: int) -> None:
    """`y[c] += gain * sum(t) K[t] * x[c, t]`; three channels share each load of K."""
    pitch, y_pitch, per_head = job.x_pitch, job.output_spans.pitch, job.head_channels
    for head in range(first // per_head, (first + count - 1) // per_head + 1):
        kernel = kernel_rows(job, job.planes.kernel, tile, head)
        c, end = max(0, head * per_head - first), min(count, (head + 1) * per_head - first)
        gain = load_divisor(job, tile, head)[1] if job.defers_gain else splat(job, 1)
        while c < end:
            x = job.planes.x + (c * pitch + job.tiles[tile])
            y = job.planes.y + (c * y_pitch + tile * lanes(job))
            sum0 = sum1 = sum2 = splat(job, 0)
            if end - c >= 3:
                for t in range(job.tap_count):
                    k, offset = load(kernel, t * job.tap_pitch), job.taps[t].x_offset
                    sum0 = fma(k, load(x, offset), sum0)
                    sum1 = fma(k, load(x, offset + pitch), sum1)
                    sum2 = fma(k, load(x, offset + 2 * pitch), sum2)
                store(y, y_pitch, fma(sum1, gain, load(y, y_pitch)))
                store(y, 2 * y_pitch, fma(sum2, gain, load(y, 2 * y_pitch)))
                c += 3
            else:
                for t in range(job.tap_count):
                    sum0 = fma(load(kernel, t * job.tap_pitch), load(x, job.taps[t].x_offset), sum0)
                c += 1
            store(y, 0, fma(sum0, gain, load(y, 0)))


def pool_backward(job: Job, tile: int, first: int, count: int) -> None:
    """`grad_x += w * K * grad_y`. With `d = sum(c) grad_y * x`, K gets `w * d` and w `K * d`."""
    planes, weight, cell, lane = job.planes, job.tap_weight, job.tiles[tile], tile * lanes(job)
    x, grad_x, grad_y = planes.x + cell, planes.grad_x + cell, planes.grad_y + lane
    per_head = job.head_channels
    for head in range(first // per_head, (first + count - 1) // per_head + 1):
        low, high = max(0, head * per_head - first), min(count, (head + 1) * per_head - first)
        kernel = kernel_rows(job, planes.kernel, tile, head)
        grad_kernel = kernel_rows(job, planes.grad_kernel, tile, head)
        for t in range(job.tap_count):
            tap, row = job.taps[t], t * job.tap_pitch
            w = splat(job, element(weight, tap.index)) if weight.address else splat(job, 1)
            k = load(kernel, row)
            weighted, dot = k * w, splat(job, 0)
            for c in range(low, high):
                g, at = load(grad_y, c * job.output_spans.pitch), c * job.x_pitch + tap.x_offset
                dot = fma(g, load(x, at), dot)
                if job.grad_x.address:
                    store(grad_x, at, fma(weighted, g, load(grad_x, at)))
            store(grad_kernel, row, fma(dot, w, load(grad_kernel, row)))
            if weight.wants_gradient:
                present = load(planes.presence, cell + tap.x_offset)
                counts = where(load(planes.valid, lane), present, 0)
                add_to_gradient(job, weight, tap.index, lane_sum(where(counts, k * dot, 0)))
