# mypy: allow-untyped-decorators, no-warn-return-any
"""How a kernel addresses an array: an element, or a tile of one pixel's channels."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from pacx.kernels.numba_cuda.compiler import device
from pacx.kernels.numba_cuda.indices import Point, narrow, split, times, unsigned
from pacx.kernels.numba_cuda.reals import ZERO, Block, Flat, Real


class Image(NamedTuple):
    """`(N, C, *space)`, by its strides. One of zero repeats the array along that axis."""

    data: Flat
    start: int
    item: int
    channel: int
    space: Point
    any_pixel: int  # the index of some pixel's first channel; `start` may lie outside a band


class Taps(NamedTuple):
    """`(N, H, *window, *output)`, likewise."""

    image: Image  # of the first tap
    window: Point


class Channels(NamedTuple):
    """Those of one pixel, from some channel on."""

    data: Flat
    start: int
    stride: int


@device
def _index(image: Image, start: int, n: int, c: int, i: Point) -> Any:
    item, channel = narrow(n * image.item, start), narrow(c * image.channel, start)
    layer, row, column = times(image.space, i)
    return narrow(start + item + layer + row + column + channel, start)


@device
def _tap_start(taps: Taps, t: Point) -> Any:
    layer, row, column = times(taps.window, t)
    return narrow(taps.image.start + layer + row + column, layer)


@device
def load(image: Image, n: int, c: int, i: Point) -> Real:
    return image.data[unsigned(_index(image, image.start, n, c, i))]


@device
def store(image: Image, n: int, c: int, i: Point, value: Real) -> None:
    image.data[unsigned(_index(image, image.start, n, c, i))] = value


@device
def load_tap(taps: Taps, n: int, h: int, t: Point, q: Point) -> Real:
    return taps.image.data[unsigned(_index(taps.image, _tap_start(taps, t), n, h, q))]


@device
def store_tap(taps: Taps, n: int, h: int, t: Point, q: Point, value: Real) -> None:
    taps.image.data[unsigned(_index(taps.image, _tap_start(taps, t), n, h, q))] = value


@device
def channels_at(image: Image, n: int, first: int, i: Point, exists: bool) -> Channels:
    """For a pixel that does not exist they are another's: loading and dropping beats a branch."""
    start = _index(image, image.start, n, first, i)
    return Channels(image.data, start if exists else image.any_pixel, image.channel)


@device
def _channel_index(pixel: Channels, k: int) -> Any:
    return unsigned(narrow(pixel.start + narrow(k * pixel.stride, pixel.start), pixel.start))


@device
def channel(pixel: Channels, k: int) -> Real:
    return pixel.data[_channel_index(pixel, k)]


@device
def channel_or_zero(pixel: Channels, k: int, count: int, exists: bool) -> Real:
    """Beyond `count` channels, the last repeats."""
    value = channel(pixel, min(np.int32(k), np.int32(count - 1)))
    return value if exists else ZERO


@device
def load_channels(
    values: Block, image: Image, n: int, tile: tuple[int, int], i: Point, exists: bool
) -> None:
    """A tile of one pixel's channels, into registers. They are zeros if it does not exist."""
    if exists:
        pixel = channels_at(image, n, tile[0], i, True)
        for k in range(values.size):
            values[k] = channel(pixel, k) if np.int32(k) < tile[1] else ZERO
    else:
        for k in range(values.size):
            values[k] = ZERO


@device
def store_sums(
    result: Image, n: int, tile: tuple[int, int], i: Point, start: Image, sums: Block, row: int
) -> None:
    """`result = start + sums[row]`, for a tile of one pixel's channels."""
    first, count = tile
    read, written = channels_at(start, n, first, i, True), channels_at(result, n, first, i, True)
    for k in range(sums.shape[1]):
        if np.int32(k) < count:
            result.data[_channel_index(written, k)] = channel(read, k) + sums[row, k]


@device
def tap_or_zero(taps: Taps, n: int, h: int, t: Point, q: Point, exists: bool) -> Real:
    index = _index(taps.image, _tap_start(taps, t), n, h, q)
    value = taps.image.data[unsigned(index if exists else taps.image.any_pixel)]
    return value if exists else ZERO


@device
def channel_tile(number: int, run: int, width: int) -> tuple[int, int]:
    """The first channel of a tile, and how many it has. No tile crosses a multiple of `run`."""
    runs, tile = split(number, narrow(split(run + width - 1, width)[0], run))
    return narrow(runs * run + tile * width, run), narrow(min(width, run - tile * width), run)


def channel_tiles(channels: int, run: int, width: int) -> int:
    """How many such tiles there are."""
    return channels // run * -(-run // width)
