"""The joint bilateral filter, approximately, at a cost that does not grow with `sigma_spatial`.

The picture is cut into `tiles` about `sigma_spatial` wide, and each is summed up as a few `groups`
of like colour. A pixel is compared with the groups of the tiles around its own, and not with their
pixels. The logarithm of a group's weight is a quadratic in the pixel's colour, so that is one
pooling by dot products, whose batch is the tiles.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from math import inf, prod, sqrt
from operator import mul
from typing import Any

from pacx import api
from pacx.affinity import DotProduct, Gaussian
from pacx.image import guiding, holes
from pacx.image.arrays import (
    any_over,
    cast,
    concat,
    dtype_of,
    is_on_host,
    mean_over,
    namespace,
    positions,
    shape_of,
    table_for,
)
from pacx.image.job import Operation, Region, Survey, falloff, strip_size
from pacx.image.operands import Operands
from pacx.image.resampling import bounds, select, within
from pacx.image.wide_filter.groups import GROUPS, ROUNDING, Groups, grouped, one_hot
from pacx.image.wide_filter.tiles import REACH, Tiles, neighbour_count
from pacx.spec.geometry import Shape
from pacx.spec.problem import Array

_SIDE_IN_SIGMAS = 1.2
_LEAST_QUERIES_PER_TAP = 2  # pooling never shrinks, and is twice as fast from this ratio on
_WORK_OF_A_CHANNEL, _CHANNELS_OF_A_WEIGHT = 2.4, 8  # as measured on a CPU
_PIXELS_AT_ONCE_ON_THE_HOST, _PIXELS_AT_ONCE_ON_A_DEVICE = 2**15, 2**21


@dataclass(frozen=True)
class WideFilter(Operation):
    def default_scale(self, operands: Operands) -> Survey:
        return guiding.filter_sigma(operands)

    def pixels_at_once(self, image: Array) -> int:
        return strip_size(image)

    def work(self, channels: int, guides: int) -> float:
        """For each pixel, counted as taps times channels of the exact filter."""
        taps = GROUPS * neighbour_count(self._reach) + 1
        keys, values = (guides + 1) * (guides + 2) // 2 + 2, channels * (guides + 1) + 1
        padding = max(_LEAST_QUERIES_PER_TAP * taps / prod(self._sides), 1.0)
        return _WORK_OF_A_CHANNEL * taps * padding * (keys + values + _CHANNELS_OF_A_WEIGHT)

    @property
    def _sides(self) -> Shape:
        pairs = zip(self.sigma_spatial, self.shape, strict=True)
        return tuple([min(max(round(_SIDE_IN_SIGMAS * sigma), 1), size) for sigma, size in pairs])

    @property
    def _reach(self) -> Shape:
        return tuple([REACH * bool(sigma) for sigma in self.sigma_spatial])

    def windows(self, axis: int, span: slice) -> tuple[slice, slice]:
        pixels = self._pixels(axis, self._tiles(axis, span, self._reach[axis]))
        return (self.around(axis, pixels, holes.GUIDE_FILL_RADIUS),) * 2

    def _tiles(self, axis: int, span: slice, reach: int) -> slice:
        side, size = self._sides[axis], self.shape[axis]
        stop = min(-(-span.stop // side) + reach, -(-size // side))
        return slice(max(span.start // side - reach, 0), stop)

    def _pixels(self, axis: int, tiles: slice) -> slice:
        return slice(tiles.start * self._sides[axis], tiles.stop * self._sides[axis])

    def apply(self, operands: Operands, region: Region, dtype: str) -> tuple[Array, Array]:
        xp, image = namespace(operands.image), cast(operands.image, dtype)
        read, own = (
            [self._tiles(axis, span, reach[axis]) for axis, span in enumerate(region)]
            for reach in (self._reach, (0, 0))
        )
        tiles = Tiles(shape_of(image)[0], self._sides, read, self._reach)
        whole = self._whole_tiles(tiles, region, image)
        valid, defined = holes.valid_pixels(operands.image, operands.mask), None
        weights, place = self._weights_and_places(tiles, select(valid, whole), image)
        image = tiles.split(select(image if valid is None else xp.where(valid, image, 0), whole))
        if valid is not None:
            image, defined = self._filled(image, weights, place, tiles)
        if operands.guide is None:
            guide = tiles.joined(image)
        else:
            guide = select(guiding.prepared(operands.guide, dtype, self.backend), whole)
        guide = tiles.split(guiding.in_units(guide, operands.scale))

        features, guides = xp.concat([place, guide, image], axis=1), shape_of(guide)[1]
        del place, guide
        groups = tiles.around(_in_turns(partial(grouped, guides=guides), weights, features), own)
        result = _in_turns(partial(self._filtered, guides), tiles.only(features, own), groups)
        # A slope may lead beyond every value that there is.
        both = xp.where(weights > 0, xp.concat([-image, image], axis=1), -inf)
        both = tiles.around(xp.max(both, axis=2, keepdims=True), own, -inf)
        least, greatest = bounds(xp.max(both, axis=2, keepdims=True))
        result = xp.where(result < least, least, xp.where(result > greatest, greatest, result))

        kept = tiles._replace(spans=own)
        spans = [within(span, self._pixels(a, own[a])) for a, span in enumerate(region)]
        defined = None if defined is None else kept.joined(tiles.only(defined, own))
        return select(kept.joined(result), spans), select(defined, spans)

    def _whole_tiles(self, tiles: Tiles, region: Region, like: Array) -> list[Array | slice]:
        """For `select`: from the region's window to whole tiles, with the edge repeated."""
        indices = []
        for axis, (_, window) in enumerate(self.windows_of(region)):
            pixels = self._pixels(axis, tiles.spans[axis])
            held = within(pixels, window)
            indices.append(held if pixels.stop <= self.shape[axis] else positions(held, like))
        return indices

    def _weights_and_places(self, tiles: Tiles, valid: Array, like: Array) -> tuple[Array, Array]:
        """By tiles: one for each pixel that counts, and the pixels' places in sigmas."""
        xp, dtype, counts, places = namespace(like), dtype_of(like), valid, []
        shape = (tiles.batch, 1, *map(mul, tiles.counts, tiles.sides))
        for axis, sigma in enumerate(falloff(self.sigma_spatial)):
            index = table_for(like, positions(slice(0, shape[2 + axis]), like))
            index = xp.reshape(index, (-1, 1) if axis == 0 else (1, -1))
            inside = index < self.shape[axis] - self._pixels(axis, tiles.spans[axis]).start
            counts = inside if counts is None else counts & inside
            # A group's own extent widens the Gaussian.
            unit = sqrt(sigma**2 + (tiles.sides[axis] ** 2 - 1) / 12)
            places.append(xp.broadcast_to(cast(index, dtype) / unit, shape))
        weights = xp.broadcast_to(cast(counts, dtype), shape)
        return tiles.split(weights), tiles.split(xp.concat(places, axis=1))

    def _filled(
        self, image: Array, weights: Array, place: Array, tiles: Tiles
    ) -> tuple[Array, Array]:
        """With a Gaussian mean of the tiles around it in each hole, and where there is one."""
        xp, mass = namespace(image), namespace(image).sum(weights, axis=2, keepdims=True)
        shares = weights / xp.where(mass > 0, mass, 1)
        means = [xp.sum(each * shares, axis=2, keepdims=True) for each in (place, image)]
        around = tiles.around(xp.concat([mass, *means], axis=1), tiles.spans)
        masses, places, values = around[:, :1, :], around[:, 1:3, :], around[:, 3:, :]
        blurred = self._attended(values, places, place, masses, Gaussian())
        defined = any_over(masses > 0, 2)
        return xp.where(weights > 0, image, blurred), xp.broadcast_to(defined, shape_of(weights))

    def _filtered(self, guides: int, features: Array, fields: Array) -> Array:
        """Each tile's pixels, from the groups around it."""
        xp, (tiles, count, pixels) = namespace(features), shape_of(features)
        image, channels = features[:, 2 + guides :, :], count - 2 - guides
        groups, taps = Groups.of(fields, guides, channels), shape_of(fields)[2]
        # All is counted from the tile's middle, since the expanded squares lose digits far away.
        origin = mean_over(features[:, : 2 + guides, :], 2)
        linear = features[:, : 2 + guides, :] - origin
        guide, colour = linear[:, 2:, :], groups.guide - origin[:, 2:, :]
        intercepts = groups.image - xp.sum(groups.slopes * colour[:, :, None, :], axis=1)
        keys = _keys(groups, groups.place - origin[:, :2, :], colour)
        squared = [guide[:, i : i + 1, :] * guide[:, i:, :] for i in range(guides)]
        ones = xp.ones_like(guide[:, :1, :])
        queries = concat([ones, linear, *squared], 1)

        # One more tap is the pixel itself, for a colour that no group explains.
        slopes = xp.reshape(groups.slopes, (tiles, guides * channels, taps))
        values = xp.concat([xp.zeros_like(groups.mass), intercepts, slopes], axis=1)
        itself = xp.concat([ones[..., :1], xp.zeros_like(values[:, 1:, :1])], axis=1)
        found = self._attended(
            xp.concat([values, itself], axis=2),
            xp.concat([keys, xp.zeros_like(keys[..., :1])], axis=2),
            queries,
            xp.concat([groups.mass, ones[..., :1]], axis=2),
            DotProduct(),
        )
        slopes = xp.reshape(found[:, 1 + channels :, :], (tiles, guides, channels, pixels))
        result = found[:, :1, :] * image + found[:, 1 : 1 + channels, :]
        return result + xp.sum(slopes * guide[:, :, None, :], axis=1)

    def _attended(
        self, values: Array, keys: Array, queries: Array, masses: Array, affinity: Any
    ) -> Array:
        """A mean over all the taps for each query: a shifted window as long as its input."""
        taps, pixels = shape_of(keys)[2], shape_of(queries)[2]
        size = max(pixels, _LEAST_QUERIES_PER_TAP * taps)
        if size > pixels:
            queries = select(queries, [positions(slice(0, size), queries)])
        found = api.pool(
            values,
            keys,
            taps,
            size=size,
            border="shift",
            center=queries,
            affinity=affinity,
            normalize=True,
            mask=masses,
            backend=self.backend,
        )
        return found[..., :pixels]


