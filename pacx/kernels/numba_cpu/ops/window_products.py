"""The three products of a pass of outputs with their windows, on channels-last pictures.

    dots     planes[t, q]      = sum(c) own[q, c] * read[i(q, t), c]
    weigh    own[q, c]         = sum(t) planes[t, q] * read[i(q, t), c]
    spread   read[i(q, t), c] += planes[t, q] * own[q, c]

A pass is up to `PLANE` outputs of one row and one head. Its windows cover the same lines of the
input. Each product holds a column of those lines in registers while it visits every output whose
window has that column. So an input is loaded once in a pass, and each load serves several
multiply-adds. The host lists the visits, so a border, a stride or a dilation costs nothing here.

In scratch, the tap of window column `w` and line `l` has plane `w * padded_lines + l`.
"""

from __future__ import annotations

from pacx.kernels.numba_cpu.jit import called, inlined
from pacx.kernels.numba_cpu.simd.columns import (
    PLANE,
    Line,
    Visit,
    add_weighted_sums,
    fold,
    load_column,
    multiply,
    plus_multiples,
    put_dots,
    store_column,
)
from pacx.kernels.numba_cpu.simd.integers import min
from pacx.kernels.numba_cpu.simd.memory import clear_registers, transpose_whole, write_row
from pacx.kernels.numba_cpu.simd.pointers import (
    Integers,
    Pointer,
    Reals,
    Stored,
    address_of,
    reals_at,
)
from pacx.kernels.numba_cpu.simd.prefetching import prefetch, prefetch_near
from pacx.kernels.numba_cpu.simd.records import Record
from pacx.kernels.numba_cpu.simd.stacks import repeated
from pacx.kernels.numba_cpu.simd.tiles import line_elements, register_lanes, splat_single

OUTPUTS_AHEAD = 8  # how early an output's own pixel is brought into the first-level cache
LINES = CHANNELS = 1  # of a column in registers; the plan specialises each product
VISITS = LAST_VISITS = 1  # that `weigh` makes at once, and what that leaves of a window's columns
SPLITS = False  # whether a head has more channels than that
SKIPS = False  # whether a pass may ask that a weight of zero times any value be zero


class Picture(Record):
    """Strides in elements. Its address is null if the call has none."""

    address: Stored
    item: int
    head: int
    z: int
    y: int
    x: int
    channels: int  # of a head
    taps: Integers  # of K and the like: where each tap lies


class Pass(Record):
    z: int  # its first output
    y: int
    x: int
    count: int
    input_z: int  # the first tap of that output, which may be absent
    input_y: int
    input_x: int
    first_column: int
    end_column: int
    first_absent: int  # the visits whose column is outside the input
    end_absent: int


class Column(Record):
    x: int  # from the pass's `input_x`
    first_visit: int
    end_visit: int


class LineOffset(Record):
    z: int
    y: int


class TapsAhead(Record):
    """A pass's planes in K or the like. They are too many streams for a core to foresee."""

    address: Reals
    offsets: Integers
    count: int  # that are still to be prefetched
    pace: int  # with each column


class Windows(Record):
    # In scratch:
    rows: Reals  # the transpose of the planes
    sums: Reals  # of each output's channels
    zeros: Reals  # a pixel that stands for those of an absent line
    discarded: Reals  # the same to add to
    lines: Pointer[Line]
    # Tables:
    columns: Pointer[Column]
    visits: Pointer[Visit]
    line_offsets: Pointer[LineOffset]
    line_count: int
    padded_lines: int  # whole columns of every product
    plane_count: int
    row_pitch: int
    sum_pitch: int
    depth: int  # of the input
    height: int
    rows_ahead: int  # how far below this pass the next one lies, in the output
    lines_ahead: int  # and in the input
    # The pass in hand:
    item: int
    head: int
    skips: int
    now: Pass
    taps_ahead: TapsAhead


@inlined
def first_output(job: Windows, picture: Picture) -> int:
    now, start = job.now, job.item * picture.item + job.head * picture.head
    return start + now.z * picture.z + now.y * picture.y + now.x * picture.x


@called
def _locate_lines(
    job: Windows, read: Picture, address: int, itemsize: int, spare: Reals, planes: Reals
) -> None:
    """Fills `lines`. An absent line is the spare pixel, and has zeros in the planes."""
    now = job.now
    start = job.item * read.item + job.head * read.head + now.input_x * read.x
    for i in range(job.padded_lines):
        line, offset = job.lines[i], job.line_offsets[i]
        z, y = now.input_z + offset.z, now.input_y + offset.y
        if (z | y | (job.depth - 1 - z) | (job.height - 1 - y)) >= 0:
            line.address = address + (start + z * read.z + y * read.y) * itemsize
            line.step = read.x * itemsize
        else:
            line.address, line.step = address_of(spare), 0
            for plane in range(i, job.plane_count, job.padded_lines):
                clear_registers(planes + plane * PLANE, 0, PLANE)


@inlined
def _open_pass(
    job: Windows, own: Picture, read: Picture, inputs: Stored, spare: Reals, planes: Reals
) -> tuple[Stored, tuple[Stored, Stored, int]]:
    """Gives the first output's channels, and the places that `_open_column` prefetches from."""
    address, now, last = address_of(inputs), job.now, job.line_offsets[job.line_count - 1]
    _locate_lines(job, read, address, address_of(inputs + 1) - address, spare, planes)
    z, y = now.input_z + last.z, now.input_y + last.y + job.lines_ahead
    line = job.item * read.item + job.head * read.head + z * read.z + y * read.y
    pixels = own.address + first_output(job, own)
    following = pixels + (OUTPUTS_AHEAD - now.first_column) * own.x
    below = job.rows_ahead * own.y - OUTPUTS_AHEAD * own.x
    return pixels, (inputs + (line + now.input_x * read.x), following, below)


