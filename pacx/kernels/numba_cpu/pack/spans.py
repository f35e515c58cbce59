"""Moves a block between a caller's image, of any strides, and planes in scratch.

Each mover takes `channels` planes from or to the image at element `start`, and touches only the
pixels of its spans. Reading zeroes the cells between spans.
"""

from __future__ import annotations

from pacx.kernels.numba_cpu.jit import inlined
from pacx.kernels.numba_cpu.job import Image, Span, Spans
from pacx.kernels.numba_cpu.simd.memory import (
    add_row,
    fill,
    put_alternate,
    read_row,
    transpose_corner,
    transpose_square,
    write_row,
)
from pacx.kernels.numba_cpu.simd.pointers import Reals
from pacx.kernels.numba_cpu.simd.tiles import (
    lane_sum,
    lanes,
    load,
    register_lanes,
    splat,
    splat_single,
    store,
)


@inlined
def append_span(spans: Spans, cell: int, z: int, y: int, x: int, length: int) -> None:
    span = spans.table[spans.count]
    span.cell, span.z, span.y, span.x, span.length = cell, z, y, x, length
    spans.count += 1


@inlined
def first_pixel(image: Image, span: Span) -> Reals:
    return image.address + (span.z * image.z + span.y * image.y + span.x * image.x)


@inlined
def clear_ahead(plane: Reals, first: int, end: int) -> None:
    """Zeroes `plane[first:end]` in whole registers. A plane has room for that after its cells."""
    while first < end:
        store(plane, first, splat_single(plane, 0))
        first += register_lanes(plane)


@inlined
def mark(plane: Reals, spans: Spans) -> None:
    """One on the spans, zero elsewhere."""
    clear_ahead(plane, 0, spans.cells)
    for i in range(spans.count):
        fill(plane + spans.table[i].cell, spans.table[i].length, 1)


def read_rows(planes: Reals, spans: Spans, image: Image, start: int, channels: int) -> None:
    for c in range(channels):
        plane, end = planes + c * spans.pitch, 0
        for i in range(spans.count):
            span = spans.table[i]
            clear_ahead(plane, end, span.cell)
            pixels = first_pixel(image, span) + (start + c * image.c)
            read_row(plane + span.cell, pixels, image.x * spans.step, span.length)
            end = span.cell + span.length
        clear_ahead(plane, end, spans.cells)


@inlined
def _put_rows(planes: Reals, spans: Spans, image: Image, start: int, count: int, add: bool) -> None:
    step, width = image.x * spans.step, register_lanes(planes)
    for c in range(count):
        for i in range(spans.count):
            span, done = spans.table[i], 0
            row = planes + (c * spans.pitch + span.cell)
            pixels = first_pixel(image, span) + (start + c * image.c)
            # The pixels between those of a span belong to the same block.
            while image.x == 1 and spans.step == 2 and done + width < span.length:
                put_alternate(row + done, pixels + 2 * done, add)
                done += width
            if add:
                add_row(row + done, pixels + done * step, step, span.length - done)
            else:
                write_row(row + done, pixels + done * step, step, span.length - done)


def write_rows(planes: Reals, spans: Spans, image: Image, start: int, channels: int) -> None:
    _put_rows(planes, spans, image, start, channels, False)


def add_rows(planes: Reals, spans: Spans, image: Image, start: int, channels: int) -> None:
    _put_rows(planes, spans, image, start, channels, True)


def add_totals(planes: Reals, spans: Spans, image: Image, start: int, channels: int) -> None:
    """For an image whose one pixel serves all outputs. Lanes with no output must be zero."""
    for c in range(channels):
        total = splat(planes, 0)
        for lane in range(0, spans.cells, lanes(planes)):
            total += load(planes, c * spans.pitch + lane)
        image.address[start + c * image.c] += lane_sum(total)


@inlined
def transpose(
    to: Reals,
    to_pitch: int,
    source: Reals,
    pitch: int,
    rows: int,
    columns: int,
    writes_image: bool,
    add: bool,
) -> None:
    """`to[c, r] (+)= source[r, c]`. Where it can, a last square overlaps the one before it.

    It goes along the rows of whichever side is the caller's image: that one's pitch is often a
    power of two, and a cache keeps only a few lines that lie so far apart.
    """
    width = register_lanes(to)
    overlaps = not add and min(rows, columns) >= width
    outer, inner = (columns, rows) if writes_image else (rows, columns)
    for i in range(0, outer, width):
        for j in range(0, inner, width):
            r, c = (j, i) if writes_image else (i, j)
            if overlaps:
                r, c = min(r, rows - width), min(c, columns - width)
            corner, origin = to + (c * to_pitch + r), source + (r * pitch + c)
            if r + width <= rows and c + width <= columns:
                transpose_square(corner, to_pitch, origin, pitch, add)
            else:
                transpose_corner(corner, to_pitch, origin, pitch, rows - r, columns - c, add)


def read_pixels(planes: Reals, spans: Spans, image: Image, start: int, channels: int) -> None:
    """For an image whose channels are next to each other, like the two below."""
    end, step = 0, image.x * spans.step
    for i in range(spans.count):
        span = spans.table[i]
        for c in range(channels):
            clear_ahead(planes + c * spans.pitch, end, span.cell)
        pixels = first_pixel(image, span) + start
        transpose(
            planes + span.cell, spans.pitch, pixels, step, span.length, channels, False, False
        )
        end = span.cell + span.length
    for c in range(channels):
        clear_ahead(planes + c * spans.pitch, end, spans.cells)


def write_pixels(planes: Reals, spans: Spans, image: Image, start: int, channels: int) -> None:
    for i in range(spans.count):
        span, step = spans.table[i], image.x * spans.step
        pixels = first_pixel(image, span) + start
        transpose(pixels, step, planes + span.cell, spans.pitch, channels, span.length, True, False)


def add_pixels(planes: Reals, spans: Spans, image: Image, start: int, channels: int) -> None:
    for i in range(spans.count):
        span, step = spans.table[i], image.x * spans.step
        pixels = first_pixel(image, span) + start
        transpose(pixels, step, planes + span.cell, spans.pitch, channels, span.length, True, True)
