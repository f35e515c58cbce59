"""Pooling on one tile and one chunk of channels."""

from __future__ import annotations

from pacx.kernels.numba_cpu.guide import load_divisor
from pacx.kernels.numba_cpu.jit import device
from pacx.kernels.numba_cpu.job import DATA_OFFSET, TAP_INDEX, TAP_WORDS, Job
from pacx.kernels.numba_cpu.scalars import add_to_sum, element
from pacx.kernels.numba_cpu.simd.memory import Pointer, advance, integers
from pacx.kernels.numba_cpu.simd.tiles import fma, lane_sum, lanes, load, splat, store, where


@device
def _tap_weight(job: Job, s: Pointer, t: int) -> float:
    if not job.weight.address:
        return 1.0
    return element(s, job.weight, integers(job.tap_table)[t * TAP_WORDS + TAP_INDEX])


def weigh_kernel(job: Job, s: Pointer, tile: int) -> None:
    """`K[t] *= w[t]`, once for all channels."""
    for t in range(job.tap_count):
        for head in range(job.heads):
            row = job.at.kernel + tile * job.kernel_step + (t * job.heads + head) * job.kernel_pitch
            store(s, row, load(s, row) * _tap_weight(job, s, t))


def pool(job: Job, s: Pointer, tile: int, first: int, count: int) -> None:
    """`result[c] += gain * sum(t) K[t] * x[c, t]`; three channels share each load of K."""
    taps, tap_count = integers(job.tap_table), job.tap_count
    pitch, out_pitch = job.data_spans.pitch, job.output_spans.pitch
    per_head, row_pitch = job.head_channels, job.heads * job.kernel_pitch
    for head in range(first // per_head, (first + count - 1) // per_head + 1):
        kernel = advance(s, job.at.kernel + tile * job.kernel_step + head * job.kernel_pitch)
        c, end = max(0, head * per_head - first), min(count, (head + 1) * per_head - first)
        gain = load_divisor(job, s, tile, head)[1] if job.guide_channels else splat(s, 1)
        while c < end:
            data = advance(s, job.at.data + c * pitch + integers(job.tile_table)[tile])
            result = advance(s, job.at.result + c * out_pitch + tile * lanes(s))
            sum0 = sum1 = sum2 = splat(s, 0)
            if end - c >= 3:
                for t in range(tap_count):
                    k, offset = load(kernel, t * row_pitch), taps[t * TAP_WORDS + DATA_OFFSET]
                    sum0 = fma(k, load(data, offset), sum0)
                    sum1 = fma(k, load(data, offset + pitch), sum1)
                    sum2 = fma(k, load(data, offset + 2 * pitch), sum2)
                store(result, out_pitch, fma(sum1, gain, load(result, out_pitch)))
                store(result, 2 * out_pitch, fma(sum2, gain, load(result, 2 * out_pitch)))
                c += 3
            else:
                for t in range(tap_count):
                    k, offset = load(kernel, t * row_pitch), taps[t * TAP_WORDS + DATA_OFFSET]
                    sum0 = fma(k, load(data, offset), sum0)
                c += 1
            store(result, 0, fma(sum0, gain, load(result, 0)))


def pool_backward(job: Job, s: Pointer, tile: int, first: int, count: int) -> None:
    """`grad_x += w * K * g`. With `d = sum(c) g * x`, K gets `w * d` and w gets `K * d`."""
    taps, cell = integers(job.tap_table), integers(job.tile_table)[tile]
    pitch, out_pitch = job.data_spans.pitch, job.output_spans.pitch
    data, gradient = advance(s, job.at.data + cell), advance(s, job.at.grad_data + cell)
    grad_y, valid = advance(s, job.at.result + tile * lanes(s)), job.at.valid + tile * lanes(s)
    per_head, wanted = job.head_channels, job.grad_x.address
    for head in range(first // per_head, (first + count - 1) // per_head + 1):
        low, high = max(0, head * per_head - first), min(count, (head + 1) * per_head - first)
        for t in range(job.tap_count):
            row = tile * job.kernel_step + (t * job.heads + head) * job.kernel_pitch
            offset, w = taps[t * TAP_WORDS + DATA_OFFSET], splat(s, _tap_weight(job, s, t))
            k = load(s, job.at.kernel + row)
            weighted, dot = k * w, splat(s, 0)
            for c in range(low, high):
                g, at = load(grad_y, c * out_pitch), c * pitch + offset
                dot = fma(g, load(data, at), dot)
                if wanted:
                    store(gradient, at, fma(weighted, g, load(gradient, at)))
            store(s, job.at.grad_kernel + row, fma(dot, w, load(s, job.at.grad_kernel + row)))
            if job.sum_at.weight >= 0:
                present = where(load(s, valid), load(s, job.at.presence + cell + offset), 0)
                total = lane_sum(where(present, k * dot, 0))
                add_to_sum(job, job.sum_at.weight, taps[t * TAP_WORDS + TAP_INDEX], total)
