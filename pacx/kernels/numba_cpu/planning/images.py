"""Describes a job's images, and chooses the routines that move and prefetch each."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal

from pacx.kernels.contract import contiguous_strides
from pacx.kernels.numba_cpu.jit import Routine, specialised
from pacx.kernels.numba_cpu.job import Image, Spans
from pacx.kernels.numba_cpu.pack import ahead, channels, spans
from pacx.kernels.numba_cpu.simd.memory import SPACINGS
from pacx.kernels.numba_cpu.target import CACHE_LINE
from pacx.kernels.stages import Array
from pacx.spec.geometry import Geometry

Way = Literal["read", "write", "add", "total"]  # a total is of all pixels, into one
FEWEST_TRANSPOSED = 4  # channels; fewer are moved row by row in any layout


def steps_of(array: Array, rank: int) -> dict[str, int]:
    """Its strides by the names of `Image`'s fields, and zero on an axis of size one."""
    steps = [step if size > 1 else 0 for size, step in zip(array.shape, array.strides, strict=True)]
    named = {"n": steps[0], "c": steps[1], "x": 0}
    named |= zip("xyz", reversed(steps[-rank:]), strict=False)
    named |= zip(("tap_x", "tap_y", "tap_z"), reversed(steps[2:-rank]), strict=False)
    return named


def has_taps_last(array: Array, geometry: Geometry) -> bool:
    """Whether an array shaped like K has one whole window for each pixel, as K's rows do."""
    return (
        array.strides[2 : -len(geometry.axes)] == contiguous_strides(geometry.window)
        and array.shape[-1] > 1
        and geometry.taps >= FEWEST_TRANSPOSED
        and not geometry.transposed
    )


def plane_mover(way: Way, image: Image, listed: Spans, at_once: int) -> Routine:
    """For a method with pixels in the lanes, which moves so many channels at once."""
    if way == "total":
        return spans.add_totals
    is_transposed = image.c == 1 and image.x != 1 and at_once >= FEWEST_TRANSPOSED
    if way == "read" and image.step == 4 and image.itemsize == 4:
        is_transposed = False  # four channels of float32 are read faster one by one
    if is_transposed or image.taps_are_channels:
        put = specialised(spans.put_pixels, ADDS=way == "add")
        return spans.read_pixels if way == "read" else put
    if way == "read":
        return specialised(spans.read_rows, IS_SPACED=image.step in SPACINGS)
    alternates = image.x == 1 and listed.step == 2
    return specialised(spans.put_rows, ALTERNATES=alternates, ADDS=way == "add")


def span_mover(way: Way, image: Image) -> Routine:
    """For a method with channels in the lanes."""
    if way == "read":
        return channels.read_contiguous if image.step == 1 else channels.read_any
    put = channels.put_contiguous if image.step == 1 else channels.put_any
    return specialised(put, ADDS=way == "add")


def prefetcher(image: Image, shape: Sequence[int], rank: int) -> Routine | None:
    """None if the pixels of a span lie too far apart for that."""
    is_sparse = image.step * image.itemsize > CACHE_LINE and not image.is_channels_last
    if image.step < 0 or image.c < 0 or is_sparse:
        return None
    return ahead.queue_taps if len(shape) > 2 + rank else ahead.queue_spans
