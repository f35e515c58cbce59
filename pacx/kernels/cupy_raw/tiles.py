"""Chooses the tile, the chunk of taps and the patch of `cuda/tile.cuh`.

The choice follows the window, the channels and the dtype. It never follows the picture's size,
so that a new size compiles nothing.
"""

from __future__ import annotations

from math import gcd, prod
from typing import NamedTuple

from pacx.geometry import Axis
from pacx.kernels.cupy_raw.bands import Cover, Map, phase_taps, tap_hop
from pacx.kernels.cupy_raw.plan import ITEM_BYTES, THREADS, Constants, Triple, ceil_div

THREAD_GRIDS = {1: (1, 1, 128), 2: (1, 4, 32), 3: (2, 2, 32)}  # by rank; a warp lies along x
TAP_BYTES = 512  # of a thread's registers, for its taps
ROWS_TAP_BYTES = 400  # the same with several rows, each of which needs other registers too
MAX_CELLS = 2048
MAX_PLANES = 8
SHARED_BYTES = 32 * 1024  # two blocks then fit on the smallest multiprocessor


class Span(NamedTuple):
    """The patch along one axis."""

    cells: int
    pitch: int  # the distance between the sources of adjacent cells
    position_cells: int  # from one position of the tile to the next
    tap_cells: int


class Tiling(NamedTuple):
    constants: Constants
    cover: Cover
    shared_bytes: int
    one_chunk: bool
    planes: int

    @property
    def tiles(self) -> int:
        """How many blocks a head takes."""
        return self.cover.phases * self.cover.tiles


def choose(mapping: Map, channels: int, dtype: str, masked: bool) -> Tiling:
    item = ITEM_BYTES[dtype]
    # Rows a dilation apart read the same sources. Along x, adjacent loads matter more.
    spacing = tuple(
        axis.dilation if a < 2 and axis.stride == axis.up == 1 and axis.window > 1 else axis.up
        for a, axis in enumerate(mapping.axes)
    )

    def spans(tile: Triple, chunk: Triple) -> list[Span]:
        return list(map(_span, mapping.axes, spacing, tile, chunk))

    def cells(tile: Triple, chunk: Triple) -> int:
        return prod(span.cells for span in spans(tile, chunk))

    z, y, x = THREAD_GRIDS[mapping.rank]
    chunk = taps = tuple(map(phase_taps, mapping.axes))
    rows = 1 if mapping.rank == 1 else 4
    while rows > 1 and (
        rows * prod(taps) * item > ROWS_TAP_BYTES or cells((z, y * rows, x), taps) > MAX_CELLS
    ):
        rows //= 2
    tile = (z, y * rows, x)

    while prod(chunk) * item > TAP_BYTES:
        chunk = _shrunk(chunk, taps, next(a for a in range(3) if chunk[a] > 1))
    while cells(tile, chunk) > MAX_CELLS:
        cost = [s.cells / t for s, t in zip(spans(tile, chunk), tile, strict=True)]
        chunk = _shrunk(chunk, taps, cost.index(max(cost)))

    patch, pitch, position_cells, tap_cells = zip(*spans(tile, chunk), strict=True)
    plane_bytes = (prod(patch) + (1 if chunk == taps else 2) * rows * THREADS) * item
    mask_bytes = masked * prod(patch) * item
    most = min(max((SHARED_BYTES - mask_bytes) // plane_bytes, 1), MAX_PLANES)
    planes = ceil_div(channels, ceil_div(channels, most))
    constants = {
        **mapping.constants(),
        "TILE": tile,
        "ROWS": rows,
        "SPACING": spacing,
        "CHUNK": chunk,
        "CHUNKS": tuple(map(ceil_div, taps, chunk)),
        "PATCH": patch,
        "PITCH": pitch,
        "POSITION_CELLS": position_cells,
        "TAP_CELLS": tap_cells,
        "PLANES": planes,
        "MASKED": masked,
    }
    shared_bytes = planes * plane_bytes + mask_bytes
    return Tiling(constants, mapping.cover(spacing, tile), shared_bytes, chunk == taps, planes)


def _span(axis: Axis, spacing: int, tile: int, chunk: int) -> Span:
    by_position = spacing * axis.stride // axis.up if tile > 1 else 0
    by_tap = tap_hop(axis) if chunk > 1 else 0
    pitch = gcd(by_position, by_tap) or 1
    cells = ((tile - 1) * by_position + (chunk - 1) * by_tap) // pitch + 1
    return Span(cells, pitch, by_position // pitch, by_tap // pitch)


def _shrunk(chunk: Triple, taps: Triple, axis: int) -> Triple:
    """The next smaller chunk that cuts the axis's taps into nearly equal pieces."""
    size = ceil_div(taps[axis], ceil_div(taps[axis], chunk[axis] - 1))
    return (*chunk[:axis], size, *chunk[axis + 1 :])
