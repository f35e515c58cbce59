"""The tiles and borders of `picture_tile.cuh`, and the sizes of `picture_patch.cuh`."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import NamedTuple

from pacx.kernels.contract import Layout
from pacx.kernels.cupy_raw.common.cells import window_constants
from pacx.kernels.cupy_raw.common.pictures import CHANNELS_LAST, LONGEST_AXIS, WIDE, rounded_up
from pacx.kernels.cupy_raw.plan.arguments import NamedLayout
from pacx.kernels.cupy_raw.plan.builder import Builder
from pacx.kernels.cupy_raw.plan.schedule import (
    ITEM_BYTES,
    RESERVED_BYTES,
    VECTOR_BYTES,
    WARP,
    Triple,
    ceil_div,
)
from pacx.kernels.cupy_raw.plan.variant import Needs, needs_float32
from pacx.kernels.cupy_raw.support.plan import fold
from pacx.spec.geometry import Border, Geometry, Shape

INTERLEAVED = CHANNELS_LAST | WIDE  # the access whose patches have a vector of channels in a plane
ROW_ALIGNMENT = 8  # elements, so that a row of any dtype starts at a multiple of 16 bytes
OLDEST_CAPABILITY = 75
LARGEST_DILATION = 2**16
RESIDENT_THREADS = 256  # that a multiprocessor should have


def needs(builder: Builder, largest_window: int) -> Needs:
    geometry, axes = builder.problem.geometry, builder.problem.geometry.axes
    yield from needs_float32(builder, OLDEST_CAPABILITY)
    yield builder.rank == 2, "two spatial axes"
    yield max(geometry.window) <= largest_window, f"a window of at most {largest_window}"
    yield max(*geometry.input, *geometry.output) <= LONGEST_AXIS, "axes of at most 2^30"
    yield not geometry.cells, "no size"
    yield all(axis.stride == 1 for axis in axes), "no stride"
    yield all(axis.dilation <= LARGEST_DILATION for axis in axes), "a dilation of at most 2^16"
    yield from needs_border(builder)


def needs_border(builder: Builder) -> Needs:
    geometry = builder.problem.geometry
    reflects_once = geometry.border != "reflect" or all(a.pad < a.input for a in geometry.axes)
    yield reflects_once, "a picture larger than its reflected border"


def tile_width(columns: int, dilation: int) -> int:
    """A warp's width, unless that leaves a sixth of the lanes or more with no pixel."""
    if columns <= 16:
        return 8 if columns <= 8 else 16
    return 16 if ceil_div(columns, 16) in (3, 5) and dilation == 1 else WARP


def shared_room(builder: Builder, threads: int) -> int:
    """For one of as many blocks as make up RESIDENT_THREADS."""
    blocks = max(RESIDENT_THREADS // threads, 1)
    return builder.target.shared_bytes // blocks - RESERVED_BYTES * (blocks > 1)


def constants(geometry: Geometry, border: Border, masked: bool) -> dict[str, int | Triple]:
    """Those of `picture_tile.cuh` and its headers, but for TILE_WIDTH."""
    return {**window_constants(geometry._replace(border=border), 2), "MASKED": masked}


class Tiles(NamedTuple):
    batch: int
    shares: int
    down: int
    across: int
    residues: int
    rows: int

    @classmethod
    def over(cls, builder: Builder, size: Shape, rows: int, width: int) -> Tiles:
        """Tiles of `rows` by `width`, with a block for each head."""
        problem, (height, columns) = builder.problem, size
        step = problem.geometry.axes[0].dilation
        counts = (ceil_div(height, rows * step), ceil_div(columns, width), min(step, height))
        return cls(problem.batch, problem.heads, *counts, height)

    @property
    def tiles(self) -> int:
        return self.batch * self.down * self.across * self.residues

    @property
    def grid(self) -> tuple[int, int]:
        return (self.tiles * self.shares, 1)


def patch_bytes(dtype: str, access: int, channels: int, rows: int, pitch: int) -> int:
    if access == INTERLEAVED:
        planes = channels * ITEM_BYTES[dtype] // VECTOR_BYTES
        return planes * (rounded_up(rows * pitch * VECTOR_BYTES, 128) + 64)
    return channels * (rounded_up(rows * pitch * ITEM_BYTES[dtype], 128) + 16)


@cache
def patch_pitch(dtype: str, access: int, columns: int, width: int, strip_rows: int) -> int:
    """In a narrow tile a warp reads several strips at once, which should lie in other banks."""
    if access == INTERLEAVED or width == WARP:
        return columns

    def conflicts(pitch: int) -> int:
        elements = [lane // width * strip_rows * pitch + lane % width for lane in range(WARP)]
        words = {element * ITEM_BYTES[dtype] // 4 for element in elements}
        return max(Counter(word % WARP for word in words).values())

    return min(range(columns, columns + 16, 4 if access == WIDE else 1), key=conflicts)


@contextmanager
def adjoint_result(builder: Builder) -> Iterator[tuple[NamedLayout, Shape]]:
    """Where an adjoint of stride 1 writes the gradient of `x`, and the padding that it then has."""
    geometry, result = builder.problem.geometry, builder.arrays["grad_x"]
    spans = tuple([(axis.window - 1) * axis.dilation for axis in geometry.axes])
    if geometry.border in ("absent", "zeros"):
        yield result, tuple([n - axis.pad for n, axis in zip(spans, geometry.axes, strict=True)])
    else:
        with folded_afterwards(builder, result) as padded:
            yield padded, spans


@contextmanager
def folded_afterwards(builder: Builder, result: NamedLayout) -> Iterator[NamedLayout]:
    """Scratch for the gradient of an input with its border, which then is folded into `result`."""
    geometry, (batch, channels, *size) = builder.problem.geometry, result.shape
    pad, is_last = [axis.pad for axis in geometry.axes], result.is_channels_last
    rows, columns = (length + 2 * each for length, each in zip(size, pad, strict=True))
    shape = (batch, channels, rows, columns if is_last else rounded_up(columns, ROW_ALIGNMENT))
    padded = builder.scratch("gradient with its border", shape, result.dtype)
    padded = padded._replace(strides=Layout.dense(shape, result.dtype, is_last).strides)
    yield padded
    fold(builder, padded, result)
