"""The joint bilateral filter: normalised Gaussian pooling."""

from __future__ import annotations

from dataclasses import dataclass
from math import ceil, prod
from typing import Any

from pacx import api
from pacx.affinity import Gaussian
from pacx.image import checks, guiding, holes
from pacx.image.arrays import cast, dtype_of, is_float, namespace, positions, shape_of
from pacx.image.fusion import fused
from pacx.image.job import Job, Operation, Region, Survey, falloff, in_order_of
from pacx.image.operands import Operands, arrange
from pacx.image.resampling import select
from pacx.image.wide_filter import WideFilter
from pacx.settings import chosen_backend
from pacx.spec.checks.values import check_flag
from pacx.spec.geometry import Shape
from pacx.spec.problem import Array

_RADIUS_IN_SIGMAS = 2
_WHOLE_IN_SIGMAS = 3  # the radius that stands for none
_CHANNELS_OF_A_WEIGHT = 4  # how many take as long as a tap's weight does


def plan_filter(
    image: Array,
    guide: Array,
    *,
    sigma_color: Any,
    sigma_spatial: object,
    radius: object,
    mode: object,
    mask: Array,
    ndim: object,
    channel_axis: object,
    backend: str | None,
    exact: object = True,
) -> Job:
    guide = image if guide is None else guide
    operands, arrangement = arrange("image", image, guide, mask, sigma_color, ndim, channel_axis)
    space = operands.space
    checks.check_like_guide("spatial", "image", space, operands.guide_space)
    sigmas = checks.check_sigma_spatial(sigma_spatial, len(space))
    border, is_exact = checks.check_mode(mode), check_flag("exact", exact)
    if not is_exact:
        checks.check_approximable(len(space), radius, border)
    if radius is None:
        reach = _RADIUS_IN_SIGMAS if is_exact else _WHOLE_IN_SIGMAS
        radii = tuple([ceil(reach * sigma) for sigma in sigmas])
    else:
        radii = checks.check_radius(radius, len(space))
    radii = tuple([r if sigma else 0 for r, sigma in zip(radii, sigmas, strict=True)])
    if border == "inside":
        radii = tuple([min(r, size - 1) for r, size in zip(radii, space, strict=True)])
    if not is_exact:
        wide = WideFilter(space, chosen_backend(backend), sigmas)
        channels, guides = shape_of(operands.image)[1], shape_of(operands.guide_or_image)[1]
        work = prod([2 * r + 1 for r in radii]) * (channels + guides + _CHANNELS_OF_A_WEIGHT)
        if wide.work(channels, guides) < work or not checks.window_fits(radii):
            return Job(wide, operands, arrangement, dtype_of(image))
    checks.check_window(radii, "sigma_spatial" if radius is None else "radius")
    may_have_gaps = operands.guide is not None and is_float(guide)
    operation = _Filter(space, chosen_backend(backend), sigmas, radii, border, may_have_gaps)
    return Job(operation, operands, arrangement, dtype_of(image))


@dataclass(frozen=True)
class _Filter(Operation):
    radius: Shape
    mode: str
    guide_may_have_gaps: bool

    def default_scale(self, operands: Operands) -> Survey:
        return guiding.filter_sigma(operands)

    def windows(self, axis: int, span: slice) -> tuple[slice, slice]:
        reach = self.radius[axis] + self.guide_may_have_gaps * holes.GUIDE_FILL_RADIUS
        return (self.around(axis, span, reach),) * 2

    def fills_from(self, axis: int, pixel: int) -> slice:
        return self.around(axis, slice(pixel, pixel + 1), self.radius[axis])

    def apply(self, operands: Operands, region: Region, dtype: str) -> tuple[Array, Array]:
        valid = holes.valid_pixels(operands.image, operands.mask)
        image = cast(operands.image, dtype)
        if operands.guide is None:
            # A hole has no colour to compare its neighbours with, so it gets their mean.
            image = guide = holes.fill(image, valid, self.radius, self.backend)
        else:
            guide = guiding.prepared(operands.guide, dtype, self.backend)
        guide, sigma = guiding.with_sigma(guide, operands.scale)
        extended = self._extended(image)
        found = in_order_of(
            api.pool,
            extended,
            extended if guide is image else self._extended(guide),
            [2 * r + 1 for r in self.radius],
            padding="same" if self.mode == "inside" else 0,
            affinity=Gaussian(sigma, falloff(self.sigma_spatial)),
            normalize=True,
            mask=None if valid is None else self._extended(valid),
            return_mask=valid is not None,
            backend=self.backend,
        )
        result, defined = (found, None) if valid is None else found
        return self.crop(result, region), self.crop(defined, region)

    @fused
    def _extended(self, planes: Array) -> Array:
        """With the border that `mode` asks for."""
        if self.mode == "inside":
            return planes
        indices = [
            _mirrored(positions(slice(-r, size + r), planes), size, self.mode)
            for size, r in zip(shape_of(planes)[2:], self.radius, strict=True)
        ]
        return select(planes, indices)


def _mirrored(index: Array, size: int, mode: str) -> Array:
    """The pixel that `numpy.pad` puts at each index. `select` itself repeats the edge."""
    if mode == "edge" or size == 1:
        return index
    twice_the_mirror = 2 * size - 1 if mode == "symmetric" else 2 * size - 2
    index = index % (twice_the_mirror + (mode == "symmetric"))
    return namespace(index).minimum(index, twice_the_mirror - index)
