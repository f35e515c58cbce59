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
from pacx.kernels.numba_cpu.job import Axis, Job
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
def _within(position: int, cells: tuple[int, int]) -> tuple[int, int]:
    """The range of offsets that lead from this position into a range of cells."""
    return cells[0] - position, cells[1] - position


def list_links(job: Job, z: int, y: int, cell: int) -> None:
    """The links that start in this row and, if it is one of outputs, its terms."""
    pairs, axis_z, axis_y, is_output = job.pairs, job.axis_z, job.axis_y, _is_output(job, z, y)
    table, cursors, pitch = pairs.table, pairs.cursors, pairs.row_pitch
    low_z, high_z = _within(z, _present_cells(job, axis_z))
    low_y, high_y = _within(y, _present_cells(job, axis_y))
    # A link's other end must be present; from a row around the block it must be an output.
    near_z, far_z, near_y, far_y = low_z, high_z, low_y, high_y
    if not is_output:
        near_z, far_z = _within(z, (_radius(axis_z), _radius(axis_z) + axis_z.extent))
        near_y, far_y = _within(y, (_radius(axis_y), _radius(axis_y) + axis_y.extent))
    if not (low_z <= 0 < high_z and low_y <= 0 < high_y):
        far_z = near_z
    links, terms, link_count, term_count = pairs.links, pairs.terms, 0, 0
    for i in range(pairs.count):
        pair, row = table[i], cursors[i]
        dz, dy, dx, offset = pair.z, pair.y, pair.x, pair.offset
        cursors[i] = oldest = row + pitch if row + pitch < pair.ring_end else pair.ring_start
        # A link starts far enough to the left to hold the mirrored taps of the first outputs.
        lead = max(dx, 0)
        if near_z <= dz < far_z and near_y <= dy < far_y:
            link, term = links[link_count], terms[term_count]
            link.ring, link.cell, link.pair = row, cell - lead, table + i
            term.ring, term.neighbour = row + lead, cell + offset
            link_count, term_count = link_count + 1, term_count + 1
        if i > 0 and low_z <= -dz and low_y <= -dy < high_y:
            term = terms[term_count]
            term.ring, term.neighbour = oldest + lead - dx, cell - offset
            term_count += 1
    pairs.link_count, pairs.term_count = link_count, term_count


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
            p = link.cell + i
            q = p + link.pair[0].offset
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
        job.pairs.cursors[i] = job.pairs.table[i].ring_start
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
