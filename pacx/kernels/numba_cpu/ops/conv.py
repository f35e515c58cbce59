"""Convolution on one tile and one chunk of input channels, as matrix products.

A panel has a row for each (tap, channel) of a few taps of the chunk, and stays in the first-level
cache. pack/weights.py arranges the weights to match.

Compiled for bfloat16, the products take pairs of that: see simd/product.py. Then the planes of `x`
in forward, and of `grad_y` in backward, hold two channels in each word. `W` is rounded to bfloat16,
and so is `K * x` for the weights' gradient. K itself and all sums stay float32.
"""

from __future__ import annotations

from pacx.kernels.numba_cpu.jit import called, inlined
from pacx.kernels.numba_cpu.ops.adapt import Adapting, channels_of, heads_of, kernel_rows
from pacx.kernels.numba_cpu.ops.chunks import Chunked, backward, forward
from pacx.kernels.numba_cpu.pack.transpose import transpose
from pacx.kernels.numba_cpu.pack.weights import Weights
from pacx.kernels.numba_cpu.simd.integers import ceil_div, min, quotient, remainder
from pacx.kernels.numba_cpu.simd.pointers import Call, Integers, Pointer, Reals, call, stored_at
from pacx.kernels.numba_cpu.simd.product import add_to_far, factors_per_word, multiply_tile
from pacx.kernels.numba_cpu.simd.records import Record
from pacx.kernels.numba_cpu.simd.tiles import fma, is_zero, lanes, load, store, where

DEPTH = 64  # rows of grad_y that stay in the first-level cache beside the panel
REGISTERS = 1  # the plan specialises `add_weight_gradient` for this


class Outputs(Record):
    """A few registers of output channels, and the `add_weight_gradient` for so many."""

    first: int
    add: Call


class Conv(Chunked):
    weights: Weights
    panel: Reals
    panel_taps: int
    grad_y_transposed: Reals  # each pixel's output channels side by side, for the weights' gradient
    output_runs: Pointer[Outputs]
    output_run_count: int  # 0 if that is not wanted
    # The parts that threads share, if the weights are large:
    output_part: int  # the outputs of one in forward, or 0
    part_chunks: Integers  # where each starts in backward, or null


def forward_in_parts(job: Conv) -> None:
    if job.output_part:
        job.first_output = job.first_item * job.output_part
        job.outputs = min(job.weights.outputs, job.last_item * job.output_part) - job.first_output
    forward(job)


def backward_in_parts(job: Conv) -> None:
    if not job.part_chunks:
        backward(job)
        return
    for part in range(job.first_item, job.last_item):
        job.first_chunk, job.last_chunk = job.part_chunks[part], job.part_chunks[part + 1]
        job.slot, job.holds_grad_y = part, min(1, part - job.first_item)
        backward(job)
        job.holds_inputs = job.phases_share_inputs


@called
def _first_reaching(job: Adapting, tile: int, tap: int, count: int, step: int) -> int:
    """Skips up to so many taps that reach only padding from this tile."""
    valid = load(job.valid.planes, tile * lanes(job))
    presence = job.presence.planes + job.tiles[tile]
    for _ in range(count):
        if not is_zero(where(valid, load(presence, job.taps[tap].x_offset), 0)):
            break
        tap += step
    return tap


@inlined
def _reaching_taps(job: Conv, tile: int) -> tuple[int, int]:
    """The range of taps, less those at either end that reach only padding."""
    low = _first_reaching(job, tile, 0, job.tap_count, 1)
    return low, _first_reaching(job, tile, job.tap_count - 1, job.tap_count - low, -1) + 1


def convolve(job: Conv, tile: int, first: int, count: int) -> None:
    """`y[o] += sum(t, c) W[o, c, t] * K[t] * x[c, t]`, with `K * x` in the panel."""
    pitch, panel, width = job.weights.pitch, job.panel, lanes(job)
    y, y_pitch = job.y.planes + tile * width, job.output_spans.pitch
    matrix = job.weights.arranged + (first * job.all_taps * pitch + job.first_output)
    first_tap, end = _reaching_taps(job, tile)
    for start in range(first_tap, end, job.panel_taps):
        rows = 0
        for t in range(start, min(start + job.panel_taps, end)):
            x = job.x.planes + (job.tiles[tile] + job.taps[t].x_offset)
            for head in range(*heads_of(job, first, count)):
                k = load(kernel_rows(job, job.kernel, tile, head), t * job.tap_pitch)
                for c in range(*channels_of(job, head, first, count)):
                    store(panel, rows * width, k * load(x, c * job.x_pitch))
                    rows += 1
        w = matrix + (job.first_tap + start) * count * pitch
        multiply_tile(
            y, y_pitch, w, 1, pitch, panel, width, job.outputs, rows, True, job.prefetches
        )


