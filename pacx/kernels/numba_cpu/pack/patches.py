"""For ops/pool_cells.py: a block's cells, and one head's channels side by side for each pixel.

Channels are padded with zeros to whole registers.
"""

from __future__ import annotations

from pacx.kernels.numba_cpu.jit import called, inlined
from pacx.kernels.numba_cpu.job import Image
from pacx.kernels.numba_cpu.ops.adapt import Adapting
from pacx.kernels.numba_cpu.pack.cells import cell_end
from pacx.kernels.numba_cpu.pack.channels import clear_between
from pacx.kernels.numba_cpu.pack.moves import channel_start
from pacx.kernels.numba_cpu.pack.spans import span_start
from pacx.kernels.numba_cpu.simd.memory import fill
from pacx.kernels.numba_cpu.simd.pointers import Call, Pointer, Reals, call
from pacx.kernels.numba_cpu.simd.records import Record
from pacx.kernels.numba_cpu.simd.tiles import register_lanes, splat_single, store


class Member(Record):
    """An output of a cell."""

    lane: int
    z: int  # in the block
    y: int
    x: int
    channels: Reals  # where its channels lie side by side, in the image in hand


class Cell(Record):
    """The outputs that share a window."""

    window: int  # its first pixel, in the patch
    members: Pointer[Member]
    count: int
    run: int  # members in a row, whose lanes and channels are evenly spaced


class Widths(Record):
    """A routine for one register of channels, for two and for three."""

    single: Call
    pair: Call
    triple: Call


class Cells(Adapting):
    cells: Pointer[Cell]
    cell_count: int
    members: Pointer[Member]
    member_count: int
    patch: Reals  # a head's channels for each input pixel that the block reads
    staged: Reals  # and for each output, where the image itself does not have them side by side
    pitch: int  # between pixels in both
    step: int  # between the channels of a run's members, in the image in hand

    scores_by_products: int  # the guide and the center go through the patch, not planes
    scores: Image  # only its planes: rows of dot products, shaped like K
    gains: Reals  # one over each output's divisor
    panel: Reals  # a run's members in the lanes

    sums: Widths  # the products of ops/cell_products.py
    spread: Widths
    dots: Call


@called
def list_cells(job: Cells) -> None:
    z, y, x = job.axis_z, job.axis_y, job.axis_x
    job.cell_count = job.member_count = low_z = 0
    while low_z < z.extent:
        low_y, high_z = 0, cell_end(z, low_z)
        while low_y < y.extent:
            low_x, high_y = 0, cell_end(y, low_y)
            row = z.windows.starts[low_z] * y.length + y.windows.starts[low_y]
            while low_x < x.extent:
                cell, high_x = job.cells[job.cell_count], cell_end(x, low_x)
                cell.window = row * x.length + x.windows.starts[low_x]
                cell.members = job.members + job.member_count
                cell.run = high_x - low_x
                cell.count = (high_z - low_z) * (high_y - low_y) * cell.run
                for i in range(low_z, high_z):
                    for j in range(low_y, high_y):
                        lane = job.output_spans.table[i * y.extent + j].offset
                        for k in range(low_x, high_x):
                            member = job.members[job.member_count]
                            member.lane, member.z, member.y, member.x = lane + k, i, j, k
                            job.member_count += 1
                job.cell_count, low_x = job.cell_count + 1, high_x
            low_y = high_y
        low_z = high_z


@called
def _move_spans(job: Cells, image: Image, rows: Reals, first: int, count: int) -> None:
    spans, pitch = image.spans[0], job.pitch
    for i in range(spans.count):
        span = spans.table[i]
        start = channel_start(job, image, first) + span_start(image, span)
        call(image.move_span, image, rows + span.offset * pitch, pitch, start, span.length, count)


@called
def _read_spans(job: Cells, image: Image, rows: Reals, first: int, count: int) -> None:
    spare = count % register_lanes(job)
    if spare:
        for i in range(image.spans[0].size):
            store(rows, i * job.pitch + count - spare, splat_single(job, 0))
    _move_spans(job, image, rows, first, count)


@called
def _drop_masked(job: Cells) -> None:
    mask, compact = job.mask, job.expansion.compact
    if mask.address:
        call(mask.move_plainly, job, mask, compact, channel_start(job, mask, 0), 1)
        for i in range(job.x_spans.size):
            if compact[i] == 0:
                fill(job.patch + i * job.pitch, job.pitch, 0)


@called
def read_patch(job: Cells, image: Image, first: int, count: int) -> None:
    """Reads `x` or the guide, with zeros outside it and under a zero mask."""
    clear_between(job.patch, job.pitch, job.x_spans)
    _read_spans(job, image, job.patch, first, count)
    _drop_masked(job)


@inlined
def add_patch(job: Cells, gradient: Image, first: int, count: int) -> None:
    _drop_masked(job)
    _move_spans(job, gradient, job.patch, first, count)


@called
def open_pixels(job: Cells, image: Image, first: int, count: int, reads: int) -> None:
    """Points each member at its channels of an image of the output's size, or at a copy.

    An image that has no mover is used where it lies.
    """
    if image.move_span:
        job.step = job.pitch
        for i in range(job.member_count):
            job.members[i].channels = job.staged + job.members[i].lane * job.pitch
        if reads:
            _read_spans(job, image, job.staged, first, count)
        return
    job.step, start = image.x, channel_start(job, image, first)
    corner = image.address + (start + span_start(image, job.output_spans.table[0]))
    for i in range(job.member_count):
        member = job.members[i]
        member.channels = corner + (member.z * image.z + member.y * image.y + member.x * image.x)


@inlined
def close_pixels(job: Cells, image: Image, first: int, count: int) -> None:
    """Writes the copy, if the members wrote to one."""
    if image.move_span:
        _move_spans(job, image, job.staged, first, count)
