"""Robust figures of a picture's values, from a sample: their center, spread and white noise.

Each item of a batch has its own figures. Nothing here reads a value on the host.
"""

from __future__ import annotations

import operator
from functools import reduce
from itertools import product
from math import inf, prod

from pacx.image.arrays import (
    any_over,
    cast,
    clamp,
    dtype_of,
    mean_over,
    namespace,
    shape_of,
    sort,
    take_along,
)
from pacx.image.fusion import fused, fused_reduction
from pacx.image.holes import valid_pixels
from pacx.spec.problem import Array

_SAMPLES_FOR_A_SPREAD = 2**15
_SAMPLES_FOR_NOISE = 2**12
_SAMPLES_FOR_A_CENTER = 2**10
_TRIM_ONE_IN = 50
_WIDE_INTEGERS = ("int32", "uint32", "int64", "uint64")
_DIGIT = 2**16
_LOWER_QUARTILE = 0.3186  # of the magnitudes of standard normal numbers


def sample(planes: Array, most: int = _SAMPLES_FOR_A_SPREAD) -> Array:
    """A regular grid of pixels. It depends on the shape alone, so chunks do not change it."""
    space, step = shape_of(planes)[2:], 1
    while prod([-(-size // step) for size in space]) > most:
        step += 2  # odd, so that both fields of a mosaic or an interlaced frame are seen
    return planes[(..., *(slice(min(step, size) // 2, None, step) for size in space))]


def spread(planes: Array, mask: Array, share: float = 1.0) -> Array:
    """The diagonal of the box that holds the valid values, outliers aside, as `(N, 1, 1, ...)`.

    Each channel loses 2% at each end, counted among the values that differ from its median, so a
    small object on a blank background keeps its contrast. A constant picture has a spread of 1.
    """
    ends = _ends(_valid_rows(as_float(planes, mask), mask))
    return _per_pixel(_diagonal(ends, share), planes)


@fused_reduction
def _ends(rows: Array) -> Array:
    """Each channel's two lower ends and its two upper ones: without the outliers, and with them."""
    xp, ranked, is_valid = namespace(rows), sort(rows), rows < inf
    count = _count(is_valid)
    varied = _count((rows != _at(ranked, count // 2)) & is_valid)
    trim = (varied + (_TRIM_ONE_IN - 1)) // _TRIM_ONE_IN
    trims = xp.concat([trim, xp.zeros_like(trim)], axis=2)
    return _at(ranked, xp.concat([trims, count - 1 - trims], axis=2))


@fused
def _diagonal(ends: Array, share: float) -> Array:
    xp = namespace(ends)
    widths = clamp(ends[..., 2:] - ends[..., :2], 0, inf)
    trimmed, whole = widths[..., :1], widths[..., 1:]
    sides = xp.where(any_over(trimmed > 0, 1), trimmed, whole)  # outliers may be all there is
    sides = xp.where(any_over(sides > 0, 1), sides, 1)
    # The longest is divided out first, or values in small or large units would overflow.
    longest = xp.max(sides, axis=1, keepdims=True)
    return share * (longest * xp.sqrt(xp.sum((sides / longest) ** 2, axis=1, keepdims=True)))


@fused
def sample_blocks(planes: Array) -> Array:
    """A grid of blocks of 2 x 2 pixels, with their four corners one after another on the last axis.

    An array too thin for that gives blocks that are flat along its thin axes.
    """
    halves = [
        (slice(None, -1), slice(1, None)) if size > 1 else (slice(None),) * 2
        for size in (1, *shape_of(planes)[2:])[-2:]
    ]
    corners = [planes[(..., *corner[-(planes.ndim - 2) :])] for corner in product(*halves)]
    samples = [sample(corner, _SAMPLES_FOR_NOISE) for corner in corners]
    return namespace(planes).concat(samples, axis=-1)


def white_noise(blocks: Array, mask: Array) -> Array:
    """The deviation of noise that is independent from pixel to pixel, as `(N, 1, 1, ...)`.

    It is read from how far the flattest quarter of `sample_blocks` lie from any plane.
    """
    quartiles = _quantile(_mixed_differences(as_float(blocks, mask), mask), 4)
    return _per_pixel(mean_over(quartiles, 1), blocks) / _LOWER_QUARTILE


@fused
def _mixed_differences(values: Array, mask: Array) -> Array:
    """How far each block lies from any plane, as `_valid_rows`."""
    xp, width = namespace(values), shape_of(values)[-1] // 4
    spans = [slice(corner * width, (corner + 1) * width) for corner in range(4)]
    valid = valid_pixels(values, mask)
    if valid is not None:
        values = xp.where(valid, values, 0)
        valid = reduce(operator.and_, [valid[..., span] for span in spans])
    a, b, c, d = (values[..., span] for span in spans)
    return _valid_rows(xp.abs((a - b) - (c - d)) / 2, valid)


def center(planes: Array) -> Array:
    """About the median of each channel's finite values, as `(N, C, 1, ...)`."""
    rows = _valid_rows(sample(planes, _SAMPLES_FOR_A_CENTER), None)
    return _per_pixel(_quantile(rows, 2), planes)


def as_float(samples: Array, mask: Array) -> Array:
    """In float32 at least, with the same differences between the valid values."""
    if is_wide_integer(samples):
        return centered_integers(samples, "float32", mask)
    return _as_float(samples)


def is_wide_integer(planes: Array) -> bool:
    """Whether float32 may be unable to tell neighbouring values apart."""
    return dtype_of(planes) in _WIDE_INTEGERS


def centered_integers(planes: Array, dtype: str, mask: Array = None) -> Array:
    """Wide integers less about their median, rounded to `dtype` only after the subtraction.

    With a mask, it is the median of all the valid values, so give it only a sample.
    """
    samples = sample(planes, _SAMPLES_FOR_A_CENTER) if mask is None else planes
    return _difference(planes, _per_pixel(_integer_median(samples, mask), planes), dtype)


@fused
def _difference(planes: Array, middle: Array, dtype: str) -> Array:
    planes = _signed(planes)
    # In two digits, since the whole difference may overflow.
    high, low = planes // _DIGIT - middle // _DIGIT, planes % _DIGIT - middle % _DIGIT
    return cast(high, dtype) * _DIGIT + cast(low, dtype)


def _signed(planes: Array) -> Array:
    """Integers in the signed range, in the same order."""
    if not dtype_of(planes).startswith("u"):
        return planes
    planes = cast(planes, dtype_of(planes)[1:])
    return planes ^ int(namespace(planes).iinfo(planes.dtype).min)


@fused_reduction
def _integer_median(planes: Array, mask: Array) -> Array:
    """Of the `_signed` values."""
    xp, rows = namespace(planes), _rows(_signed(planes))
    if mask is None:
        return sort(rows)[..., shape_of(rows)[2] // 2]
    valid = cast(_rows(mask), "bool")
    ranked = sort(xp.where(valid, rows, int(xp.iinfo(rows.dtype).max)))
    return take_along(ranked, xp.broadcast_to(_count(valid) // 2, (*shape_of(rows)[:2], 1)))


@fused
def _valid_rows(planes: Array, mask: Array) -> Array:
    """`(N, C, pixels)` in float32 at least, with infinity for each pixel that is missing."""
    rows = _rows(planes)
    valid, values = valid_pixels(rows, _rows(mask)), _as_float(rows)
    return values if valid is None else namespace(planes).where(valid, values, inf)


@fused_reduction
def _quantile(rows: Array, one_in: int) -> Array:
    """Of `_valid_rows`: the value that has one in so many below it."""
    return _at(sort(rows), _count(rows < inf) // one_in)


def _count(flags: Array) -> Array:
    xp = namespace(flags)
    return xp.sum(cast(flags, "int32"), axis=2, dtype=xp.int32, keepdims=True)


def _at(ranked: Array, rank: Array) -> Array:
    """The value of that rank in each channel, or 0 if there is none."""
    xp = namespace(ranked)
    inside = clamp(rank, 0, shape_of(ranked)[2] - 1)
    shape = (*shape_of(ranked)[:2], shape_of(rank)[-1])
    values = take_along(ranked, xp.broadcast_to(inside, shape))
    return xp.where(values < inf, values, 0)


def _as_float(planes: Array) -> Array:
    return cast(planes, "float64" if dtype_of(planes) == "float64" else "float32")


def _rows(planes: Array) -> Array:
    if planes is None:
        return None
    return namespace(planes).reshape(planes, (*shape_of(planes)[:2], prod(shape_of(planes)[2:])))


def _per_pixel(values: Array, planes: Array) -> Array:
    return namespace(values).reshape(values, (*shape_of(values)[:2], *[1] * (planes.ndim - 2)))