def _keys(groups: Groups, place: Array, colour: Array) -> Array:
    """The factors of 1, of a pixel's place and colour, and of its colour's products, in

    -(|its place - place|^2 + (its colour - colour) precision (the same) + log_volume) / 2

    The square of its own place is the same for all groups, and is left out.
    """
    xp, guides, precision = namespace(colour), shape_of(colour)[1], groups.precision
    diagonal = xp.where(one_hot(guides, colour)[:, :, None], precision, 0)
    distance = xp.sum(colour * colour, axis=1, keepdims=True)[:, :, None, :]
    # No narrower than rounding can tell at that distance.
    widening = 1 + ROUNDING * distance * xp.sum(diagonal, axis=(1, 2), keepdims=True)
    linear = xp.sum(precision / widening * colour[:, None, :, :], axis=2)
    quadratic = (diagonal / 2 - precision) / widening
    terms = xp.concat([place * place, linear * colour, groups.log_volume], axis=1)
    constant = xp.sum(terms, axis=1, keepdims=True) / -2
    triangle = [quadratic[:, i, i:, :] for i in range(guides)]
    return concat([constant, place, linear, *triangle], 1)


def _in_turns(function: Callable[..., Array], *arrays: Array) -> Array:
    """`function(*arrays)` on a few tiles at a time, which bounds its memory."""
    tiles, _, pixels = shape_of(arrays[0])
    at_once = _PIXELS_AT_ONCE_ON_THE_HOST if is_on_host(arrays[0]) else _PIXELS_AT_ONCE_ON_A_DEVICE
    step = max(at_once // pixels, 1)
    turns = [slice(start, min(start + step, tiles)) for start in range(0, max(tiles, 1), step)]
    return concat([function(*[array[turn, ...] for array in arrays]) for turn in turns], 0)
