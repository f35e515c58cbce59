"""Pooling of few channels, where the affinities cost more than applying them.

A symmetric affinity is the same from both ends of a pair of pixels, so only the window's second
half is computed. The block goes row by row. For each `Pair`, a `Link` is the affinities between
this row and the one at the pair's offset. They wait in a ring until that row's turn comes, and
serve it as its mirrored tap. Each row gathers its own sums, in backward too, so no two blocks
write the same element.

With `u = grad_y / divisor` and `v = sum(c) u * y` (`grad_y` and zero, if not normalised):

    grad_x[p] = sum(q) A[p, q] * u[q]
    slope[p, q] = A[p, q] * (sum(c) (u[p] * x[q] + u[q] * x[p]) - v[p] - v[q])
"""

from __future__ import annotations

from pacx.kernels.numba_cpu.jit import inlined
from pacx.kernels.numba_cpu.job import Axis, Job, Pair
from pacx.kernels.numba_cpu.pack.spans import clear_ahead
from pacx.kernels.numba_cpu.pack.staging import move
from pacx.kernels.numba_cpu.simd.memory import fill
from pacx.kernels.numba_cpu.simd.pointers import Reals, call
from pacx.kernels.numba_cpu.simd.tiles import (
    fma,
    lanes,
    load,
    register_lanes,
    splat,
    splat_single,
    store,
)


@inlined
def _radius(axis: Axis) -> int:
    return (axis.length - axis.block) // 2


@inlined
def _is_output(job: Job, z: int, y: int) -> bool:
    depth, height = z - _radius(job.axis_z), y - _radius(job.axis_y)
    return 0 <= depth < job.axis_z.extent and 0 <= height < job.axis_y.extent


@inlined
def _present_cells(job: Job, axis: Axis) -> tuple[int, int]:
    """The range of the block's cells on this axis that count."""
    if job.all_present or job.fold:
        return 0, axis.length
    first = -(axis.x.runs[0].position + axis.x.base)
    return max(0, first), min(axis.length, first + axis.x.size)


@inlined
def _add_term(job: Job, pair: Pair, row: int, column: int, neighbour: int) -> None:
    term = job.pairs.terms[job.pairs.term_count]
    term.ring, term.neighbour = pair.ring_start + row * job.pairs.row_pitch + column, neighbour
    job.pairs.term_count += 1


def list_links(job: Job, z: int, y: int, cell: int) -> None:
    """The links that start in this row and, if it is one of outputs, its terms."""
    pairs, is_output = job.pairs, _is_output(job, z, y)
    (low_z, high_z), (low_y, high_y) = (
        _present_cells(job, job.axis_z),
        _present_cells(job, job.axis_y),
    )
    is_present = low_z <= z < high_z and low_y <= y < high_y
    pairs.link_count = pairs.term_count = 0
    for i in range(pairs.count):
        pair, row = pairs.table[i], pairs.cursors[i]
        oldest = row + 1 if row + 1 < pair.ring_rows else 0
        pairs.cursors[i] = oldest
        # A link starts far enough to the left to hold the mirrored taps of the first outputs.
        lead = max(pair.x, 0)
        reaches = is_present and z + pair.z < high_z and low_y <= y + pair.y < high_y
        if reaches and (is_output or _is_output(job, z + pair.z, y + pair.y)):
            link = pairs.links[pairs.link_count]
            link.ring, link.pair = pair.ring_start + row * pairs.row_pitch, pairs.table + i
            link.cell, link.neighbour = cell - lead, cell - lead + pair.offset
            pairs.link_count += 1
            if is_output:
                _add_term(job, pair, row, lead, cell + pair.offset)
        if is_output and i > 0 and low_z <= z - pair.z and low_y <= y - pair.y < high_y:
            _add_term(job, pair, oldest, lead - pair.x, cell - pair.offset)


@inlined
def _drop_absent_columns(job: Job, ring: Reals, length: int) -> None:
    """Zeroes each link where either end lies outside the input. Rows have room on both sides."""
    low, high = _present_cells(job, job.axis_x)
    radius, width = _radius(job.axis_x), register_lanes(job)
    if low == 0 and high == job.axis_x.length:
        return
    for i in range(job.pairs.link_count):
        link = job.pairs.links[i]
        row, end = ring + link.ring, low - radius + abs(link.pair[0].x)
        while end > 0:
            end -= width
            store(row, end, splat_single(job, 0))
        clear_ahead(row, high - radius, length)


