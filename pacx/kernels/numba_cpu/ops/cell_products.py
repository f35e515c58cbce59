"""The three matrix products over the outputs of a cell, which share their window.

With `a[j]` the channels of output `j`, `b[t]` those of the input at its tap `t`, and `R[t, j]` rows
shaped like K:

    sums     a[j] = sum(t) R[t, j] * b[t]        y, and the center's gradient
    dots     R[t, j] = sum(c) a[j] * b[t]        K's gradient, and a dot product's scores
    spread   b[t] += sum(j) R[t, j] * a[j]       the gradients of x and the guide

Channels fill the lanes, and four outputs go through at once. Where results are not added to, a last
group repeats its last output or tap, and writes it twice.
"""

from __future__ import annotations

from pacx.kernels.numba_cpu.jit import called, inlined
from pacx.kernels.numba_cpu.pack.patches import Cell, Cells, Member, Widths
from pacx.kernels.numba_cpu.pack.transpose import transpose
from pacx.kernels.numba_cpu.simd.integers import min
from pacx.kernels.numba_cpu.simd.memory import fill
from pacx.kernels.numba_cpu.simd.pointers import Reals, call
from pacx.kernels.numba_cpu.simd.prefetching import prefetch, prefetch_queued
from pacx.kernels.numba_cpu.simd.product import add_multiple
from pacx.kernels.numba_cpu.simd.stacks import repeated
from pacx.kernels.numba_cpu.simd.tiles import (
    Tile,
    fma,
    lanes,
    lanes_below,
    line_elements,
    load_apart,
    load_like,
    register_lanes,
    register_sums,
    splat,
    splat_single,
    store,
    where,
)

REGISTERS = 1  # of channels, or of a run's members; the plan specialises the products for this


@inlined
def _four_members(cell: Cell, j: int) -> tuple[Member, Member, Member, Member]:
    members, last = cell.members, cell.count - 1
    second, third = members[min(j + 1, last)], members[min(j + 2, last)]
    return members[j], second, third, members[min(j + 3, last)]


@inlined
def _fetch_next_four(cell: Cell, j: int, c: int) -> None:
    """A line of each member that follows this group, perhaps in the next cell."""
    following = cell.members + min(j + 4, cell.count)
    for i in range(4):
        prefetch(following[i].channels, c)


@inlined
def _fetch_next_tiles(job: Cells, cell: Cell, j: int, c: int) -> None:
    for line in range(0, lanes(job), line_elements(job)):
        _fetch_next_four(cell, j, c + line)
    prefetch_queued(job.prefetches, 1)


@inlined
def _at_tap(job: Cells, window: Reals, t: int) -> Reals:
    return window + job.taps[t].window_offset * job.pitch


def sum_cell(job: Cells, cell: Cell, rows: Reals, c: int) -> None:
    zero = repeated(splat_single(job, 0), REGISTERS)
    gains, taps, pitch, tap_pitch = job.gains, job.taps, job.pitch, job.tap_pitch
    window = job.patch + (cell.window * job.pitch + c)
    for j in range(0, cell.count, 4):
        first, second, third, fourth = _four_members(cell, j)
        _fetch_next_tiles(job, cell, j, c)
        lane0, lane1, lane2, lane3 = first.lane, second.lane, third.lane, fourth.lane
        r, sum0, sum1, sum2, sum3 = rows, zero, zero, zero, zero
        for t in range(job.tap_count):
            b = load_like(zero, window, taps[t].window_offset * pitch)
            sum0, sum1 = add_multiple(r[lane0], b, sum0), add_multiple(r[lane1], b, sum1)
            sum2, sum3 = add_multiple(r[lane2], b, sum2), add_multiple(r[lane3], b, sum3)
            r += tap_pitch
        if job.defers_gain:
            sum0, sum1 = sum0 * gains[first.lane], sum1 * gains[second.lane]
            sum2, sum3 = sum2 * gains[third.lane], sum3 * gains[fourth.lane]
        store(first.channels, c, sum0)
        store(second.channels, c, sum1)
        store(third.channels, c, sum2)
        store(fourth.channels, c, sum3)


@inlined
def _routine_for(job: Cells, widths: Widths, channels: int) -> int:
    if channels > 2 * register_lanes(job):
        return widths.triple
    return widths.pair if channels > register_lanes(job) else widths.single


@called
def sums(job: Cells, rows: Reals, count: int) -> None:
    for i in range(job.cell_count):
        for c in range(0, count, lanes(job)):
            call(_routine_for(job, job.sums, count - c), job, job.cells[i], rows, c)


