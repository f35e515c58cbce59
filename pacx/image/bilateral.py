"""The joint bilateral filter: normalised Gaussian pooling."""

from __future__ import annotations

from dataclasses import dataclass
from math import ceil
from typing import Any

import numpy as np

from pacx import api
from pacx.affinity import Gaussian
from pacx.image import holes
from pacx.image.job import Job, Operation, Region, with_holes
from pacx.image.operands import Operands, arrange
from pacx.image.toolkit import Toolkit, dtype_of, is_float
from pacx.settings import chosen_backend
from pacx.spec.checks import image as checks
from pacx.spec.geometry import Shape
from pacx.spec.problem import Array

_RADIUS_IN_SIGMAS = 2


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
) -> Job:
    guide = image if guide is None else guide
    operands, axis = arrange("image", image, guide, mask, sigma_color, ndim, channel_axis)
    space = operands.space
    checks.check_same_space("image", space, operands.guide_space)
    sigmas = checks.check_sigma_spatial(sigma_spatial, len(space))
    if radius is None:
        radii = tuple([ceil(_RADIUS_IN_SIGMAS * sigma) for sigma in sigmas])
    else:
        radii = checks.check_radius(radius, len(space))
    border = checks.check_mode(mode)
    if border == "inside":
        radii = tuple([min(r, size - 1) for r, size in zip(radii, space, strict=True)])
    checks.check_window(radii, "sigma_spatial" if radius is None else "radius")
    mends = operands.guide is not None and is_float(guide)
    operation = _Filter(space, chosen_backend(backend), sigmas, radii, border, mends)
    return Job(operation, operands, axis, dtype_of(image))


@dataclass(frozen=True)
class _Filter(Operation):
    COLOR_SHARE = 0.1

    sigma_spatial: tuple[float, ...]
    radius: Shape
    mode: str
    mends_guide: bool

    def windows(self, axis: int, span: slice) -> tuple[slice, slice]:
        reach = self.radius[axis] + self.mends_guide * holes.MENDING_RADIUS
        return (self.around(axis, span, reach),) * 2

    def apply(self, kit: Toolkit, operands: Operands, region: Region, dtype: str) -> Array:
        image, guide, mask, sigma_color = operands
        valid = holes.valid_pixels(kit, image, mask)
        if guide is None:
            # A hole has no colour to compare its neighbours with, so it gets their mean.
            image = guide = holes.fill(kit, image, valid, self.radius, dtype, self.backend)
        else:
            image, guide = (
                kit.cast(image, dtype),
                holes.mended_guide(kit, guide, dtype, self.backend),
            )
        image, guide, valid = (self._extended(kit, planes) for planes in (image, guide, valid))
        result, defined = api.pool(
            image,
            guide,
            [2 * r + 1 for r in self.radius],
            padding="same" if self.mode == "inside" else 0,
            affinity=Gaussian(sigma_color, self.sigma_spatial),
            normalize=True,
            mask=valid,
            return_mask=True,
            backend=self.backend,
        )
        return self.crop(with_holes(kit, result[0], defined[0]), region)

    def _extended(self, kit: Toolkit, planes: Array) -> Array:
        """As a batch of one, with the border that `mode` asks for."""
        if planes is None:
            return None
        if self.mode != "inside":
            mode: Any = self.mode
            sizes = zip(planes.shape[1:], self.radius, strict=True)
            planes = kit.select(planes, [np.pad(np.arange(size), r, mode) for size, r in sizes])
        return planes[None]
