"""A guide and its `sigma_color`, as the kernels take them."""

from __future__ import annotations

from functools import partial
from typing import Any

from pacx.image import holes
from pacx.image.arrays import cast, clamp, concat, dtype_of, is_float, namespace, shape_of
from pacx.image.fusion import fused
from pacx.image.job import Survey
from pacx.image.noise import survey_noise
from pacx.image.operands import Operands
from pacx.image.statistics import center, centered_integers, is_wide_integer, sample, spread
from pacx.spec.problem import Array

_FILTER_SHARE = 0.1  # of a separate guide's spread
_IN_DEVIATIONS = 1.6  # of the noise, where it is faint beside the picture's contrast
_GROWTH = 20.0  # with the square of the noise over that contrast
_MOST_SIGMAS = 1e15  # as far from everything as infinity is, but its square is finite


def prepared(guide: Array, dtype: str, backend: str | None) -> Array:
    """The guide in `dtype`, finite everywhere, and centred first if `dtype` would lose digits."""
    if is_wide_integer(guide):
        return centered_integers(guide, dtype)
    if not is_float(guide):
        return cast(guide, dtype)
    zero: Any = 0
    if (dtype_of(guide), dtype) == ("float64", "float32"):
        guide, zero = _counted_from(guide, center(guide), dtype)
    guide, radius = cast(guide, dtype), (holes.GUIDE_FILL_RADIUS,) * (guide.ndim - 2)
    return holes.fill(guide, holes.valid_pixels(guide), radius, backend, zero)


@fused
def _counted_from(guide: Array, middle: Array, dtype: str) -> tuple[Array, Array]:
    """The guide less its middle, and what zero has become."""
    return cast(guide - middle, dtype), cast(-middle, dtype)


def filter_sigma(operands: Operands) -> Survey:
    """For the bilateral filter's default `sigma_color`."""
    if operands.guide is not None:
        return share_of_spread(_FILTER_SHARE, operands)
    return survey_noise(operands.image, operands.mask, _sigma_for_noise)


def _sigma_for_noise(noise: Array, contrast: Array, channels: int) -> Array:
    """Strong noise hides the detail that a larger sigma would blur, so it gets more deviations."""
    deviations = _IN_DEVIATIONS + _GROWTH * (noise / contrast) ** 2
    return deviations * noise * channels**0.25


def share_of_spread(share: float, operands: Operands) -> Survey:
    """For a default `sigma_color` that is this share of the guide's spread."""
    is_own = operands.guide is None
    pictures = (operands.image, operands.mask) if is_own else (operands.guide, None)
    return Survey.of(partial(spread, share=share), sample, *pictures)


def with_sigma(guide: Array, scale: Any) -> tuple[Array, Any]:
    """The guide and one sigma for all of its batch: numbers, or an array of one axis."""
    if isinstance(scale, tuple) or shape_of(scale)[0] != 1:
        return with_numbers(guide, scale)
    return guide, namespace(scale).reshape(scale, (-1,))


def with_numbers(guide: Array, scale: Any) -> tuple[Array, tuple[float, ...]]:
    """The guide and plain numbers for its sigmas. It is divided by a scale that is an array."""
    if isinstance(scale, tuple):
        return guide, scale
    return _from_middle(guide, center(guide), scale), (1.0,) * shape_of(guide)[1]


@fused
def _from_middle(guide: Array, middle: Array, unit: Array) -> Array:
    return in_units(guide - middle, unit)


@fused
def in_units(planes: Array, unit: Any) -> Array:
    """Divided by an array, a number, or a tuple of numbers with one for each channel."""
    if isinstance(unit, tuple):
        if len({*unit}) == 1:
            return in_units(planes, unit[0])
        return concat([in_units(planes[:, i : i + 1, ...], u) for i, u in enumerate(unit)], 1)
    unit = unit if isinstance(unit, float) else cast(unit, dtype_of(planes))
    return clamp(planes / unit, -_MOST_SIGMAS, _MOST_SIGMAS)
