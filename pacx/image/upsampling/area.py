"""Upsampling from means over areas: a picture with the guide's edges, whose means are `low`.

It grows in steps that double its size. Each step enlarges it linearly, and then repeats:

1. Back-projection: shrink the estimate to `low`'s size, and add the difference back, mostly near
   the estimate's edges, where it is least certain. A cell that is flat to within the noise of `low`
   gets little, so the filter removes that noise.
2. Clip to the range of `low` nearby.
3. Filter it, guided by the guide at that scale and by its own values, which keeps edges steep.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from math import ceil, log2
from typing import Any, NamedTuple

from pacx.affinity import Gaussian
from pacx.image import checks, guiding, holes, resampling
from pacx.image.arrays import between, cast, namespace, planar, shape_of
from pacx.image.fusion import fused
from pacx.image.job import Operation, Region, Survey, falloff
from pacx.image.operands import Operands, times
from pacx.image.resampling import Extent, Level, Resampling, bounds, extremes, select, within
from pacx.image.statistics import sample, sample_blocks, spread, white_noise
from pacx.spec.geometry import Shape
from pacx.spec.problem import Array

_COLOR_SHARE = 0.05
SIGMA_SPATIAL = {1: 3.0, 2: 3.0, 3: 2.0}  # by the number of axes, in pixels of each step
_EFFORT, _LAST_EFFORT = (4, 1.0), (2, 0.6)  # rounds, and the filter's radius over sigma_spatial
_PIXELS_AT_ONCE = 2**22  # many, since strips overlap widely
_GAIN = 1.3  # more than the whole difference is added back, since the filter takes some back
_MOMENTUM = 0.6
_EDGE_IN_DEVIATIONS = 3.0  # of the noise: a cell with edges of that height is half trusted
_LEAST_SIGNAL = 1e-12  # so that a flat cell with no noise is trusted
# As shares of the spread of `low`:
_FIRST_SIGMA, _LAST_SIGMA = 0.27, 0.11  # of its own values, falling from round to round
_FLAT_WEIGHT = 0.03  # what a flat part counts for, beside the height of an edge
# In pixels of `low`:
_RANGE_RADIUS = 3
_FILLING_RADIUS = 2
_FILLING_SIGMA = 0.6
_FILLING_SOFTNESS = 2.5  # its sigma_color, over the filter's


class _Step(NamedTuple):
    shape: Shape
    rounds: int
    radius: Shape  # of its filter


def plan(
    small: Shape, shape: Shape, sigma_spatial: object, radius: object, backend: str | None
) -> FromAreas:
    rank, ratios = len(shape), [large / size for size, large in zip(small, shape, strict=True)]
    sigma_spatial = SIGMA_SPATIAL[rank] if sigma_spatial is None else sigma_spatial
    sigmas = checks.check_sigma_spatial(sigma_spatial, rank)
    count, steps = max(round(log2(max(ratios))), 1), []
    for left in reversed(range(count)):
        sizes = [max(-(-large // 2**left), size) for size, large in zip(small, shape, strict=True)]
        # The last of several steps has the most pixels, and the least left to do.
        rounds, reach = _LAST_EFFORT if count > 1 and not left else _EFFORT
        window = [min(ceil(reach * s), size - 1) for s, size in zip(sigmas, sizes, strict=True)]
        steps.append(_Step(tuple(sizes), rounds, checks.check_window((*window,), "sigma_spatial")))
    filling = [_FILLING_RADIUS] * rank
    if radius is not None:
        given = zip(checks.check_radius(radius, rank), small, shape, strict=True)
        filling = [max(min(-(-r * size // large), size), size < large) for r, size, large in given]
    filled = checks.check_window(_unless_alone(filling, sigmas), "radius")
    return FromAreas(shape, backend, sigmas, small, tuple(steps), filled)


def _unless_alone(radius: Sequence[int], sigmas: tuple[float, ...]) -> Shape:
    """Zero on each axis that a `sigma_spatial` of zero leaves alone."""
    return tuple([r if sigma else 0 for r, sigma in zip(radius, sigmas, strict=True)])


class Estimate(NamedTuple):
    """A region of the result before it is clipped, and what was found on the way to it."""

    values: Array
    defined: Array  # None: everywhere
    least: Array  # of `low` nearby
    greatest: Array
    level: Level  # of the window of `low`
    low: Array  # that window, with holes filled
    valid: Array  # where `low` was given; None: everywhere
    filled: Array  # where it was given or filled in; None: everywhere


@dataclass(frozen=True)
class FromAreas(Operation):
    small: Shape
    steps: tuple[_Step, ...]
    filling: Shape  # in pixels of `low`

    def surveys(self, operands: Operands) -> dict[str, Survey]:
        low = (operands.image, operands.mask)
        return {
            "image_spread": Survey.of(spread, sample, *low),
            "image_noise": Survey.of(white_noise, sample_blocks, *low),
        }

    def default_scale(self, operands: Operands) -> Survey:
        return guiding.share_of_spread(_COLOR_SHARE, operands)

    def pixels_at_once(self, image: Array) -> int:
        return _PIXELS_AT_ONCE

    def windows(self, axis: int, span: slice) -> tuple[slice, slice]:
        small, reach = self.small[axis], self._reach(axis)
        under = Extent(self.shape[axis], span).at(small).span
        cells = slice(max(under.start - reach, 0), min(under.stop + reach, small))
        pixels = Extent(small, cells).at(self.shape[axis]).span
        return cells, self.around(axis, pixels, holes.GUIDE_FILL_RADIUS)

    def fills_from(self, axis: int, pixel: int) -> slice:
        cell = (2 * pixel + 1) * self.small[axis] // (2 * self.shape[axis])
        return slice(max(cell - self.filling[axis], 0), cell + self.filling[axis] + 1)

    def _reach(self, axis: int) -> int:
        """How many pixels of `low` the effect of a window's end travels."""
        pixels = [self.small[axis] / step.shape[axis] for step in self.steps]
        # Each resampling adds a pixel of both its sizes, and each round the filter's radius too.
        reach = sum(pixels) + self.filling[axis] + _RANGE_RADIUS
        for step, before, pixel in zip(self.steps, [1, *pixels], pixels, strict=False):
            reach += before + pixel
            for _ in range(step.rounds):
                reach = ceil(reach + pixel) + 0.5 + step.radius[axis] * pixel
        return ceil(reach) + 2

    def apply(self, operands: Operands, region: Region, dtype: str) -> tuple[Array, Array]:
        if operands.guide is not None:
            guide = guiding.prepared(planar(operands.guide), dtype, self.backend)
            operands = operands._replace(guide=guide)
        found = self.estimate(operands, region, dtype)
        return _clipped(found.values, found.least, found.greatest), found.defined

    def estimate(self, operands: Operands, region: Region, dtype: str) -> Estimate:
        """With a guide that is `prepared` already."""
        cells, pixels = zip(*self.windows_of(region), strict=True)
        small = [*map(Extent, self.small, cells)]
        levels = [[*map(Extent.at, small, step.shape)] for step in self.steps]
        low, valid = cast(operands.image, dtype), holes.valid_pixels(operands.image, operands.mask)
        guide = operands.guide
        if guide is None:
            guide = holes.fill(low, valid, self.filling, self.backend)
        # As plain numbers, since the sigmas of the values will join them.
        guide, sigma = guiding.with_numbers(guide, operands.scale)
        guides = [select(guide, [*map(within, [extent.span for extent in levels[-1]], pixels)])]
        for finer, coarser in pairwise(reversed(levels)):
            guides.insert(0, resampling.means(finer, coarser, low)(guides[0]))

        nearby = _unless_alone([max(r, _RANGE_RADIUS) for r in self.filling], self.sigma_spatial)
        limits, filled = extremes(low, valid, nearby), None
        if valid is not None:
            small_guide = resampling.means(levels[0], small, low)(guides[0])
            low, filled = self._filled(low, valid, small_guide, sigma)
        unit = cast(operands.image_spread, dtype)
        means, limits_in_units = guiding.in_units(low, unit), guiding.in_units(limits, unit)
        noise = guiding.in_units(cast(operands.image_noise, dtype), unit)

        values, level, defined = means, small, filled
        touching = _unless_alone([1] * len(small), self.sigma_spatial)
        for step, finer, guide in zip(self.steps, levels, guides, strict=True):
            values, level = _enlarged(values, defined, resampling.linear(level, finer, low)), finer
            own_cell = resampling.nearest(small, level, low)
            defined = select(filled, own_cell)
            shrink = resampling.means(level, small, low)
            enlarge = resampling.linear(small, level, low)
            weights, gains = _shares(_edges(values, defined, touching), shrink, noise, valid)
            projection = _BackProjection(means, shrink, enlarge, weights, gains)
            allowed = bounds(select(limits_in_units, own_cell))
            values = self._sharpened(values, defined, guide, sigma, projection, allowed, step)

        wanted = [within(span, extent.span) for span, extent in zip(region, level, strict=True)]
        values = _finished(values, projection, projection.errors(values, 1.0), wanted, unit)
        least, greatest = bounds(select(select(limits, own_cell), wanted))
        return Estimate(values, select(defined, wanted), least, greatest, small, low, valid, filled)

    def _filled(self, low: Array, valid: Array, guide: Array, sigma: Any) -> tuple[Array, Array]:
        spatial = [_FILLING_SIGMA * max(r / _FILLING_RADIUS, 1) for r in self.filling]
        affinity = Gaussian(times(sigma, _FILLING_SOFTNESS), spatial)
        around, defined = self.pooled(
            low, guide, self.filling, affinity, mask=valid, return_mask=True
        )
        return namespace(low).where(valid, low, around), defined

    def _sharpened(
        self,
        values: Array,
        defined: Array,
        guide: Array,
        sigma: Any,
        projection: _BackProjection,
        allowed: tuple[Array, Array],
        step: _Step,
    ) -> Array:
        earlier, guides, channels = None, shape_of(guide)[1], shape_of(values)[1]
        for done in range(step.rounds):
            errors = projection.errors(values, _GAIN)
            joined = _corrected(guide, values, projection, errors, allowed)
            own = _FIRST_SIGMA * (_LAST_SIGMA / _FIRST_SIGMA) ** (done / (step.rounds - 1))
            affinity = Gaussian([*sigma, *[own] * channels], falloff(self.sigma_spatial))
            values = joined[:, guides:, ...]
            filtered = self.pooled(values, joined, step.radius, affinity, mask=defined)
            del joined  # before the next round makes its own
            values = filtered if earlier is None else _with_momentum(filtered, earlier)
            earlier = filtered
        return values