@inlined
def _open_column(
    job: Windows,
    i: int,
    own: Picture,
    read: Picture,
    ahead: tuple[Stored, Stored, int],
    channels: int,
) -> Column:
    """It prefetches an input and an output of the next pass, an output of this one, and taps."""
    column, taps, c = job.columns[i], job.taps_ahead, 0
    pixel, output = ahead[0] + column.x * read.x, ahead[1] + i * own.x
    while c < channels:
        prefetch(pixel, c)
        prefetch(output, ahead[2] + c)
        prefetch_near(output, c)
        c += line_elements(job)
    for _ in range(min(taps.pace, taps.count)):
        taps.count -= 1
        plane, q = taps.address + taps.offsets[taps.count], 0
        while q < PLANE:
            prefetch(plane, q)
            q += line_elements(plane)
    return column


def dots(job: Windows, planes: Reals, own: Picture, read: Picture) -> None:
    """The dot products of a column come out side by side, so they go through the rows."""
    inputs, channels = read.address, read.channels if SPLITS else CHANNELS
    pixels, ahead = _open_pass(job, own, read, inputs, job.zeros, planes)
    step, rows, visits = own.x, job.rows, job.visits
    # A pipeline: the last visit's products, the folded ones of the visit before, and their places.
    products, products_to, products_add = (
        repeated(splat_single(job, 0), LINES),
        job.discarded,
        False,
    )
    folded, folded_to, folded_add = fold(products), job.discarded, False
    for i in range(job.now.first_column, job.now.end_column):
        column = _open_column(job, i, own, read, ahead, channels)
        for line in range(0, job.line_count, LINES):
            for c in range(0, channels, CHANNELS):
                held = load_column(inputs, job.lines + line, column.x, c, LINES, CHANNELS)
                for v in range(column.first_visit, column.end_visit):
                    put_dots(folded_to, folded, folded_add)
                    folded, folded_to, folded_add = fold(products), products_to, products_add
                    products = multiply(held, pixels + (visits[v].output * step + c))
                    products_to, products_add = rows + (visits[v].row + line), c > 0
    put_dots(folded_to, folded, folded_add)
    put_dots(products_to, fold(products), products_add)
    _to_planes(job, planes)


@called
def _to_planes(job: Windows, planes: Reals) -> None:
    """With zeros at the absent taps."""
    now, width, pitch = job.now, register_lanes(job), job.row_pitch
    for q in range(0, now.count, width):
        for t in range(0, job.plane_count, width):
            transpose_whole(planes + (t * PLANE + q), PLANE, job.rows + (q * pitch + t), pitch, 0)
    for i in range(job.padded_lines):
        if job.lines[i].address == address_of(job.zeros):
            for plane in range(i, job.plane_count, job.padded_lines):
                clear_registers(planes + plane * PLANE, 0, PLANE)
        else:
            for v in range(now.first_absent, now.end_absent):
                planes[job.visits[v].plane + i * PLANE] = 0


def weigh(job: Windows, planes: Reals, own: Picture, read: Picture) -> None:
    inputs, channels = read.address, read.channels if SPLITS else CHANNELS
    pixels, ahead = _open_pass(job, own, read, inputs, job.zeros, planes)
    sums, pitch, visits = job.sums, job.sum_pitch, job.visits
    clear_registers(sums, 0, job.now.count * pitch)
    for i in range(job.now.first_column, job.now.end_column):
        column = _open_column(job, i, own, read, ahead, channels)
        for line in range(0, job.line_count, LINES):
            weights = planes + line * PLANE
            for c in range(0, channels, CHANNELS):
                held = load_column(inputs, job.lines + line, column.x, c, LINES, CHANNELS)
                v, end = column.first_visit, column.end_visit
                while SKIPS and job.skips and v < end:
                    add_weighted_sums(sums + c, held, weights, visits + v, 1, True)
                    v += 1
                while VISITS > 1 and v + VISITS <= end:
                    add_weighted_sums(sums + c, held, weights, visits + v, VISITS, False)
                    v += VISITS
                if LAST_VISITS > 1 and v + LAST_VISITS <= end:
                    add_weighted_sums(sums + c, held, weights, visits + v, LAST_VISITS, False)
                    v += LAST_VISITS
                while v < end:
                    add_weighted_sums(sums + c, held, weights, visits + v, 1, False)
                    v += 1
    for q in range(job.now.count):
        write_row(sums + q * pitch, pixels + q * own.x, 1, channels)


def spread(job: Windows, planes: Reals, own: Picture, read: Picture) -> None:
    """`read` is of the working dtype."""
    inputs, channels = reals_at(read.address), read.channels if SPLITS else CHANNELS
    pixels, ahead = _open_pass(job, own, read, inputs, job.discarded, planes)
    step, visits = own.x, job.visits
    for i in range(job.now.first_column, job.now.end_column):
        column = _open_column(job, i, own, read, ahead, channels)
        for line in range(0, job.line_count, LINES):
            weights = planes + line * PLANE
            for c in range(0, channels, CHANNELS):
                held = load_column(inputs, job.lines + line, column.x, c, LINES, CHANNELS)
                if SKIPS and job.skips:
                    for v in range(column.first_visit, column.end_visit):
                        pixel = pixels + (visits[v].output * step + c)
                        held = plus_multiples(held, pixel, weights + visits[v].plane, True)
                else:
                    for v in range(column.first_visit, column.end_visit):
                        pixel = pixels + (visits[v].output * step + c)
                        held = plus_multiples(held, pixel, weights + visits[v].plane, False)
                store_column(inputs, job.lines + line, column.x, c, held)
