"""Moves a block between a caller's array, of any strides, and planes in scratch.

A span is a piece of one row: `(cell, z, y, x, length)`. Spans lie inside the array and in order of
their cells, and the movers touch nothing else of a caller's image. Each mover takes `channels`
planes from or to the image at element `start`.
"""

from __future__ import annotations

from pacx.kernels.numba_cpu.jit import device
from pacx.kernels.numba_cpu.job import SPAN_WORDS, Operand, Spans
from pacx.kernels.numba_cpu.simd.memory import (
    Pointer,
    add_row,
    advance,
    fill,
    integers,
    read_row,
    reals,
    transpose_square,
    write_row,
)
from pacx.kernels.numba_cpu.simd.tiles import lanes
from pacx.kernels.numba_cpu.target import TILE_REGISTERS


@device
def clear(plane: Pointer, count: int) -> None:
    fill(plane, count, 0)


@device
def mark(plane: Pointer, spans: Spans) -> None:
    """One on the spans, zero elsewhere."""
    clear(plane, spans.cells)
    for i in range(spans.count):
        span = advance(integers(spans.address), i * SPAN_WORDS)
        fill(advance(plane, span[0]), span[4], 1)


@device
def first_pixel(spans: Spans, image: Operand, i: int) -> tuple[int, int, int]:
    """A span's first cell, its first element in the image, and its length."""
    span = advance(integers(spans.address), i * SPAN_WORDS)
    return span[0], span[1] * image.z + span[2] * image.y + span[3] * image.x, span[4]


def read_rows(planes: Pointer, spans: Spans, image: Operand, start: int, channels: int) -> None:
    step = image.x * spans.step
    for c in range(channels):
        plane, end = advance(planes, c * spans.pitch), 0
        for i in range(spans.count):
            cell, at, length = first_pixel(spans, image, i)
            clear(advance(plane, end), cell - end)
            pixels = advance(reals(planes, image.address), start + c * image.c + at)
            read_row(advance(plane, cell), pixels, step, length)
            end = cell + length
        clear(advance(plane, end), spans.cells - end)


def write_rows(planes: Pointer, spans: Spans, image: Operand, start: int, channels: int) -> None:
    step = image.x * spans.step
    for c in range(channels):
        for i in range(spans.count):
            cell, at, length = first_pixel(spans, image, i)
            pixels = advance(reals(planes, image.address), start + c * image.c + at)
            write_row(advance(planes, c * spans.pitch + cell), pixels, step, length)


def add_rows(planes: Pointer, spans: Spans, image: Operand, start: int, channels: int) -> None:
    step = image.x * spans.step
    for c in range(channels):
        for i in range(spans.count):
            cell, at, length = first_pixel(spans, image, i)
            pixels = advance(reals(planes, image.address), start + c * image.c + at)
            add_row(advance(planes, c * spans.pitch + cell), pixels, step, length)


@device
def transpose(
    to: Pointer, to_pitch: int, source: Pointer, pitch: int, rows: int, columns: int, add: int
) -> None:
    """`to[c, r] (+)= source[r, c]`."""
    width = lanes(to) // TILE_REGISTERS
    for r in range(0, rows, width):
        for c in range(0, columns, width):
            corner, origin = advance(to, c * to_pitch + r), advance(source, r * pitch + c)
            transpose_square(corner, to_pitch, origin, pitch, rows - r, columns - c, add)


def read_pixels(planes: Pointer, spans: Spans, image: Operand, start: int, channels: int) -> None:
    """For an image whose channels are next to each other, like the two below."""
    end = 0
    for i in range(spans.count):
        cell, at, length = first_pixel(spans, image, i)
        for c in range(channels):
            clear(advance(planes, c * spans.pitch + end), cell - end)
        pixels, step = advance(reals(planes, image.address), start + at), image.x * spans.step
        transpose(advance(planes, cell), spans.pitch, pixels, step, length, channels, 0)
        end = cell + length
    for c in range(channels):
        clear(advance(planes, c * spans.pitch + end), spans.cells - end)


@device
def _put_pixels(
    planes: Pointer, spans: Spans, image: Operand, start: int, channels: int, add: int
) -> None:
    for i in range(spans.count):
        cell, at, length = first_pixel(spans, image, i)
        pixels, step = advance(reals(planes, image.address), start + at), image.x * spans.step
        transpose(pixels, step, advance(planes, cell), spans.pitch, channels, length, add)


def write_pixels(planes: Pointer, spans: Spans, image: Operand, start: int, channels: int) -> None:
    _put_pixels(planes, spans, image, start, channels, 0)


def add_pixels(planes: Pointer, spans: Spans, image: Operand, start: int, channels: int) -> None:
    _put_pixels(planes, spans, image, start, channels, 1)
