"""Non-local means: normalised Gaussian pooling that is guided by each pixel's patch.

A patch is described in a fixed basis of small Gaussian bumps: one at its middle in each channel,
and one to either side on each axis in the channels' mean. Afterwards, where more was removed than
noise explains, the excess is given back.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import reduce
from math import inf, sqrt
from operator import add
from typing import Any, NamedTuple

from pacx.affinity import Gaussian
from pacx.image import checks, guiding, holes
from pacx.image.arrays import cast, clamp, dtype_of, is_float, mean_over, namespace, shape_of
from pacx.image.fusion import fused
from pacx.image.job import Job, Operation, Region, Survey, strip_size
from pacx.image.noise import survey_noise
from pacx.image.operands import Operands, arrange
from pacx.image.resampling import padded
from pacx.settings import chosen_backend
from pacx.spec.checks.limits import MIN_SIGMA
from pacx.spec.problem import Array


class _Falloff(NamedTuple):
    sigma: float
    radius: int


class _Sizes(NamedTuple):
    """In pixels, but for `likeness`."""

    bump: _Falloff
    bump_offset: int
    search: _Falloff
    excess: _Falloff
    likeness: float  # the sigma of one channel's patches, in deviations of the noise

    @property
    def patch_radius(self) -> int:
        return self.bump.radius + self.bump_offset


_SIZES = {  # by the number of axes
    1: _Sizes(_Falloff(0.8, 2), 2, _Falloff(6.0, 10), _Falloff(8.0, 10), 1.3),
    2: _Sizes(_Falloff(0.8, 2), 2, _Falloff(3.0, 5), _Falloff(2.5, 4), 0.93),
    3: _Sizes(_Falloff(0.7, 1), 1, _Falloff(1.8, 2), _Falloff(1.5, 2), 0.85),
}
_SIDE_WEIGHT = 0.6  # of the bumps beside the middle


def plan_denoising(
    image: Array,
    *,
    noise: Any,
    mask: Array,
    ndim: object,
    channel_axis: object,
    backend: str | None,
) -> Job:
    operands, arrangement = arrange("image", image, image, mask, None, ndim, channel_axis)
    operands = operands.with_scale("noise", checks.check_noise(noise))
    sizes, has_holes = _SIZES[len(operands.space)], mask is not None or is_float(image)
    sigmas = (sizes.search.sigma,) * len(operands.space)
    operation = _NonLocalMeans(operands.space, chosen_backend(backend), sigmas, sizes, has_holes)
    return Job(operation, operands, arrangement, dtype_of(image))


@dataclass(frozen=True)
class _NonLocalMeans(Operation):
    sizes: _Sizes
    may_have_holes: bool

    def default_scale(self, operands: Operands) -> Survey:
        return survey_noise(operands.image, operands.mask)

    def pixels_at_once(self, image: Array) -> int:
        return strip_size(image)

    def windows(self, axis: int, span: slice) -> tuple[slice, slice]:
        compared = self.sizes.search.radius + self.sizes.patch_radius
        reach = self.sizes.excess.radius + compared * (1 + self.may_have_holes)
        return (self.around(axis, span, reach),) * 2

    def fills_from(self, axis: int, pixel: int) -> slice:
        return self.around(axis, slice(pixel, pixel + 1), self.sizes.search.radius)

    def apply(self, operands: Operands, region: Region, dtype: str) -> tuple[Array, Array]:
        sizes = self.sizes
        valid = holes.valid_pixels(operands.image, operands.mask)
        filling = (sizes.search.radius + sizes.patch_radius,) * len(region)
        image = holes.fill(cast(operands.image, dtype), valid, filling, self.backend)
        noise = operands.scale
        is_number = isinstance(noise, tuple)
        noise = max(noise[0], MIN_SIGMA) if is_number else clamp(cast(noise, dtype), MIN_SIGMA, inf)
        channels = shape_of(image)[1]
        sigmas = [1.0] * channels + [1 / (_SIDE_WEIGHT * sqrt(channels))] * 2 * len(region)
        sigmas = [sizes.likeness * channels ** (1 / 3) * sigma for sigma in sigmas]
        bumps = self._blurred(guiding.in_units(image, noise), sizes.bump, None)
        patches = _patches(bumps, sizes.bump_offset)
        smooth, defined = self._mean(image, patches, sigmas, sizes.search, valid)
        removed, energies = _removed(image, smooth, noise)
        energies = self._blurred(energies, sizes.excess, valid)
        result = _less_noise(image, smooth, valid, noise, removed, energies)
        return self.crop(result, region), self.crop(defined, region)

    def _blurred(self, planes: Array, falloff: _Falloff, valid: Array) -> Array:
        flat = namespace(planes).zeros_like(planes[:1, :1, ...])
        return self._mean(planes, flat, [1.0], falloff, valid)[0]

    def _mean(
        self, planes: Array, guide: Array, sigmas: list[float], falloff: _Falloff, valid: Array
    ) -> tuple[Array, Array]:
        radius = [min(falloff.radius, size - 1) for size in self.shape]
        masking = {"mask": valid, "return_mask": valid is not None}
        found = self.pooled(planes, guide, radius, Gaussian(sigmas, falloff.sigma), **masking)
        return (found, None) if valid is None else found


@fused
def _patches(bumps: Array, offset: int) -> Array:
    grey = bumps if shape_of(bumps)[1] == 1 else mean_over(bumps, 1)
    return namespace(bumps).concat([bumps, *_sides(grey, offset)], axis=1)


@fused
def _removed(image: Array, smooth: Array, noise: Any) -> tuple[list[Array], Array]:
    """What smoothing took, in deviations: its grey and any colours, and the energy of each."""
    xp, channels = namespace(image), shape_of(image)[1]
    removed = guiding.in_units(image - smooth, noise)
    if channels == 1:
        return [removed], removed * removed
    grey = mean_over(removed, 1)
    colours = removed - grey
    of_colours = xp.sum(colours * colours, axis=1, keepdims=True) / (channels - 1)
    return [grey, colours], xp.concat([channels * grey * grey, of_colours], axis=1)


@fused
def _less_noise(
    image: Array, smooth: Array, valid: Array, noise: Any, removed: list[Array], energies: Array
) -> Array:
    """The image less as much of each removed part as the noise explains."""
    energies = clamp(energies, 1, inf)
    explained = reduce(add, [part / energies[:, i : i + 1, ...] for i, part in enumerate(removed)])
    result = image - noise * explained
    return result if valid is None else namespace(image).where(valid, result, smooth)


def _sides(planes: Array, offset: int) -> list[Array]:
    """Each pixel's neighbours that far to either side, on each axis."""
    space = shape_of(planes)[2:]
    wider, middle = (
        padded(planes, [offset] * len(space)),
        [slice(offset, offset + n) for n in space],
    )
    return [
        wider[(..., *middle[:axis], slice(start, start + size), *middle[axis + 1 :])]
        for axis, size in enumerate(space)
        for start in (0, 2 * offset)
    ]
