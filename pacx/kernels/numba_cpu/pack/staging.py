"""Brings each operand of the block in hand into scratch, and its results back out."""

from __future__ import annotations

from pacx.kernels.numba_cpu.jit import inlined
from pacx.kernels.numba_cpu.job import Image, Job, Spans
from pacx.kernels.numba_cpu.pack.spans import first_pixel, mark
from pacx.kernels.numba_cpu.simd.memory import fill, prefetch
from pacx.kernels.numba_cpu.simd.pointers import Reals, call
from pacx.kernels.numba_cpu.simd.tiles import lanes, line_elements, load, store, where


@inlined
def channel_start(job: Job, image: Image, channel: int) -> int:
    return job.sample * image.n + job.slot * image.slot + channel * image.c


@inlined
def move(job: Job, planes: Reals, spans: Spans, image: Image, first: int, count: int) -> None:
    """Reads an input's channels, writes a result's or adds to a gradient's, if the call has it."""
    call(image.mover, planes, spans, image, channel_start(job, image, first), count)


@inlined
def read_input(job: Job, planes: Reals, spans: Spans, image: Image, first: int, count: int) -> None:
    """`move` for an image that is read at the taps."""
    if image.mover:
        move(job, job.planes.compact if job.stages.expand else planes, spans, image, first, count)
        call(job.stages.expand, job, planes, count)


@inlined
def add_to_input(
    job: Job, planes: Reals, spans: Spans, image: Image, first: int, count: int
) -> None:
    """The same for such an image's gradient."""
    if image.mover:
        call(job.stages.contract, job, planes, count)
        move(job, job.planes.compact if job.stages.expand else planes, spans, image, first, count)


@inlined
def center_spans(job: Job) -> Spans:
    return job.center_spans if job.stages.list_centers else job.output_spans


def fetch(job: Job, tile: int, spans: Spans, image: Image, first: int, count: int) -> None:
    """Asks for this tile's share of a later move, so that the wait overlaps arithmetic."""
    step, line, start = image.x * spans.step, line_elements(job), channel_start(job, image, first)
    if not image.address or count == 0:
        return
    if 0 < step <= 2:
        for c in range(tile * count // job.tile_count, (tile + 1) * count // job.tile_count):
            for i in range(spans.count):
                pixels = first_pixel(image, spans.table[i]) + (start + c * image.c)
                for offset in range(0, spans.table[i].length * step, line):
                    prefetch(pixels, offset)
    elif image.c == 1 and count >= line // 2:
        for i in range(spans.count):
            pixels, length = first_pixel(image, spans.table[i]) + start, spans.table[i].length
            for j in range(tile, length, job.tile_count):
                for offset in range(0, count, line):
                    prefetch(pixels, j * step + offset)


def move_taps(job: Job, rows: Reals, image: Image, first_head: int, heads: int) -> None:
    """Moves the phase's taps of an image shaped like K, if the call has it."""
    if not image.address:
        return
    for t in range(job.tap_count):
        tap = job.taps[t]
        start = channel_start(job, image, first_head)
        start += tap.z * image.tap_z + tap.y * image.tap_y + tap.x * image.tap_x
        call(image.mover, rows + t * job.tap_pitch, job.output_spans, image, start, heads)


def read_block(job: Job) -> None:
    """All that K is made from, but the logits."""
    planes, guides = job.planes, job.guide_channels
    mark(planes.valid, job.output_spans)
    move(job, planes.centers, center_spans(job), job.center, 0, guides)
    if job.holds_inputs:
        return
    if job.mask.address or not job.all_present:
        mark(planes.compact if job.stages.expand else planes.presence, job.x_spans)
        call(job.stages.expand, job, planes.presence, 1)
    read_input(job, planes.mask, job.x_spans, job.mask, 0, 1)
    if job.all_present:
        if job.mask.address:
            for cell in range(0, job.x_cells, lanes(job)):
                inside = load(planes.presence, cell)
                store(planes.mask, cell, where(inside, load(planes.mask, cell), 1))
        fill(planes.presence, job.x_cells, 1)
    read_input(job, planes.guide, job.guide_spans, job.guide, 0, guides)


def drop_masked(job: Job, planes: Reals, count: int) -> None:
    """Zeroes `x` or its gradient under a zero mask."""
    for c in range(count):
        plane = planes + c * job.x_pitch
        for cell in range(0, job.x_cells, lanes(job)):
            store(plane, cell, where(load(job.planes.mask, cell), load(plane, cell), 0))


def write_output_mask(job: Job) -> None:
    spans, image = job.output_spans, job.output_mask
    for i in range(spans.count):
        span = spans.table[i]
        start = job.sample * image.n + span.z * image.z + span.y * image.y + span.x * image.x
        for j in range(span.length):
            image.address[start + j * spans.step * image.x] = job.planes.defined[span.cell + j] != 0
