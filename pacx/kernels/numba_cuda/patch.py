# mypy: allow-untyped-decorators, no-warn-return-any
"""Tiles and their patches in shared memory, for float32 windows with no stride and no dilation.

A block owns a tile of 32 columns in one layer. A thread owns some rows of one column, so what it
reads from the patch serves several outputs. A window is taken in pieces of one layer and at most
9 x 9 taps. Each piece has a patch of its own, so no window is too large.
"""

from __future__ import annotations

from math import prod
from typing import Any, NamedTuple

import numpy as np

from pacx.kernels.numba_cuda import views
from pacx.kernels.numba_cuda.builder import THREADS, WARP, Builder
from pacx.kernels.numba_cuda.compiler import cuda, device
from pacx.kernels.numba_cuda.indices import Point, plus, split, split_point, times, unsigned
from pacx.kernels.numba_cuda.windows import Windows

ROWS = 4  # of a thread
TILE_ROWS = ROWS * THREADS // WARP
LONGEST_SIDE = 9  # of a piece
SHARED_FLOATS = 48 * 1024 // 4  # what a kernel may declare


class Tiling(NamedTuple):
    tile: Point  # its size
    tiles: Point  # how many cover an item
    piece: Point  # its size
    pieces: Point  # how many cover the window
    piece_count: int
    window: Point
    first_tap: Point  # how far from an output its tap 0 lies


def suits(b: Builder, w: Windows) -> bool:
    is_dense = all(a.stride == a.up == 1 and 1 in (abs(a.dilation), a.window) for a in w.axes)
    is_allowed = b.schedule.uses_patches and b.real is np.float32
    return is_allowed and views.is_linear(w) and is_dense and w.axes[1].window > 1


def piece_of(w: Windows, longest: int = LONGEST_SIDE) -> tuple[int, int]:
    """The rows and columns of the fewest equal pieces. The last may reach beyond the window."""
    rows, columns = (-(-a.window // -(-a.window // longest)) for a in w.axes[1:])
    return rows, columns


def is_cut(w: Windows, piece: tuple[int, int]) -> bool:
    """Whether the last piece has fewer rows."""
    return w.axes[1].window % piece[0] > 0


def patch_shape(piece: tuple[int, int], tile_rows: int = TILE_ROWS) -> tuple[int, int]:
    return tile_rows + piece[0] - 1, WARP + piece[1] - 1


def tiling(w: Windows, piece: tuple[int, int], tile_rows: int = TILE_ROWS) -> Tiling:
    def cover(sizes: Point, part: Point) -> Point:
        return tuple([-(-size // step) for size, step in zip(sizes, part, strict=True)])

    tile, window = (1, tile_rows, WARP), tuple([axis.window for axis in w.axes])
    pieces, first_tap = cover(window, (1, *piece)), tuple([-axis.pad for axis in w.axes])
    tiles = cover(w.owned.size, tile)
    return Tiling(tile, tiles, (1, *piece), pieces, prod(pieces), window, first_tap)


@device
def tile_of(w: Windows, tiling: Tiling, block: int) -> tuple[int, Point]:
    """The batch item, and the tile's corner. Spare blocks get an item beyond the batch."""
    n, tile = split_point(block, tiling.tiles)
    return n, plus(w.owned.start, times(tile, tiling.tile))


@device
def piece_at(tiling: Tiling, number: int, corner: Point) -> tuple[Point, Point, Any, Any]:
    """A piece's first tap, the corner of its patch for a tile, and its rows and columns."""
    t = times(tiling.piece, split_point(number, tiling.pieces)[1])
    rows = min(tiling.piece[1], tiling.window[1] - t[1])
    columns = min(tiling.piece[2], tiling.window[2] - t[2])
    return t, plus(plus(corner, tiling.first_tap), t), np.int32(rows), np.int32(columns)


@device
def in_tile() -> tuple[int, int]:
    """This thread's first row and its column. The masks show Numba that they are not negative."""
    return (cuda.threadIdx.x >> 5 & 31) * ROWS, cuda.threadIdx.x & 31


@device
def in_patch(element: int, columns: int, corner: Point) -> tuple[Any, Any, Point]:
    """The row and column of a patch's element, and its position in the picture."""
    row, column = split(element, np.int32(columns))
    return unsigned(row), unsigned(column), plus(corner, (0, row, column))


@device
def for_each_row(body: Any, rows: int, arguments: tuple[Any, ...]) -> None:
    """`body(row, arguments)` for each row of a piece. Numba has no pragma that unrolls a loop, and
    only unrolled do the rows share what they read."""
    row = np.int64(0)
    body(row, arguments)
    if rows > 1:
        body(row + 1, arguments)
        if rows > 2:
            body(row + 2, arguments)
            if rows > 3:
                body(row + 3, arguments)
                if rows > 4:
                    body(row + 4, arguments)
                    if rows > 5:
                        body(row + 5, arguments)
                        if rows > 6:
                            body(row + 6, arguments)
                            if rows > 7:
                                body(row + 7, arguments)
                                if rows > 8:
                                    body(row + 8, arguments)
