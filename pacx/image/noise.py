"""How noisy a picture is, read from the quietest of a grid of small tiles.

A tile's roughness is the mean magnitude of `(a - b - c + d) / 2` over the corners of its squares.
That is zero on a plane and at an upright edge, and follows the deviation of white noise. Squares
of side 2 also see noise that JPEG or demosaicing has spread over neighbouring pixels.

Nothing here reads a value on the host.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from itertools import chain
from math import inf, nan, pi, prod, sqrt

from pacx.image.arrays import (
    along,
    cast,
    clamp,
    dtype_of,
    is_lazy,
    mean_over,
    namespace,
    shape_of,
    sort,
    take_along,
)
from pacx.image.fusion import fused, fused_reduction
from pacx.image.holes import valid_pixels
from pacx.image.job import Survey
from pacx.image.statistics import as_float
from pacx.spec.geometry import Shape
from pacx.spec.problem import Array

_MOST_TILES = 2**10
_TILE_SIDE = {1: 66, 2: 10}  # by the number of axes that a tile extends along: 64 squares
_QUIET_ONE_IN = 25
_QUIET_BIAS = 2.1  # on pure noise, that tile is exp(-bias / sqrt(values)) as rough as the mean
_LEAST_VALUES = 3
# The share of a tile's values that must be unclipped. Noise on black leaves half of them. A tile
# that spans much of the picture's range needs more, or print on white would pass for noise.
_UNCLIPPED = (0.45, 0.9)
_WIDE_SHARE = 0.85  # the larger squares see more of the picture's own texture
# Colour differences have little texture, so they are the better measure if the channels' noise is
# their own. Their roughness over the channels' tells: shared below the first, own above the second.
_SHARED, _INDEPENDENT = 0.15, 0.35
_SHARED_GAIN = 2.0  # noise that the channels share does not average out between them
_MOST_SHARING_CHANNELS = 4
_FLOOR_IN_STEPS, _FLOOR_IN_MAGNITUDES, _LEAST_FLOOR = 1e-3, 1e-6, 1e-9

_Extremes = tuple[Array, Array]  # the least and the greatest valid values
# A figure of each item, from its noise, its contrast and the number of channels. The contrast is
# the range of values that a quarter of the tiles exceed. Neither is ever zero.
Figure = Callable[[Array, Array, int], Array]


def survey_noise(planes: Array, mask: Array, figure: Figure | None = None) -> Survey:
    """For the noise's deviation, or a figure of it. A clean picture's is far below any step."""
    return Survey.of(partial(_measure, figure, shape_of(planes)[2:]), _sample_tiles, planes, mask)


def _measure(figure: Figure | None, space: Shape, mosaic: Array, mask: Array) -> Array:
    """From `_sample_tiles` of pictures of that spatial shape, and of their mask."""
    given, mask = _stacked(mosaic, mask, _tile_shape(space))
    tiles, valid = as_float(given, mask), valid_pixels(given, mask)
    of_tiles = _extremes_of_tiles(tiles, valid)
    of_items = _extremes_of_items(*of_tiles)
    measures = _measures(given, tiles, valid, of_tiles, of_items)
    found = _figure(*of_items, measures, shape_of(tiles)[1], figure)
    return namespace(found).reshape(found, (shape_of(found)[0], 1, *[1] * len(space)))


@fused
def _sample_tiles(planes: Array) -> Array:
    """The tiles side by side. They depend on the shape alone, so chunks do not change them."""
    xp, space = namespace(planes), shape_of(planes)[2:]
    sides = _tile_shape(space)
    counts = [size // side for size, side in zip(space, sides, strict=True)]
    while prod(counts) > _MOST_TILES:
        most = max(counts)
        counts[counts.index(most)] = most * 15 // 16
    for axis, (size, side, count) in enumerate(zip(space, sides, counts, strict=True), 2):
        shape, step = shape_of(planes), size // count
        first = (size - count * step) // 2
        within = slice((step - side) // 2, (step + side) // 2)
        if is_lazy(planes):  # to reshape would join its chunks
            starts = range(first + within.start, first + count * step, step)
            planes = xp.concat([along(planes, axis, slice(i, i + side)) for i in starts], axis=axis)
        else:
            planes = along(planes, axis, slice(first, first + count * step))
            planes = xp.reshape(planes, (*shape[:axis], count, step, *shape[axis + 1 :]))
            planes = along(planes, axis + 1, within)
            planes = xp.reshape(planes, (*shape[:axis], count * side, *shape[axis + 1 :]))
    return planes


@fused_reduction
def _extremes_of_tiles(tiles: Array, valid: Array) -> _Extremes:
    xp = namespace(tiles)
    lows = xp.min(_filled(tiles, valid, inf), axis=(2, 3), keepdims=True)
    return lows, xp.max(_filled(tiles, valid, -inf), axis=(2, 3), keepdims=True)


@fused_reduction
def _extremes_of_items(lows: Array, highs: Array) -> _Extremes:
    xp = namespace(lows)
    return xp.min(lows, axis=(1, 4), keepdims=True), xp.max(highs, axis=(1, 4), keepdims=True)


@fused_reduction
def _measures(
    given: Array, tiles: Array, valid: Array, of_tiles: _Extremes, of_items: _Extremes
) -> list[Array]:
    """Each tile's range of values, as `(N, 1, tiles)` and infinite for none, and `_roughness`."""
    xp, (lows, highs), (least, greatest) = namespace(tiles), of_tiles, of_items
    ranges = mean_over(highs - lows, 1)[:, 0, 0, 0, :]
    whole = (greatest - least)[:, 0, 0, 0, :]
    needed = clamp(ranges / xp.where(whole > 0, whole, 1), *_UNCLIPPED)
    # Padding and saturation have no noise, and say nothing of the rest.
    unclipped = (tiles > least) & (tiles < greatest) & cast(given, "bool")
    rough = _roughness(_filled(tiles, valid, nan), unclipped, needed)
    return [xp.where(ranges > 0, ranges, inf)[:, None, :], *rough]