def sum_terms(job: Job, inputs: Reals, lane: int, normalize: int) -> None:
    """`y[c] = gain * sum(t) A[t] * inputs[c, t]` for a row; three channels share each load of A."""
    terms, pitch, y_pitch = job.pairs.terms, job.x_pitch, job.output_spans.pitch
    for i in range(0, job.axis_x.extent, lanes(job)):
        ring, c = job.planes.ring + i, 0
        while c < job.in_channels:
            x, y = inputs + (c * pitch + i), job.planes.y + (c * y_pitch + lane + i)
            total = sum0 = sum1 = sum2 = splat(job, 0)
            step = 3 if job.in_channels - c >= 3 else 1
            if step == 3:
                second, third = x + pitch, x + 2 * pitch
                for t in range(job.pairs.term_count):
                    a, at = load(ring, terms[t].ring), terms[t].neighbour
                    total, sum0 = total + a, fma(a, load(x, at), sum0)
                    sum1, sum2 = fma(a, load(second, at), sum1), fma(a, load(third, at), sum2)
            else:
                for t in range(job.pairs.term_count):
                    a = load(ring, terms[t].ring)
                    total, sum0 = total + a, fma(a, load(x, terms[t].neighbour), sum0)
            gain = 1 / total if normalize else splat(job, 1)
            store(job.planes.divisors, lane + i, total)
            store(y, 0, sum0 * gain)
            if step == 3:
                store(y, y_pitch, sum1 * gain)
                store(y, 2 * y_pitch, sum2 * gain)
            c += step


def pair_slopes(job: Job, length: int) -> None:
    """Each link's slopes, in a second ring. `planes.grad_x` holds `u`, and then `v`."""
    x, u, pitch = job.planes.x, job.planes.grad_x, job.x_pitch
    v = u + job.in_channels * pitch
    for index in range(job.pairs.link_count):
        link = job.pairs.links[index]
        row = job.planes.ring + link.ring
        for i in range(0, length, lanes(job)):
            p, q = link.cell + i, link.neighbour + i
            there = fma(load(u, p), load(x, q), -load(v, p))
            back = fma(load(u, q), load(x, p), -load(v, q))
            for c in range(1, job.in_channels):
                there = fma(load(u, c * pitch + p), load(x, c * pitch + q), there)
                back = fma(load(u, c * pitch + q), load(x, c * pitch + p), back)
            store(row, job.pairs.ring_size + i, load(row, i) * (there + back))


def sweep_rows(job: Job, inputs: Reals, normalize: int) -> None:
    z, y, x, stages, ring = job.axis_z, job.axis_y, job.axis_x, job.stages, job.planes.ring
    move(job, job.planes.guide, job.guide_spans, job.guide, 0, job.guide_channels)
    move(job, job.planes.x, job.x_spans, job.x, 0, job.in_channels)
    for i in range(job.pairs.count):
        job.pairs.cursors[i] = 0
    length, span = x.extent + _radius(x), 0
    for depth in range(_radius(z) + z.extent):
        for height in range(y.length):
            cell = (depth * y.length + height) * x.length + _radius(x)
            call(stages.list_links, job, depth, height, cell)
            call(stages.affinities, job, length)
            _drop_absent_columns(job, ring, length)
            call(stages.pair_slopes, job, length)
            if _is_output(job, depth, height):
                lane = job.output_spans.table[span].cell
                call(stages.apply, job, inputs, lane, normalize)
                call(stages.pull_back, job, cell, lane)
                span += 1


def forward(job: Job) -> None:
    call(job.stages.sweep_rows, job, job.planes.x, job.normalize)
    call(job.stages.finish, job)
    move(job, job.planes.y, job.output_spans, job.y, 0, job.in_channels + (job.stages.finish != 0))


def divide_gradient(job: Job) -> None:
    """Makes a forward sweep write `u` and `v`, for the backward one that follows it."""
    spans, y, grad_y = job.output_spans, job.planes.y, job.planes.grad_y
    move(job, grad_y, spans, job.grad_y, 0, job.in_channels)
    for lane in range(0, spans.cells, lanes(job)):
        gain, v = 1 / load(job.planes.divisors, lane), splat(job, 0)
        for c in range(job.in_channels):
            u = load(grad_y, c * spans.pitch + lane) * gain
            v = fma(u, load(y, c * spans.pitch + lane), v)
            store(y, c * spans.pitch + lane, u)
        store(y, job.in_channels * spans.pitch + lane, v)


def backward(job: Job) -> None:
    """If normalised, `grad_y` has `u` and then `v` as its channels."""
    planes, channels = job.planes, job.in_channels
    move(job, planes.grad_x, job.x_spans, job.grad_y, 0, channels + job.normalize)
    if not job.normalize:
        fill(planes.grad_x + channels * job.x_pitch, job.x_pitch, 0)
    call(job.stages.sweep_rows, job, planes.grad_x, 0)
    move(job, planes.y, job.output_spans, job.grad_x, 0, channels)
    move(job, planes.grad_centers, job.output_spans, job.grad_guide, 0, job.guide_channels)
