"""Convolution on one tile and one chunk of input channels, as matrix products.

A panel holds `K * x` for a few taps of the chunk, a row for each (tap, channel), and stays in the
first-level cache. `weights.py` arranges the weights to match.
"""

from __future__ import annotations

from pacx.kernels.numba_cpu.jit import device
from pacx.kernels.numba_cpu.job import DATA_OFFSET, TAP_WORDS, Job
from pacx.kernels.numba_cpu.simd.memory import (
    Pointer,
    advance,
    integers,
    reals,
)
from pacx.kernels.numba_cpu.simd.product import multiply_pair, multiply_single, multiply_tile
from pacx.kernels.numba_cpu.simd.tiles import fma, is_zero, lanes, load, splat, store, where
from pacx.kernels.numba_cpu.spans import transpose
from pacx.kernels.numba_cpu.target import TILE_REGISTERS

DEPTH = 64  # rows of grad_y that stay in the first-level cache beside the panel


@device
def _weight_row(job: Job, first: int, count: int, tap: int) -> int:
    return int((first * job.taps + (job.first_tap + tap) * count) * job.weight_pitch)


@device
def _reaching_taps(job: Job, s: Pointer, tile: int) -> tuple[int, int]:
    """The range of taps, less those at either end that reach only padding from this tile."""
    offsets = advance(integers(job.tap_table), DATA_OFFSET)
    valid = load(s, job.at.valid + tile * lanes(s))
    presence = advance(s, job.at.presence + integers(job.tile_table)[tile])
    low, high = 0, job.tap_count - 1
    while low <= high and is_zero(where(valid, load(presence, offsets[low * TAP_WORDS]), 0)):
        low += 1
    while low <= high and is_zero(where(valid, load(presence, offsets[high * TAP_WORDS]), 0)):
        high -= 1
    return low, high + 1


def convolve(job: Job, s: Pointer, tile: int, first: int, count: int) -> None:
    """`result[o] += sum(t, c) W[o, c, t] * K[t] * x[c, t]` over channels `first:first + count`."""
    taps, pitch, width = integers(job.tap_table), job.data_spans.pitch, lanes(s)
    data = advance(s, job.at.data + integers(job.tile_table)[tile])
    kernel = advance(s, job.at.kernel + tile * job.kernel_step)
    panel, result = advance(s, job.at.panel), advance(s, job.at.result + tile * width)
    per_head, outputs = job.head_channels, job.group_out
    first_head, last_head = first // per_head, (first + count - 1) // per_head
    first_tap, end = _reaching_taps(job, s, tile)
    for start in range(first_tap, end, job.panel_taps):
        rows = 0
        for t in range(start, min(start + job.panel_taps, end)):
            offset = taps[t * TAP_WORDS + DATA_OFFSET]
            for head in range(first_head, last_head + 1):
                k = load(kernel, (t * job.heads + head) * job.kernel_pitch)
                low = head * per_head - first
                for c in range(max(0, low), min(count, low + per_head)):
                    store(panel, rows * width, k * load(data, c * pitch + offset))
                    rows += 1
        weights = advance(reals(s, job.arranged), _weight_row(job, first, count, start))
        multiply_tile(
            result,
            job.output_spans.pitch,
            weights,
            1,
            job.weight_pitch,
            panel,
            width,
            outputs,
            rows,
            True,
        )


def convolve_deep(job: Job, s: Pointer, tile: int, first: int, count: int) -> None:
    """The same as `result[o] += sum(t) K[t] * sum(c) W[o, c, t] * x[c, t]`, which needs no panel.

    It applies K to each output instead of each input. There must be one head.
    """
    taps, pitch, step = integers(job.tap_table), job.data_spans.pitch, job.weight_pitch
    data = advance(s, job.at.data + integers(job.tile_table)[tile])
    kernel = advance(s, job.at.kernel + tile * job.kernel_step)
    result, out_pitch = advance(s, job.at.result + tile * lanes(s)), job.output_spans.pitch
    first_tap, end = _reaching_taps(job, s, tile)
    for t in range(first_tap, end):
        weights = advance(reals(s, job.arranged), _weight_row(job, first, count, t))
        x, k = (
            advance(data, taps[t * TAP_WORDS + DATA_OFFSET]),
            advance(kernel, t * job.kernel_pitch),
        )
        multiply_tile(result, out_pitch, weights, 1, step, x, pitch, job.group_out, count, k)