class _BackProjection(NamedTuple):
    """How the pixels of one step share the errors of their cells' means."""

    means: Array  # those of `low`, in units of its spread
    shrink: Resampling
    enlarge: Resampling
    weights: Array  # of the pixels
    gains: Array  # of the cells: how far each is trusted, over its mean weight

    @fused
    def errors(self, values: Array, gain: float) -> Array:
        """Of the cells: by how much the means of `values` miss those that were given."""
        return gain * self.gains * (self.means - self.shrink(values))

    def corrected(self, values: Array, errors: Array) -> Array:
        return values + self.weights * self.enlarge(errors)


@fused
def _edges(values: Array, defined: Array, radius: Shape) -> Array:
    """The height of the edge at each pixel."""
    least, greatest = bounds(extremes(values, defined, radius))
    return greatest - least


@fused
def _shares(edges: Array, shrink: Resampling, noise: Array, valid: Array) -> tuple[Array, Array]:
    """The weights and gains of a back-projection."""
    height = shrink(edges)
    signal = height**2 + _LEAST_SIGNAL
    trust = signal / (signal + (_EDGE_IN_DEVIATIONS * noise) ** 2)
    gains = trust / (height + _FLAT_WEIGHT)
    gains = gains if valid is None else namespace(edges).where(valid, gains, 0)
    return edges + _FLAT_WEIGHT, gains


@fused
def _corrected(
    guide: Array,
    values: Array,
    projection: _BackProjection,
    errors: Array,
    allowed: Sequence[Array],
) -> Array:
    """The filter's guide: the guide's channels, and then the corrected and clipped values."""
    values = between(projection.corrected(values, errors), *allowed)
    return namespace(values).concat([guide, values], axis=1)


@fused
def _with_momentum(filtered: Array, earlier: Array) -> Array:
    return filtered + _MOMENTUM * (filtered - earlier)


@fused
def _finished(
    values: Array, projection: _BackProjection, errors: Array, wanted: list[slice], unit: Array
) -> Array:
    return select(projection.corrected(values, errors), wanted) * unit


@fused
def _enlarged(values: Array, defined: Array, enlarge: Resampling) -> Array:
    if defined is None:
        return enlarge(values)
    xp = namespace(values)
    weights = enlarge(xp.astype(defined, values.dtype))
    return enlarge(xp.where(defined, values, 0)) / xp.where(weights > 0, weights, 1)


_clipped = fused(between)