def spread_cell(job: Cells, cell: Cell, rows: Reals, c: int) -> None:
    like = repeated(splat_single(job, 0), REGISTERS)
    window, grouped = job.patch + (cell.window * job.pitch + c), cell.count // 4 * 4
    for j in range(0, grouped, 4):
        first, second, third, fourth = _four_members(cell, j)
        a0, a1 = load_like(like, first.channels, c), load_like(like, second.channels, c)
        a2, a3 = load_like(like, third.channels, c), load_like(like, fourth.channels, c)
        _fetch_next_tiles(job, cell, j, c)
        for t in range(job.tap_count):
            b, r = _at_tap(job, window, t), rows + t * job.tap_pitch
            total = fma(r[second.lane], a1, fma(r[first.lane], a0, load_like(like, b, 0)))
            store(b, 0, fma(r[fourth.lane], a3, fma(r[third.lane], a2, total)))
    for j in range(grouped, cell.count):
        a, r = load_like(like, cell.members[j].channels, c), rows + cell.members[j].lane
        for t in range(job.tap_count):
            b = _at_tap(job, window, t)
            store(b, 0, fma(r[t * job.tap_pitch], a, load_like(like, b, 0)))


@called
def spread(job: Cells, rows: Reals, count: int) -> None:
    """Channel by channel, so that a cell finds most of its window in the first-level cache."""
    fill(job.patch, job.x_spans.size * job.pitch, 0)
    for c in range(0, count, lanes(job)):
        for i in range(job.cell_count):
            call(_routine_for(job, job.spread, count - c), job, job.cells[i], rows, c)


@inlined
def _put_dots(
    row: Reals, four: tuple[Member, Member, Member, Member], dots: tuple[float, ...]
) -> None:
    row[four[0].lane], row[four[1].lane] = dots[0], dots[1]
    row[four[2].lane], row[four[3].lane] = dots[2], dots[3]


@inlined
def _dot_group(job: Cells, cell: Cell, j: int, rows: Reals, count: int) -> None:
    """Here a tile's three registers belong to three taps."""
    window, last = job.patch + cell.window * job.pitch, job.tap_count - 1
    four = _four_members(cell, j)
    a0, a1, a2, a3 = four[0].channels, four[1].channels, four[2].channels, four[3].channels
    fetched, share = 0, 3 * count // job.tap_count + 1
    for t in range(0, job.tap_count, 3):
        while fetched < min(count, (t // 3 + 1) * share):
            _fetch_next_four(cell, j, fetched)
            fetched += line_elements(job)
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


def dots(job: Cells, rows: Reals, count: int) -> None:
    for i in range(job.cell_count):
        cell = job.cells[i]
        for j in range(0, cell.count, 4):
            prefetch_queued(job.prefetches, 1)
            _dot_group(job, cell, j, rows, count)


@inlined
def _dot_run(
    job: Cells, cell: Cell, j: int, size: int, rows: Reals, count: int, zero: Tile
) -> None:
    """`size` members from `j` on fill the lanes, and six taps share each load of them."""
    panel, width, last = job.panel, 2 * register_lanes(job), job.tap_count - 1
    window, coming = job.patch + cell.window * job.pitch, j + size
    transpose(panel, width, cell.members[j].channels, job.step, size, count, False, False)
    for t in range(0, job.tap_count, 6):
        while coming < j + size + min(size, size * (t + 6) // job.tap_count):
            for c in range(0, count, line_elements(job)):
                prefetch(cell.members[coming].channels, c)
            coming += 1
        prefetch_queued(job.prefetches, 1)
        b0, b1 = _at_tap(job, window, t), _at_tap(job, window, min(t + 1, last))
        b2, b3 = _at_tap(job, window, min(t + 2, last)), _at_tap(job, window, min(t + 3, last))
        b4, b5 = _at_tap(job, window, min(t + 4, last)), _at_tap(job, window, min(t + 5, last))
        sum0 = sum1 = sum2 = sum3 = sum4 = sum5 = zero
        for c in range(count):
            a = load_like(zero, panel, c * width)
            sum0, sum1 = add_multiple(b0[c], a, sum0), add_multiple(b1[c], a, sum1)
            sum2 = add_multiple(b2[c], a, sum2)
            sum3, sum4 = add_multiple(b3[c], a, sum3), add_multiple(b4[c], a, sum4)
            sum5 = add_multiple(b5[c], a, sum5)
        is_member = lanes_below(zero, size)
        for tap in range(t, min(t + 6, job.tap_count)):
            row = rows + (tap * job.tap_pitch + cell.members[j].lane)
            store(row, 0, where(is_member, sum0, load_like(zero, row, 0)))
            sum0, sum1, sum2, sum3, sum4 = sum1, sum2, sum3, sum4, sum5


def dots_of_runs(job: Cells, rows: Reals, count: int) -> None:
    """`dots` for wide cells, where no sum has to go across the lanes."""
    zero = repeated(splat_single(job, 0), REGISTERS)
    for i in range(job.cell_count):
        cell, j = job.cells[i], 0
        while j < cell.count:
            size = min(REGISTERS * register_lanes(job), cell.run - j % cell.run)
            _dot_run(job, cell, j, size, rows, count, zero)
            j += size