def convolve_deep(job: Conv, tile: int, first: int, count: int) -> None:
    """The same as `y[o] += sum(t) K[t] * sum(c) W[o, c, t] * x[c, t]`, which needs no panel.

    It applies K to each output instead of each input. There must be one head.
    """
    y, y_pitch, pitch = job.y.planes + tile * lanes(job), job.output_spans.pitch, job.weights.pitch
    first_row = first * job.all_taps + job.first_tap * count
    depth = ceil_div(count, factors_per_word(job))
    first_tap, end = _reaching_taps(job, tile)
    for t in range(first_tap, end):
        w = job.weights.arranged + ((first_row + t * count) * pitch + job.first_output)
        x = job.x.planes + (job.tiles[tile] + job.taps[t].x_offset)
        k = job.kernel.planes + (tile * job.tile_pitch + t * job.tap_pitch)
        multiply_tile(
            y, y_pitch, w, 1, pitch, x, job.x_pitch, job.outputs, depth, k, job.prefetches
        )


def arrange_grad_y(job: Conv) -> None:
    """The weights' gradient sums over pixels, and `Z` over channels, so those make their pairs."""
    spans, weights = job.output_spans, job.weights
    planes, to = job.grad_y.planes, job.grad_y_transposed
    if weights.gradient:
        transpose(to, weights.pitch, planes, spans.pitch, weights.outputs, spans.size, False, False)
        call(weights.pair_rows, to, weights.pitch, spans.size, weights.outputs)
    call(weights.pair_rows, planes, spans.pitch, weights.outputs, spans.size)


@inlined
def _use_panel(job: Conv, tile: int, first: int, count: int, t: int, first_row: int) -> None:
    """Takes one tap's rows of `Z`: `grad_x += K * Z` and `grad_K += Z * x`. Leaves `K * x`.

    In bfloat16 those rows are half as long, so they overwrite only what has been used.
    """
    at, width = job.tiles[tile] + job.taps[t].x_offset, lanes(job)
    inputs, gradient = job.x.planes + at, job.grad_x.planes + at
    valid = load(job.valid.planes, tile * width)
    for head in range(*heads_of(job, first, count)):
        row = tile * job.tile_pitch + head * job.head_pitch + t * job.tap_pitch
        k, grad_k = load(job.kernel.planes, row), load(job.grad_kernel.planes, row)
        for c in range(*channels_of(job, head, first, count)):
            plane, in_panel = c * job.x_pitch, (first_row + c) * width
            x, z = load(inputs, plane), load(job.panel, in_panel)
            grad_k = fma(z, x, grad_k)
            store(stored_at(job, job.panel), in_panel, where(valid, k * x, 0))
            if job.grad_x.address:
                store(gradient, plane, fma(k, z, load(gradient, plane)))
        store(job.grad_kernel.planes, row, grad_k)


def add_weight_gradient(job: Conv, partial: Reals, grad_y: Reals, rows: int) -> None:
    """`grad_W[row, o] += sum(lane) panel[row, lane] * grad_y[lane, o]`, into this slot's share."""
    pitch = job.weights.pitch
    add_to_far(REGISTERS, partial, pitch, job.panel, grad_y, rows, job.prefetches)


def convolve_backward(job: Conv, tile: int, first: int, count: int) -> None:
    """`Z = W^T grad_y` serves the gradients of both `x` and K; `K * x` then gives the weights'."""
    weights, width, pitch = job.weights, lanes(job), job.output_spans.pitch
    matrix, step = first * job.all_taps * weights.pitch, job.all_taps * count
    depth = ceil_div(weights.outputs, factors_per_word(job))
    pixels = quotient(width, factors_per_word(job))
    slot = remainder(job.slot, weights.partial_count)
    partial = weights.partials + (slot * weights.size + matrix)
    transposed = job.grad_y_transposed + tile * pixels * weights.pitch
    first_tap, end = _reaching_taps(job, tile)
    for start in range(first_tap, end, job.panel_taps):
        taps, row = min(job.panel_taps, end - start), (job.first_tap + start) * count
        rows = taps * count
        if job.grad_x.address or job.wants_kernel:
            for o in range(0, depth, DEPTH):
                w = weights.arranged + (matrix + row + o * step)
                grad_y, some = job.grad_y.planes + (o * pitch + tile * width), min(DEPTH, depth - o)
                multiply_tile(
                    job.panel, width, w, 1, step, grad_y, pitch, rows, some, o > 0, job.prefetches
                )
        for t in range(taps):
            _use_panel(job, tile, first, count, start + t, t * count)
        for i in range(job.output_run_count):
            run = job.output_runs[i]
            sums = partial + (row * weights.pitch + run.first)
            call(run.add, job, sums, transposed + run.first, rows)
