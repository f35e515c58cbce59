"""Joint bilateral upsampling: normalised transposed pooling, by any ratio."""

from __future__ import annotations

from dataclasses import dataclass
from math import ceil
from typing import Any, NamedTuple

import numpy as np

from pacx import api
from pacx.affinity import Gaussian
from pacx.image import holes
from pacx.image.job import Job, Operation, Region, with_holes
from pacx.image.operands import Operands, arrange
from pacx.image.toolkit import Toolkit, dtype_of
from pacx.settings import chosen_backend
from pacx.spec.checks import image as checks
from pacx.spec.geometry import Shape
from pacx.spec.problem import Array

# Defaults, in pixels of the small picture.
_SIGMA_SPATIAL = 0.6
_LEAST_RADIUS = 2
_RADIUS_IN_SIGMAS = 2


class _Grid(NamedTuple):
    """One axis, divided into `stride` slots for each pixel of the small picture.

    Transposed pooling needs a whole stride. At a whole ratio the slots are the guide's pixels.
    Otherwise they are a little finer: each slot shows the nearest guide pixel, and each result is
    read from the nearest slot, which shows that very pixel. Only distances are rounded.
    """

    low: int
    high: int

    @property
    def stride(self) -> int:
        return -(-self.high // self.low)

    @property
    def offset(self) -> int:
        """The slot of the small picture's first pixel."""
        return (self.stride - 1) // 2

    @property
    def slots_per_pixel(self) -> float:
        return self.stride * self.low / self.high

    def slot_of(self, pixel: Any) -> Any:
        """`((pixel + 1/2) / ratio - 1/2) * stride + offset`, with halves rounded up."""
        twice = (2 * pixel + 1) * self.low * self.stride - self.high * self.stride
        return (twice + self.high) // (2 * self.high) + self.offset

    def pixel_of(self, slot: Any) -> Any:
        """The inverse of `slot_of`, with halves rounded down."""
        twice = (2 * (slot - self.offset) + self.stride) * self.high
        return np.clip((twice - 1) // (2 * self.low * self.stride), 0, self.high - 1)


def plan_upsampling(
    low: Array,
    guide: Array,
    *,
    sigma_color: Any,
    sigma_spatial: object,
    radius: object,
    mask: Array,
    ndim: object,
    channel_axis: object,
    backend: str | None,
) -> Job:
    operands, axis = arrange("low", low, guide, mask, sigma_color, ndim, channel_axis)
    checks.check_enlargement(operands.space, operands.guide_space)
    grids = tuple(map(_Grid, operands.space, operands.guide_space))
    if sigma_spatial is None:
        sigmas = [_SIGMA_SPATIAL * grid.stride for grid in grids]
    else:
        given = checks.check_sigma_spatial(sigma_spatial, len(grids))
        sigmas = [sigma * grid.slots_per_pixel for sigma, grid in zip(given, grids, strict=True)]
    radii = _default_radii(grids, sigmas) if radius is None else _given_radii(grids, radius)
    shape, backend = operands.guide_space, chosen_backend(backend)
    return Job(
        _Upsampling(shape, backend, grids, tuple(sigmas), radii), operands, axis, dtype_of(low)
    )


def _default_radii(grids: tuple[_Grid, ...], sigmas: list[float]) -> Shape:
    """In slots. At a huge ratio the window gives up its margin before it is refused."""
    for least in (_LEAST_RADIUS, 1.5, 1, 0):
        radii = tuple(
            min(
                ceil(max(least * g.stride, _RADIUS_IN_SIGMAS * sigma, g.stride // 2)),
                g.low * g.stride - 1,
            )
            for g, sigma in zip(grids, sigmas, strict=True)
        )
        if checks.window_fits(radii):
            break
    return checks.check_window(radii, "this ratio and sigma_spatial")


def _given_radii(grids: tuple[_Grid, ...], radius: object) -> Shape:
    """In slots."""
    pairs = list(zip(checks.check_radius(radius, len(grids)), grids, strict=True))
    radii = tuple([min(ceil(r * g.slots_per_pixel), g.low * g.stride - 1) for r, g in pairs])
    least = tuple([grid.stride // 2 for grid in grids])
    if any(r < needed for r, needed in zip(radii, least, strict=True)):
        raise ValueError(
            f"radius is {radius}, expected at least {least}: it is in guide pixels, and every "
            "window must reach a pixel of low"
        )
    return checks.check_window(radii, "radius")


@dataclass(frozen=True)
class _Upsampling(Operation):
    COLOR_SHARE = 0.125

    grids: tuple[_Grid, ...]
    sigma_spatial: tuple[float, ...]  # in slots
    radius: Shape  # in slots

    def windows(self, axis: int, span: slice) -> tuple[slice, slice]:
        grid, radius = self.grids[axis], self.radius[axis]
        first = max((grid.slot_of(span.start) - radius) // grid.stride, 0)
        stop = min((grid.slot_of(span.stop - 1) + radius) // grid.stride + 1, grid.low)
        ends = [int(grid.pixel_of(slot)) for slot in (first * grid.stride, stop * grid.stride - 1)]
        shown = slice(ends[0], ends[1] + 1)
        return slice(first, stop), self.around(axis, shown, holes.MENDING_RADIUS)

    def apply(self, kit: Toolkit, operands: Operands, region: Region, dtype: str) -> Array:
        low, guide, mask, sigma_color = operands
        shown, kept = [], []
        for axis, (grid, span) in enumerate(zip(self.grids, region, strict=True)):
            cells, pixels = self.windows(axis, span)
            slots = np.arange(cells.start * grid.stride, cells.stop * grid.stride)
            shown.append(grid.pixel_of(slots) - pixels.start)
            kept.append(grid.slot_of(np.arange(span.start, span.stop)) - slots[0])
        valid = holes.valid_pixels(kit, low, mask)
        if guide is None:
            guide = holes.fill(kit, low, valid, self.radius, dtype, self.backend)
        else:
            guide = holes.mended_guide(kit, guide, dtype, self.backend)
        result, defined = api.pool_transpose(
            kit.cast(low, dtype)[None],
            kit.select(guide, shown)[None],
            [2 * r + 1 for r in self.radius],
            stride=[grid.stride for grid in self.grids],
            padding=[r - grid.offset for r, grid in zip(self.radius, self.grids, strict=True)],
            output_padding=[grid.stride - 1 - 2 * grid.offset for grid in self.grids],
            affinity=Gaussian(sigma_color, self.sigma_spatial),
            normalize=True,
            mask=None if valid is None else valid[None],
            return_mask=True,
            backend=self.backend,
        )
        return kit.select(with_holes(kit, result[0], defined[0]), kept)
