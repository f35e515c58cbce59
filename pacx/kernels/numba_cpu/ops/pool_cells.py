"""Pooling of many channels with `size`. The outputs of a cell share a window: matrix products.

Channels fill the lanes. With `a[j]` the channels of output `j`, `b[t]` those of the input at its
tap `t`, and `R[t, j]` rows shaped like K, three products serve every purpose:

    sums     a[j] = sum(t) R[t, j] * b[t]        y, and the center's gradient
    dots     R[t, j] = sum(c) a[j] * b[t]        K's gradient, and a dot product's scores
    spread   b[t] += sum(j) R[t, j] * a[j]       the gradients of x and the guide

Each works on four outputs or taps at once. A last group repeats its last one, whose results are
then written twice. Heads go through one after another, and share the rows of K.
"""

from __future__ import annotations

from pacx.kernels.numba_cpu.jit import inlined
from pacx.kernels.numba_cpu.job import Cell, Image, Job, Member
from pacx.kernels.numba_cpu.ops.adapt import adapt_backward
from pacx.kernels.numba_cpu.ops.sweeps import clear_guide_gradient
from pacx.kernels.numba_cpu.simd.memory import fill, prefetch
from pacx.kernels.numba_cpu.simd.pointers import Reals, call
from pacx.kernels.numba_cpu.simd.tiles import (
    Tile,
    fma,
    lanes,
    line_elements,
    load_apart,
    load_like,
    register_lanes,
    register_sums,
    splat,
    splat_pair,
    splat_single,
    store,
)


@inlined
def _four_members(cell: Cell, j: int) -> tuple[Member, Member, Member, Member]:
    members, last = cell.members, cell.count - 1
    second, third = members[min(j + 1, last)], members[min(j + 2, last)]
    return members[j], second, third, members[min(j + 3, last)]


@inlined
def _at_tap(job: Job, window: Reals, t: int) -> Reals:
    return window + job.taps[t].window_offset * job.cells.pitch


@inlined
def _sum_cell(job: Job, cell: Cell, rows: Reals, c: int, zero: Tile) -> None:
    window = job.cells.box + (cell.window * job.cells.pitch + c)
    for j in range(0, cell.count, 4):
        first, second, third, fourth = _four_members(cell, j)
        sum0 = sum1 = sum2 = sum3 = zero
        for t in range(job.tap_count):
            b, r = load_like(zero, _at_tap(job, window, t), 0), rows + t * job.tap_pitch
            sum0, sum1 = fma(r[first.lane], b, sum0), fma(r[second.lane], b, sum1)
            sum2, sum3 = fma(r[third.lane], b, sum2), fma(r[fourth.lane], b, sum3)
        store(first.channels, c, sum0)
        store(second.channels, c, sum1)
        store(third.channels, c, sum2)
        store(fourth.channels, c, sum3)


def sums(job: Job, rows: Reals, count: int) -> None:
    for i in range(job.cells.count):
        cell = job.cells.table[i]
        for c in range(0, count, lanes(job)):
            if count - c > 2 * register_lanes(job):
                _sum_cell(job, cell, rows, c, splat(job, 0))
            elif count - c > register_lanes(job):
                _sum_cell(job, cell, rows, c, splat_pair(job, 0))
            else:
                _sum_cell(job, cell, rows, c, splat_single(job, 0))


@inlined
def _spread_cell(job: Job, cell: Cell, rows: Reals, c: int, like: Tile) -> None:
    window, last = job.cells.box + (cell.window * job.cells.pitch + c), job.tap_count - 1
    for t in range(0, job.tap_count, 4):
        t1, t2, t3 = min(t + 1, last), min(t + 2, last), min(t + 3, last)
        b0, b1 = _at_tap(job, window, t), _at_tap(job, window, t1)
        b2, b3 = _at_tap(job, window, t2), _at_tap(job, window, t3)
        sum0, sum1 = load_like(like, b0, 0), load_like(like, b1, 0)
        sum2, sum3 = load_like(like, b2, 0), load_like(like, b3, 0)
        for j in range(cell.count):
            a, r = load_like(like, cell.members[j].channels, c), rows + cell.members[j].lane
            sum0, sum1 = fma(r[t * job.tap_pitch], a, sum0), fma(r[t1 * job.tap_pitch], a, sum1)
            sum2, sum3 = fma(r[t2 * job.tap_pitch], a, sum2), fma(r[t3 * job.tap_pitch], a, sum3)
        store(b0, 0, sum0)
        store(b1, 0, sum1)
        store(b2, 0, sum2)
        store(b3, 0, sum3)


def spread(job: Job, rows: Reals, count: int) -> None:
    fill(job.cells.box, job.x_spans.cells * job.cells.pitch, 0)
    for i in range(job.cells.count):
        cell = job.cells.table[i]
        for c in range(0, count, lanes(job)):
            if count - c > 2 * register_lanes(job):
                _spread_cell(job, cell, rows, c, splat(job, 0))
            elif count - c > register_lanes(job):
                _spread_cell(job, cell, rows, c, splat_pair(job, 0))
            else:
                _spread_cell(job, cell, rows, c, splat_single(job, 0))