@fused_reduction
def _figure(
    least: Array, greatest: Array, measures: list[Array], channels: int, figure: Figure | None
) -> Array:
    xp = namespace(least)
    rows = xp.concat(measures, axis=1)
    ranked, counts = sort(rows), xp.sum(cast(rows < inf, "int32"), axis=2, keepdims=True)
    ranks = xp.concat([counts[:, :1, :] * 3 // 4, counts[:, 1:, :] // _QUIET_ONE_IN], axis=1)
    found = take_along(ranked, ranks)[..., 0]
    found = xp.where(found < inf, found, 0)
    noise = _deviation(found[:, 1:], channels)
    floor = _floor(ranked[:, 0, 0], xp.maximum(-least, greatest)[:, 0, 0, 0, 0])
    noise = xp.where(noise > 0, noise, floor)
    return figure(noise, xp.maximum(found[:, 0], noise), channels) if figure else noise


def _filled(tiles: Array, valid: Array, value: float) -> Array:
    return tiles if valid is None else namespace(tiles).where(valid, tiles, value)


def _tile_shape(space: Shape) -> Shape:
    """Tiles are flat, and lie along the two longest axes."""
    longest = sorted([(size, axis) for axis, size in enumerate(space)])[-2:]
    axes = [axis for size, axis in longest if size > 2]
    return tuple([min(_TILE_SIDE[len(axes)], n) if a in axes else 1 for a, n in enumerate(space)])


@fused
def _stacked(mosaic: Array, mask: Array, sides: Shape) -> tuple[Array, Array]:
    return _tiles_last(mosaic, sides), None if mask is None else _tiles_last(mask, sides)


def _tiles_last(mosaic: Array, sides: Shape) -> Array:
    """`(N, C, rows, columns, tiles)`. With the tiles last, every loop is long."""
    xp, shape, rank = namespace(mosaic), shape_of(mosaic), len(sides)
    counts = [size // side for size, side in zip(shape[2:], sides, strict=True)]
    split = xp.reshape(mosaic, (*shape[:2], *chain(*zip(counts, sides, strict=True))))
    order = (0, 1, *range(3, 2 + 2 * rank, 2), *range(2, 2 + 2 * rank, 2))
    flat = [1, 1, *[side for side in sides if side > 1]][-2:]
    return xp.reshape(xp.permute_dims(split, order), (*shape[:2], *flat, prod(counts)))


def _roughness(tiles: Array, unclipped: Array, needed: Array) -> list[Array]:
    """`(N, 2, tiles)` for the two sizes of square, and the same again for colour differences.

    It is scaled so that a quiet tile's is the noise's deviation, and infinite for a useless tile.
    """
    xp, (_, channels, rows, columns, _) = namespace(tiles), shape_of(tiles)
    if columns == 1:  # the picture is too small
        return [xp.full_like(tiles[:, :1, 0, 0, :], inf)] * 2
    narrow = tiles[..., 2:, :] - tiles[..., 1:-1, :]
    wide, unclipped = tiles[..., 2:, :] - tiles[..., :-2, :], unclipped[..., 1:-1, :]
    if rows > 1:
        narrow = narrow[..., 2:, :, :] - narrow[..., 1:-1, :, :]
        wide, unclipped = wide[..., 2:, :, :] - wide[..., :-2, :, :], unclipped[..., 1:-1, :, :]
    corners = xp.stack([narrow, wide], axis=1)
    known = xp.abs(corners) < inf
    corners, pixels, dtype = xp.where(known, corners, 0), (2, 3, 4), dtype_of(tiles)
    values = xp.sum(cast(known, dtype), axis=pixels)
    counted = xp.sum(cast(known & unclipped[:, None, ...], dtype), axis=pixels)
    useful = counted > clamp(needed[:, None, :] * values, _LEAST_VALUES, inf)
    counted = clamp(counted, _LEAST_VALUES, inf)
    scale = xp.exp(_QUIET_BIAS / xp.sqrt(counted)) / counted * sqrt(pi / (8 if rows > 1 else 4))
    parts = [corners]
    if channels > 1:
        colours = corners - mean_over(corners, 2)
        parts.append(colours * sqrt(channels / (channels - 1)))
    return [xp.where(useful, xp.sum(xp.abs(part), axis=pixels) * scale, inf) for part in parts]


def _deviation(quiet: Array, channels: int) -> Array:
    """From the quiet tiles' `_roughness`, `(N, 2 or 4)`."""
    xp = namespace(quiet)
    levels = xp.maximum(quiet[:, ::2], _WIDE_SHARE * quiet[:, 1::2])
    if not 1 < channels <= _MOST_SHARING_CHANNELS:
        return levels[:, -1]
    share = quiet[:, 2] / xp.where(quiet[:, 0] > 0, quiet[:, 0], 1)
    trust = clamp((share - _SHARED) / (_INDEPENDENT - _SHARED), 0, 1)
    return trust * levels[:, 1] + (1 - trust) * _SHARED_GAIN * levels[:, 0]


def _floor(least_step: Array, magnitude: Array) -> Array:
    xp = namespace(least_step)
    otherwise = xp.where(magnitude > 0, _FLOOR_IN_MAGNITUDES * magnitude, _LEAST_FLOOR)
    return xp.where(least_step < inf, _FLOOR_IN_STEPS * least_step, otherwise)
