"""Moves a block between a caller's array, of any strides, and planes in scratch.

A span is a piece of one row: `(cell, z, y, x, length)`. Spans lie inside the array and in order of
their cells, so these are the only accesses to the caller's images, and none is out of bounds.
"""

from __future__ import annotations

from pacx.kernels.numba_cpu.jit import device
from pacx.kernels.numba_cpu.job import SPAN_WORDS, Record
from pacx.kernels.numba_cpu.simd.memory import (
    Pointer,
    add_row,
    advance,
    copy_row,
    fill,
    integers,
    reals,
    transpose_square,
)
from pacx.kernels.numba_cpu.simd.tiles import lanes
from pacx.kernels.numba_cpu.target import TILE_REGISTERS

READ, WRITE, ADD = range(3)


@device
def append_span(spans: Record, cell: int, z: int, y: int, x: int, length: int) -> None:
    span = advance(integers(spans.address), spans.count * SPAN_WORDS)
    span[0], span[1], span[2], span[3], span[4] = cell, z, y, x, length
    spans.count += 1


@device
def clear(plane: Pointer, count: int) -> None:
    fill(plane, count, 0)


@device
def mark(plane: Pointer, spans: Record) -> None:
    """One on the spans, zero elsewhere."""
    clear(plane, spans.cells)
    table = integers(spans.address)
    for i in range(0, spans.count * SPAN_WORDS, SPAN_WORDS):
        fill(advance(plane, table[i]), table[i + 4], 1)


@device
def transpose(
    to: Pointer, to_pitch: int, source: Pointer, pitch: int, rows: int, columns: int, add: bool
) -> None:
    """`to[c, r] (+)= source[r, c]`."""
    width = lanes(to) // TILE_REGISTERS
    for r in range(0, rows, width):
        for c in range(0, columns, width):
            corner, origin = advance(to, c * to_pitch + r), advance(source, r * pitch + c)
            transpose_square(corner, to_pitch, origin, pitch, rows - r, columns - c, add)


@device
def _move_row(row: Pointer, pixels: Pointer, step: int, length: int, mode: int) -> None:
    if step == 1 and mode == ADD:
        add_row(pixels, row, length)
    elif step == 1:
        copy_row(row if mode == READ else pixels, pixels if mode == READ else row, length)
    elif mode == READ:
        for j in range(length):
            row[j] = pixels[j * step]
    elif mode == WRITE:
        for j in range(length):
            pixels[j * step] = row[j]
    else:
        for j in range(length):
            pixels[j * step] += row[j]


@device
def move(
    planes: Pointer, spans: Record, image: Record, start: int, channels: int, mode: int
) -> None:
    """Moves `channels` planes from or to the image, at element `start`. READ zeroes the gaps."""
    table, words, pitch = integers(spans.address), spans.count * SPAN_WORDS, spans.pitch
    first, step = advance(reals(planes, image.address), start), image.x * spans.step
    channels_last = image.c == 1 and channels > 3 and step != 1
    for channel in range(channels):
        plane, pixels, end = advance(planes, channel * pitch), advance(first, channel * image.c), 0
        for i in range(0, words, SPAN_WORDS):
            cell, length = table[i], table[i + 4]
            if mode == READ:
                fill(advance(plane, end), cell - end, 0)
                end = cell + length
            if not channels_last:
                at = table[i + 1] * image.z + table[i + 2] * image.y + table[i + 3] * image.x
                _move_row(advance(plane, cell), advance(pixels, at), step, length, mode)
        if mode == READ:
            clear(advance(plane, end), spans.cells - end)
    if channels_last:
        for i in range(0, words, SPAN_WORDS):
            at = table[i + 1] * image.z + table[i + 2] * image.y + table[i + 3] * image.x
            rows, pixels, length = advance(planes, table[i]), advance(first, at), table[i + 4]
            if mode == READ:
                transpose(rows, pitch, pixels, step, length, channels, mode == ADD)
            else:
                transpose(pixels, step, rows, pitch, channels, length, mode == ADD)
