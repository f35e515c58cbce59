"""Moves pixels of an image to or from `rows`, where each has its channels side by side.

Each mover takes `count` channels of `length` pixels, which lie `step` apart from `pixels` on.
"""

from __future__ import annotations

from pacx.kernels.numba_cpu.jit import inlined
from pacx.kernels.numba_cpu.job import Image, Spans
from pacx.kernels.numba_cpu.pack.spans import transpose
from pacx.kernels.numba_cpu.simd.memory import add_row, fill, read_row, write_row
from pacx.kernels.numba_cpu.simd.pointers import Reals
from pacx.kernels.numba_cpu.simd.tiles import lanes, load, store


def read_channels(
    rows: Reals, pitch: int, image: Image, pixels: Reals, step: int, length: int, count: int
) -> None:
    if step == 1:
        transpose(rows, pitch, pixels, image.c, count, length, False, False)
    elif image.c == 1 and count == lanes(rows):
        for j in range(length):
            store(rows, j * pitch, load(pixels, j * step))
    else:
        for j in range(length):
            read_row(rows + j * pitch, pixels + j * step, image.c, count)


def write_channels(
    rows: Reals, pitch: int, image: Image, pixels: Reals, step: int, length: int, count: int
) -> None:
    if step == 1:
        transpose(pixels, image.c, rows, pitch, length, count, True, False)
    else:
        for j in range(length):
            write_row(rows + j * pitch, pixels + j * step, image.c, count)


def add_channels(
    rows: Reals, pitch: int, image: Image, pixels: Reals, step: int, length: int, count: int
) -> None:
    if step == 1:
        transpose(pixels, image.c, rows, pitch, length, count, True, True)
    else:
        for j in range(length):
            add_row(rows + j * pitch, pixels + j * step, image.c, count)


@inlined
def clear_between(rows: Reals, pitch: int, spans: Spans) -> None:
    """Zeroes the cells that no span covers."""
    end = 0
    for i in range(spans.count + 1):
        start = spans.table[i].cell if i < spans.count else spans.cells
        fill(rows + end * pitch, (start - end) * pitch, 0)
        if i < spans.count:
            end = start + spans.table[i].length