@inlined
def _put_dots(
    row: Reals, four: tuple[Member, Member, Member, Member], dots: tuple[float, ...]
) -> None:
    row[four[0].lane], row[four[1].lane] = dots[0], dots[1]
    row[four[2].lane], row[four[3].lane] = dots[2], dots[3]


@inlined
def _dot_group(job: Job, cell: Cell, j: int, rows: Reals, count: int) -> None:
    """Here a tile's three registers belong to three taps."""
    window, last = job.cells.box + cell.window * job.cells.pitch, job.tap_count - 1
    four = _four_members(cell, j)
    a0, a1, a2, a3 = four[0].channels, four[1].channels, four[2].channels, four[3].channels
    for t in range(0, job.tap_count, 3):
        t1, t2 = min(t + 1, last), min(t + 2, last)
        b0, b1, b2 = _at_tap(job, window, t), _at_tap(job, window, t1), _at_tap(job, window, t2)
        sum0 = sum1 = sum2 = sum3 = splat(job, 0)
        for c in range(0, count, register_lanes(job)):
            b = load_apart(b0, b1, b2, c)
            sum0 = fma(load_apart(a0, a0, a0, c), b, sum0)
            sum1 = fma(load_apart(a1, a1, a1, c), b, sum1)
            sum2 = fma(load_apart(a2, a2, a2, c), b, sum2)
            sum3 = fma(load_apart(a3, a3, a3, c), b, sum3)
        dots = register_sums(sum0, sum1, sum2, sum3)
        _put_dots(rows + t * job.tap_pitch, four, dots[0])
        _put_dots(rows + t1 * job.tap_pitch, four, dots[1])
        _put_dots(rows + t2 * job.tap_pitch, four, dots[2])


def dots(job: Job, rows: Reals, count: int) -> None:
    cells, done = job.cells, 0
    for i in range(cells.count):
        cell = cells.table[i]
        for j in range(0, cell.count, 4):
            done += min(4, cell.count - j)
            for coming in range(done, min(done + 4, cells.member_count)):
                for c in range(0, count, line_elements(job)):
                    prefetch(cells.members[coming].channels, c)
            _dot_group(job, cell, j, rows, count)


@inlined
def _take_dots(job: Job, rows: Reals, outputs: Image, inputs: Image, head: int, count: int) -> None:
    call(job.stages.pack_box, job, inputs, head * count, count)
    call(job.stages.open_pixels, job, outputs, head * count, count, 1)
    call(job.stages.dots, job, rows, count)


@inlined
def _take_sums(job: Job, rows: Reals, outputs: Image, inputs: Image, head: int, count: int) -> None:
    call(job.stages.pack_box, job, inputs, head * count, count)
    call(job.stages.open_pixels, job, outputs, head * count, count, 0)
    call(job.stages.apply, job, rows, count)
    call(job.stages.close_pixels, job, outputs, head * count, count)


@inlined
def _make_kernel(job: Job, head: int) -> None:
    given = job.kernel if job.kernel.address else job.logits
    call(job.stages.move_taps, job, job.planes.kernel, given, head, 1)
    if job.scores_by_products:
        _take_dots(job, job.planes.dots, job.center, job.guide, head, job.head_guides)
    for tile in range(job.tile_count):
        call(job.stages.make_kernel, job, tile, head)
        call(job.stages.weigh, job, tile, head)


def forward(job: Job) -> None:
    call(job.stages.read_block, job)
    call(job.stages.list_cells, job)
    for head in range(job.heads):
        _make_kernel(job, head)
        _take_sums(job, job.planes.kernel, job.y, job.x, head, job.head_channels)
    call(job.stages.write_output_mask, job)


def backward(job: Job) -> None:
    stages, planes, channels, guides = job.stages, job.planes, job.head_channels, job.head_guides
    call(stages.read_block, job)
    call(stages.list_cells, job)
    clear_guide_gradient(job)
    for head in range(job.heads):
        _make_kernel(job, head)
        if job.wants_kernel:
            _take_dots(job, planes.grad_kernel, job.grad_y, job.x, head, channels)
        else:
            call(stages.open_pixels, job, job.grad_y, head * channels, channels, 1)
        if job.grad_x.address:
            call(stages.spread, job, planes.kernel, channels)
            call(stages.unpack_box, job, job.grad_x, head * channels, channels)
        for tile in range(job.tile_count):
            adapt_backward(job, tile, head)
        gradient = job.grad_kernel if job.grad_kernel.address else job.grad_logits
        call(stages.move_taps, job, planes.grad_kernel, gradient, head, 1)
        if job.scores_by_products and job.grad_center.address:
            _take_sums(job, planes.dots, job.grad_center, job.guide, head, guides)
        if job.scores_by_products and job.grad_guide.address:
            call(stages.open_pixels, job, job.center, head * guides, guides, 1)
            call(stages.spread, job, planes.dots, guides)
            call(stages.unpack_box, job, job.grad_guide, head * guides, guides)
    call(stages.finish, job)