@device
def _use_panel(job: Job, s: Pointer, tile: int, first: int, count: int, t: int, z: Pointer) -> None:
    """Takes one tap's rows of `Z`: `grad_x += K * Z` and `grad_K += Z * x`. Leaves `K * x`."""
    cell = integers(job.tile_table)[tile] + integers(job.tap_table)[t * TAP_WORDS + DATA_OFFSET]
    data, gradient = advance(s, job.at.data + cell), advance(s, job.at.grad_data + cell)
    pitch, width, per_head = job.data_spans.pitch, lanes(s), job.head_channels
    valid, wanted = load(s, job.at.valid + tile * width), job.grad_x.address
    for head in range(first // per_head, (first + count - 1) // per_head + 1):
        row = tile * job.kernel_step + (t * job.heads + head) * job.kernel_pitch
        k, grad_k = load(s, job.at.kernel + row), load(s, job.at.grad_kernel + row)
        low = head * per_head - first
        for c in range(max(0, low), min(count, low + per_head)):
            x, product = load(data, c * pitch), load(z, c * width)
            grad_k = fma(product, x, grad_k)
            store(z, c * width, where(valid, k * x, splat(s, 0)))
            if wanted:
                store(gradient, c * pitch, fma(k, product, load(gradient, c * pitch)))
        store(s, job.at.grad_kernel + row, grad_k)


def transpose_grad_y(job: Job, s: Pointer) -> None:
    """The weights' gradient wants each pixel's output channels side by side."""
    spans, to = job.output_spans, advance(s, job.at.transposed)
    transpose(
        to, job.weight_pitch, advance(s, job.at.result), spans.pitch, job.group_out, spans.cells, 0
    )


@device
def _add_weight_gradient(job: Job, s: Pointer, tile: int, at: int, rows: int) -> None:
    """`grad_W[row, o] += sum(lane) panel[row, lane] * grad_y[lane, o]`, into this slot's share."""
    pitch, width, outputs = job.weight_pitch, lanes(s), job.group_out
    partial = advance(reals(s, job.partials), job.slot * job.weight_size + at)
    panel, transposed = (
        advance(s, job.at.panel),
        advance(s, job.at.transposed + tile * width * pitch),
    )
    register = width // TILE_REGISTERS
    for o in range(0, outputs, 2 * register):
        to, grad_y = advance(partial, o), advance(transposed, o)
        if outputs - o > register:
            multiply_pair(to, pitch, panel, width, 1, grad_y, pitch, rows, width, True)
        else:
            multiply_single(to, pitch, panel, width, 1, grad_y, pitch, rows, width, True)


def convolve_backward(job: Job, s: Pointer, tile: int, first: int, count: int) -> None:
    """`Z = W^T grad_y` serves the gradients of both `x` and K; `K * x` then gives the weights'."""
    width, outputs = lanes(s), job.group_out
    panel, grad_y = advance(s, job.at.panel), advance(s, job.at.result + tile * width)
    first_tap, end = _reaching_taps(job, s, tile)
    for start in range(first_tap, end, job.panel_taps):
        taps = min(job.panel_taps, end - start)
        at, rows = _weight_row(job, first, count, start), taps * count
        if job.grad_x.address or job.wants_kernel:
            row = first * job.taps * job.weight_pitch + (job.first_tap + start) * count
            step, pitch = job.taps * count, job.output_spans.pitch
            for o in range(0, outputs, DEPTH):
                weights, part = (
                    advance(reals(s, job.arranged), row + o * step),
                    advance(grad_y, o * pitch),
                )
                depth = min(DEPTH, outputs - o)
                multiply_tile(panel, width, weights, 1, step, part, pitch, rows, depth, o > 0)
        for t in range(taps):
            _use_panel(job, s, tile, first, count, start + t, advance(panel, t * count * width))
        if job.wants_weight:
            _add_weight_gradient(job, s, tile, at, rows)
