"""Upsampling where it is not known how `low` was made: a blend, weighed by its steps' shape.

A step between point samples falls whole between two pixels. Between means over areas, the pixel
that holds the edge lies part of the way up: the step has a shoulder. A smooth picture has only
shoulders, and no edges for a guide to place, so a spline serves it best. For the same reason the
guided result may leave the spline only as far as `low` bends there.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import reduce
from math import inf, nan, prod
from operator import add

from pacx.affinity import Gaussian
from pacx.image import guiding, holes
from pacx.image.arrays import (
    all_over,
    along,
    between,
    cast,
    clamp,
    dtype_of,
    mean_over,
    namespace,
    planar,
    shape_of,
)
from pacx.image.fusion import fused, fused_reduction
from pacx.image.job import Operation, Region, Survey
from pacx.image.operands import Operands, times
from pacx.image.resampling import Extent, cubic, linear, padded, select, within
from pacx.image.statistics import as_float
from pacx.image.upsampling import area, point
from pacx.spec.geometry import Shape
from pacx.spec.problem import Array

# A change of hue tells of a new object more often than one of brightness, so in a guide of three
# channels it counts this many times as much.
_HUE_WEIGHT = 3.0
_COLOR_SHARE, _COLOR_SHARE_WITH_HUE = 0.09, 0.11  # for the points
_SHARPER = 0.7  # the other sigma_colors, over that of the points
_SMOOTHING = {1: 4, 2: 4, 3: 2}  # by the number of axes: the radius of the filter after the points
_SMOOTHING_FALLOFF = 0.75  # its sigma_spatial, over that
# The shoulders between which the blend goes from points to areas, and from those to the spline:
_TO_AREAS, _TO_SPLINE = (0.0, 0.25), (0.42, 0.62)
_SHARPENING = 0.05  # of the bend, which is taken off before the spline as a mean has smoothed it
_SPLINE_REACH = 3  # in pixels of `low`, with the bend's
_UNBOUNDED = 1e30
_MOST_STEPS = 2**15  # that are looked at on each axis
_ROUNDING = 1e-8  # of the square of the highest step
_RUN = 5  # a step, and two more on either side


def plan(
    small: Shape, shape: Shape, sigma_spatial: object, radius: object, backend: str | None
) -> Operation:
    from_points = point.plan(small, shape, sigma_spatial, radius, backend)
    sigmas = from_points.sigma_spatial
    axes = zip(sigmas, small, shape, strict=True)
    enlarged = tuple([int(sigma > 0 and size < large) for sigma, size, large in axes])
    measured = tuple([axis for axis, size in enumerate(small) if enlarged[axis] and size > _RUN])
    if not measured:
        return from_points
    finest = [area.SIGMA_SPATIAL[len(shape)] * bool(sigma) for sigma in sigmas]
    from_areas = area.plan(small, shape, finest, radius, backend)
    ratio = max([large / size for size, large in zip(small, shape, strict=True)])
    sharpening = _SHARPENING * (1 - ratio**-2)
    return _Blend(shape, backend, sigmas, from_points, from_areas, enlarged, measured, sharpening)


@dataclass(frozen=True)
class _Blend(Operation):
    from_points: point.FromPoints
    from_areas: area.FromAreas
    enlarged: Shape  # 1 for each axis that grows and is not left alone, else 0
    measured: Shape  # those of them on which `low` is long enough to show a step
    sharpening: float

    def default_scale(self, operands: Operands) -> Survey:
        share = _COLOR_SHARE_WITH_HUE if _has_hue(operands.guide) else _COLOR_SHARE
        return guiding.share_of_spread(share, operands)

    def surveys(self, operands: Operands) -> dict[str, Survey]:
        lines = [_lines(a, axis) for axis in self.measured for a in (operands.image, operands.mask)]
        return self.from_areas.surveys(operands) | {"shoulder": Survey(_shoulder, lines)}

    def pixels_at_once(self, image: Array) -> int:
        return self.from_areas.pixels_at_once(image)

    def windows(self, axis: int, span: slice) -> tuple[slice, slice]:
        """The areas reach further than the spline."""
        of_points = self.from_points.windows(axis, self._unsmoothed(axis, span))
        both = zip(of_points, self.from_areas.windows(axis, span), strict=True)
        low, guide = (slice(min(a.start, b.start), max(a.stop, b.stop)) for a, b in both)
        return low, guide

    def fills_from(self, axis: int, pixel: int) -> slice:
        return self.from_points.fills_from(axis, pixel)

    def _unsmoothed(self, axis: int, span: slice) -> slice:
        return self.around(axis, span, _SMOOTHING[len(self.shape)] * self.enlarged[axis])

    def apply(self, operands: Operands, region: Region, dtype: str) -> tuple[Array, Array]:
        guide = guiding.prepared(planar(operands.guide), dtype, self.backend)
        guide = _with_stronger_hue(guide) if _has_hue(guide) else guide
        operands, held = operands._replace(guide=guide), self.windows_of(region)
        sharper = operands._replace(scale=times(operands.scale, _SHARPER))

        # Each pixel chooses its point samples alone, and a small filter evens out the choices.
        wider = tuple([self._unsmoothed(axis, span) for axis, span in enumerate(region)])
        for_points = self.from_points.cut(operands, wider, held)
        sampled, defined = self.from_points.upsampled(for_points, wider, dtype)
        shown = [within(span, window) for span, (_, window) in zip(wider, held, strict=True)]
        guide, sigma = guiding.with_sigma(select(guide, shown), sharper.scale)
        reach = _SMOOTHING[len(region)]
        radius, affinity = times(self.enlarged, reach), Gaussian(sigma, _SMOOTHING_FALLOFF * reach)
        smoothed = self.pooled(sampled, guide, radius, affinity, mask=defined)
        kept = [*map(within, region, wider)]
        sampled, smoothed, defined = (select(each, kept) for each in (sampled, smoothed, defined))

        found = self.from_areas.estimate(self.from_areas.cut(sharper, region, held), region, dtype)
        spline, leeway = self._spline(found, region)
        return _blended(sampled, smoothed, found, spline, leeway, operands.shoulder), defined

    def _spline(self, found: area.Estimate, region: Region) -> tuple[Array, Array]:
        """The region from `low` alone, and how far from that the truth may lie."""
        low = holes.fill(found.low, found.filled, times(self.enlarged, _SPLINE_REACH), self.backend)
        knots, leeway = _knots(low, found.valid, self.enlarged, self.sharpening)
        target = [*map(Extent, self.shape, region)]
        return cubic(found.level, target, low)(knots), linear(found.level, target, low)(leeway)


@fused
def _knots(low: Array, valid: Array, enlarged: Shape, sharpening: float) -> tuple[Array, Array]:
    """The values that the spline passes through, and how much `low` bends at each."""
    xp = namespace(low)
    bends = [_bend(low, axis) for axis, is_enlarged in enumerate(enlarged) if is_enlarged]
    leeway = reduce(add, map(xp.abs, bends))
    leeway = leeway if valid is None else xp.where(valid, leeway, _UNBOUNDED)
    return low - sharpening * reduce(add, bends), leeway


@fused
def _blended(
    sampled: Array,
    smoothed: Array,
    found: area.Estimate,
    spline: Array,
    leeway: Array,
    shoulder: Array,
) -> Array:
    xp, shoulder = namespace(sampled), cast(shoulder, dtype_of(sampled))
    from_areas = between(found.values, found.least, found.greatest)
    guided = smoothed + _ramp(shoulder, *_TO_AREAS) * (from_areas - smoothed)
    detail = between(guided - spline, -leeway, leeway)
    blend = between(
        spline + (1 - _ramp(shoulder, *_TO_SPLINE)) * detail, found.least, found.greatest
    )
    usable = xp.isfinite(blend)  # values near the largest float overflow in it
    usable = usable if found.defined is None else usable & found.defined
    return xp.where(usable, blend, sampled)


@fused
def _with_stronger_hue(guide: Array) -> Array:
    grey = mean_over(guide, 1)
    return grey + _HUE_WEIGHT * (guide - grey)


def _has_hue(guide: Array) -> bool:
    return shape_of(guide)[1] == 3


def _bend(low: Array, axis: int) -> Array:
    """The second difference along a spatial axis. An end has that of its neighbour."""
    size = shape_of(low)[2 + axis]
    if size < 3:
        return namespace(low).zeros_like(low)
    left, middle, right = (along(low, 2 + axis, slice(i, size - 2 + i)) for i in range(3))
    widths = [int(other == axis) for other in range(low.ndim - 2)]
    return padded((left - middle) + (right - middle), widths)


def _ramp(value: Array, start: float, stop: float) -> Array:
    return clamp((value - start) / (stop - start), 0, 1)


def _lines(planes: Array, axis: int) -> Array:
    """Evenly spaced whole lines along a spatial axis, which becomes the first."""
    if planes is None:
        return None
    space, step = shape_of(planes)[2:], 1
    others = [other for other in range(len(space)) if other != axis]
    while prod([-(-space[a] // step) for a in others]) > max(_MOST_STEPS // space[axis], 1):
        step += 1
    spans = [slice(None, None, step if a in others else 1) for a in range(len(space))]
    order = (0, 1, *[2 + a for a in (axis, *others)])
    return namespace(planes).permute_dims(planes[(..., *spans)], order)


def _shoulder(*lines_and_masks: Array) -> Array:
    """How much of a step its larger neighbour has, as `(N, 1, 1, ...)`. High steps count most.

    It is near 0 for point samples, 0.3 for means over blocks and 1 for a smooth picture.
    """
    like, masks = lines_and_masks[0], lines_and_masks[1::2]
    runs = _whole_runs(*map(as_float, lines_and_masks[::2], masks), masks=masks)
    shoulder = _mean_shoulder(runs, _highest(runs))
    return namespace(like).reshape(shoulder, (shape_of(like)[0], *[1] * (like.ndim - 1)))


@fused
def _whole_runs(*lines: Array, masks: tuple[Array, ...]) -> Array:
    """The `_runs` along every axis. One that meets a hole is zero."""
    xp = namespace(lines[0])
    runs = xp.concat([_runs(*pair) for pair in zip(lines, masks, strict=True)], axis=3)
    return xp.where(all_over(xp.abs(runs) < inf, 2), runs, 0)


@fused_reduction
def _highest(runs: Array) -> Array:
    xp = namespace(runs)
    return xp.max(xp.abs(runs), axis=(2, 3), keepdims=True)


@fused_reduction
def _mean_shoulder(runs: Array, highest: Array) -> Array:
    xp = namespace(runs)
    runs = xp.where(runs[:, :, 2:3, :] < 0, -runs, runs) / xp.where(highest > 0, highest, 1)
    far, near = xp.minimum(runs[:, :, 0, :], runs[:, :, 4, :]), runs[:, :, 1::2, :]
    step, slope = runs[:, :, 2, :], clamp(far, 0, inf)
    height = xp.where(step >= xp.max(xp.abs(near), axis=2), clamp(step - slope, 0, inf), 0)
    shared = xp.sum(height * clamp(xp.max(near, axis=2) - slope, 0, inf), axis=(1, 2))
    # Steps that stand out by no more than rounding are those of a plane, which is smooth.
    rounding = _ROUNDING * shape_of(runs)[3]
    return (shared + rounding) / (xp.sum(height * height, axis=(1, 2)) + rounding)


def _runs(values: Array, mask: Array) -> Array:
    """`(N, C, _RUN, places)`: successive differences, which are NaN at a hole."""
    xp, shape = namespace(values), shape_of(values)
    if (valid := holes.valid_pixels(values, mask)) is not None:
        values = xp.where(valid, values, nan)
    steps, count = values[:, :, 1:, ...] - values[:, :, :-1, ...], shape[2] - _RUN
    runs = xp.stack([steps[:, :, i : i + count, ...] for i in range(_RUN)], axis=2)
    return xp.reshape(runs, (*shape[:2], _RUN, count * prod(shape[3:])))
