"""Gaussian pooling of few channels, where the affinities cost more than applying them.

The affinity is the same from both ends of a pair of pixels, so only the window's first half is
computed, and is added to the sums of both ends: see pairs.py. The sums are planes laid out like the
input. A block writes only those of its own outputs, in backward too, so no two blocks write the
same element.

A strip goes on from one row of the block into the next. What it pairs across that seam, or beyond a
plane's ends, reaches only the sums of pixels that are no outputs.
"""

from __future__ import annotations

from math import inf, log

from pacx.kernels.numba_cpu.jit import called, inlined
from pacx.kernels.numba_cpu.job import Axis
from pacx.kernels.numba_cpu.ops.pairs import Pairs
from pacx.kernels.numba_cpu.pack.ahead import queue, queue_next_block
from pacx.kernels.numba_cpu.pack.moves import move
from pacx.kernels.numba_cpu.pack.spans import append_span
from pacx.kernels.numba_cpu.simd.integers import max, min, remainder
from pacx.kernels.numba_cpu.simd.memory import clear_registers, fill
from pacx.kernels.numba_cpu.simd.pointers import call
from pacx.kernels.numba_cpu.simd.tiles import (
    at_least,
    fma,
    lanes,
    largest,
    load,
    splat,
    store,
    where,
)

LN2 = log(2)
FOR_BACKWARD = False  # the plan specialises `divide`


def list_outputs(job: Pairs) -> None:
    """Each output lies at its own place in the input's planes."""
    z, y, x, spans = job.axis_z, job.axis_y, job.axis_x, job.output_spans
    spans.count, spans.size = 0, job.x_size
    for i in range(z.extent):
        for j in range(y.extent):
            offset = ((i + job.radius_z) * y.length + j + job.radius_y) * x.length + job.radius_x
            append_span(spans, offset, z.origin + i, y.origin + j, x.origin, x.extent)


@inlined
def _present(job: Pairs, axis: Axis) -> tuple[int, int]:
    """The block's pixels on this axis that count."""
    if job.all_present:
        return 0, axis.length
    first = -(axis.x.runs[0].position + axis.x.base)
    return max(0, first), min(axis.length, first + axis.x.size)


@inlined
def _run_strip(job: Pairs) -> None:
    """The rows are zero on both sides of the strip, where the sums reach beyond it."""
    near, far, pitch, more_taps = job.near, job.far, job.row_pitch, job.far.taps - 1
    far.start, far.length = near.neighbour, near.length + more_taps
    far.neighbour, far.first = near.start - more_taps, more_taps * (pitch - 1)
    call(job.make_affinities, job)
    for index in range(job.step_count):
        if index == job.slope_steps and near.length < job.longest_strip:
            for row in range(job.row_count):
                clear_registers(job.affinities + row * pitch, near.length, far.length + lanes(job))
        step = job.steps[index]
        end = far if step.is_far else near
        if end.has_outputs or index < job.slope_steps:
            call(step.routine, job, end, step.channel)


@called
def _sweep_strips(job: Pairs) -> None:
    """One row of the window after another, and the near end first: so an output's terms are added
    in the same order wherever it lies, and a picture cut into chunks gives the same bits."""
    z, y, x, near, far = job.axis_z, job.axis_y, job.axis_x, job.near, job.far
    front, back = job.radius_z, job.radius_z + z.extent
    top, bottom = job.radius_y, job.radius_y + y.extent
    (first_slice, end_slice), (low, high) = _present(job, z), _present(job, y)
    for depth in range(front, end_slice):
        for index in range(job.window_row_count):
            row = job.window_rows[index]
            other, dy, offset = depth + row.z, row.y, (row.z * y.length + row.y) * x.length
            # The middle tap pairs a pixel with itself, and counts once.
            near.taps, far.taps, job.first_index = row.taps, row.taps - (not offset), row.index
            # The rows whose pairs have an output at either end, and both ends present.
            first, end, near.has_outputs, far.has_outputs = y.length, 0, 0, 0
            if depth < back:
                first, end, near.has_outputs = top, bottom, 1
            if front <= other < back:
                first, end, far.has_outputs = min(first, top - dy), max(end, bottom - dy), 1
            first = (depth * y.length + max(first, low - min(0, dy))) * x.length
            end = (depth * y.length + min(end, high - max(0, dy))) * x.length
            if other >= first_slice:
                for start in range(first - remainder(first, lanes(job)), end, job.longest_strip):
                    near.start = max(start, first)
                    near.length = min(start + job.longest_strip, end) - near.start
                    near.neighbour = near.start + offset - job.radius_x
                    if near.length > 0:
                        _run_strip(job)


@called
def _open_block(job: Pairs) -> None:
    guide = job.guide.planes
    move(job, job.guide, 0, job.guide_channels)
    move(job, job.x, 0, job.channels)
    if not job.all_present:
        move(job, job.presence, 0, 1)
        for i in range(0, job.x_size, lanes(job)):
            store(guide, i, where(load(job.presence.planes, i), load(guide, i), inf))
    for g in range(job.guide_channels):  # that infinity must survive a scale of zero
        scale = at_least(splat(job, job.scales[g]), 8 / largest(job))
        store(job.scale_tiles, g * lanes(job), scale)
    fill(job.y.planes, job.sum_planes * job.x_pitch, 0)
    fill(job.margin, (job.row_count + 1) * job.row_pitch, 0)
    job.prefetches.done = job.prefetches.count = 0


def forward(job: Pairs) -> None:
    results = job.channels + min(1, job.grad_y.move)
    _open_block(job)
    queue(job, job.y, 0, results)
    queue(job, job.grad_y, 0, job.channels)
    queue_next_block(job)
    _sweep_strips(job)
    call(job.divide, job)
    move(job, job.y, 0, results)


def divide(job: Pairs) -> None:
    """Before a backward sweep, the results are `u` and `v` instead of `y`."""
    y, pitch, first = job.y.planes, job.x_pitch, job.output_spans.table[0].offset
    if FOR_BACKWARD:
        move(job, job.grad_y, 0, job.channels)
    for i in range(first, job.x_size - first, lanes(job)):
        gain, v = 1 / load(job.divisors, i), splat(job, 0)
        for c in range(job.channels):
            result = load(y, c * pitch + i) * gain
            if FOR_BACKWARD:
                u = load(job.grad_y.planes, c * pitch + i) * gain
                result, v = u, fma(u, result, v)
            store(y, c * pitch + i, result)
        if FOR_BACKWARD:
            store(y, job.channels * pitch + i, v)


def backward(job: Pairs) -> None:
    """If normalised, `grad_y` has `u` and then `v` as its channels."""
    channels, guides = job.channels, job.guide_channels
    _open_block(job)
    move(job, job.grad_y, 0, channels + job.normalize)
    if not job.normalize:
        fill(job.grad_y.planes + channels * job.x_pitch, job.x_pitch, 0)
    queue(job, job.grad_x, 0, channels)
    queue(job, job.grad_guide, 0, guides)
    queue_next_block(job)
    _sweep_strips(job)
    for g in range(guides if job.grad_guide.address else 0):
        gradient, scale = job.grad_guide.planes + g * job.x_pitch, job.scales[g]
        for i in range(0, job.x_size, lanes(job)):
            store(gradient, i, load(gradient, i) * scale * (2 * LN2 * scale))
    move(job, job.grad_x, 0, channels)
    move(job, job.grad_guide, 0, guides)
