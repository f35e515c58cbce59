"""Upsampling from point samples: one normalised pooling, by any ratio."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from math import ceil, inf, prod
from typing import Any, NamedTuple

from pacx import api
from pacx.affinity import Gaussian
from pacx.image import checks, guiding, holes
from pacx.image.arrays import (
    cast,
    dtype_of,
    is_cuda,
    namespace,
    peek_all,
    positions,
    shape_of,
    table_for,
)
from pacx.image.fusion import fused
from pacx.image.job import Operation, Region, Survey, in_order_of, strip_size
from pacx.image.operands import Operands
from pacx.image.resampling import Extent, select, within
from pacx.spec.geometry import Shape
from pacx.spec.problem import Array

_COLOR_SHARE = 0.125
# Defaults, in pixels of the small picture.
_SIGMA_SPATIAL = 0.6
_LEAST_RADIUS = 2
_RADIUS_IN_SIGMAS = 2

_RESULT_OVER_LOGITS = 8  # in size, from which on the logits count as small
_MANY_CHANNELS_ON_A_GPU = 128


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
    def is_whole(self) -> bool:
        return self.high % self.low == 0

    @property
    def slots_per_pixel(self) -> float:
        return self.stride * self.low / self.high

    def slot_of(self, pixel: Any) -> Any:
        """`((pixel + 1/2) / ratio - 1/2) * stride + offset`, with halves rounded up."""
        twice = (2 * pixel + 1) * self.low * self.stride - self.high * self.stride
        return (twice + self.high) // (2 * self.high) + self.offset

    def pixel_of(self, slot: Any) -> Any:
        """The inverse of `slot_of`, with halves rounded down. It may lie beyond the ends."""
        twice = (2 * (slot - self.offset) + self.stride) * self.high
        return (twice - 1) // (2 * self.low * self.stride)


def plan(
    small: Shape, shape: Shape, sigma_spatial: object, radius: object, backend: str | None
) -> FromPoints:
    grids = tuple(map(_Grid, small, shape))
    if sigma_spatial is None:
        in_pixels = tuple([_SIGMA_SPATIAL * grid.high / grid.low for grid in grids])
        sigmas = [_SIGMA_SPATIAL * grid.stride for grid in grids]
    else:
        in_pixels = checks.check_sigma_spatial(sigma_spatial, len(grids))
        sigmas = [s * grid.slots_per_pixel for s, grid in zip(in_pixels, grids, strict=True)]
    radii = _default_radii(grids, sigmas) if radius is None else _given_radii(grids, radius)
    # An axis that is left alone reaches only the nearest pixel of low, so any falloff will do.
    radii = tuple([r if s else g.stride // 2 for r, s, g in zip(radii, sigmas, grids, strict=True)])
    sigmas = [sigma or grid.stride for sigma, grid in zip(sigmas, grids, strict=True)]
    return FromPoints(shape, backend, in_pixels, grids, tuple(sigmas), radii)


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
class FromPoints(Operation):
    grids: tuple[_Grid, ...]
    sigma_in_slots: tuple[float, ...]
    radius: Shape  # in slots

    def default_scale(self, operands: Operands) -> Survey:
        return guiding.share_of_spread(_COLOR_SHARE, operands)

    def windows(self, axis: int, span: slice) -> tuple[slice, slice]:
        grid, radius = self.grids[axis], self.radius[axis]
        first = max((grid.slot_of(span.start) - radius) // grid.stride, 0)
        stop = min((grid.slot_of(span.stop - 1) + radius) // grid.stride + 1, grid.low)
        shown = slice(grid.pixel_of(first * grid.stride), grid.pixel_of(stop * grid.stride - 1) + 1)
        return slice(first, stop), self.around(axis, shown, holes.GUIDE_FILL_RADIUS)

    def fills_from(self, axis: int, pixel: int) -> slice:
        grid, radius = self.grids[axis], self.radius[axis]
        slot = grid.slot_of(pixel) - grid.offset
        return slice(max(-((radius - slot) // grid.stride), 0), (slot + radius) // grid.stride + 1)

    @property
    def _is_whole(self) -> bool:
        return all(grid.is_whole for grid in self.grids)

    def pixels_at_once(self, image: Array) -> int | None:
        return None if self._is_whole or self._goes_by_cells(image) else strip_size(image)

    def _goes_by_cells(self, low: Array) -> bool:
        """Windows of cells are the faster way, but need a logit for each tap of each pixel.

        That must take less memory than a copy of the result in slots, or little if there is none.
        On a GPU slots have the faster kernel, and lose only to a large copy.
        """
        channels = shape_of(low)[1]
        if is_cuda(low):
            return not self._is_whole and channels >= _MANY_CHANNELS_ON_A_GPU
        taps = prod([2 * (r // g.stride) + 1 for r, g in zip(self.radius, self.grids, strict=True)])
        return channels >= taps * (_RESULT_OVER_LOGITS if self._is_whole else 1)

    def apply(self, operands: Operands, region: Region, dtype: str) -> tuple[Array, Array]:
        guide = operands.guide
        # Bytes are a quarter as much to gather, and the kernels widen them.
        if guide is not None and (shape_of(guide)[0] != 1 or dtype_of(guide) != "uint8"):
            guide = guiding.prepared(guide, dtype, self.backend)
        return self.upsampled(operands._replace(guide=guide), region, dtype)

    def upsampled(self, operands: Operands, region: Region, dtype: str) -> tuple[Array, Array]:
        """`apply`, with a guide that is `prepared` already."""
        low, valid = cast(operands.image, dtype), holes.valid_pixels(operands.image, operands.mask)
        guide = operands.guide
        if guide is None:
            guide = holes.fill(low, valid, self.radius, self.backend)
        guide, sigma = guiding.with_sigma(guide, operands.scale)
        options = {"normalize": True, "mask": valid, "return_mask": True, "backend": self.backend}
        pool = self._by_cells if self._goes_by_cells(low) else self._by_slots
        (result, defined), kept = pool(low, guide, sigma, region, options)
        return select(result, kept), None if peek_all(defined) else select(defined, kept)

    def _by_slots(
        self, low: Array, guide: Array, sigma: Any, region: Region, options: dict[str, Any]
    ) -> tuple[Any, list[Any]]:
        """A result for every slot, and where the region's lie among them."""
        shown, kept = self._slots(low, region)
        pool = partial(in_order_of, api.pool_transpose) if self._is_whole else api.pool_transpose
        found = pool(
            low,
            select(guide, shown),
            [2 * r + 1 for r in self.radius],
            stride=[grid.stride for grid in self.grids],
            padding=[r - grid.offset for r, grid in zip(self.radius, self.grids, strict=True)],
            output_padding=[grid.stride - 1 - 2 * grid.offset for grid in self.grids],
            affinity=Gaussian(sigma, self.sigma_in_slots),
            **options,
        )
        return found, kept

    @fused
    def _slots(self, like: Array, region: Region) -> tuple[list[Any], list[Any]]:
        """On each axis, the guide's pixel that each slot shows, and the slot of each result."""
        shown: list[Any] = []
        kept: list[Any] = []
        for axis, (grid, span) in enumerate(zip(self.grids, region, strict=True)):
            cells, pixels = self.windows(axis, span)
            slots = slice(cells.start * grid.stride, cells.stop * grid.stride)
            if grid.is_whole:
                shown.append(within(slots, pixels))
                kept.append(within(span, slots))
            else:
                shown.append(grid.pixel_of(positions(slots, like)) - pixels.start)
                kept.append(grid.slot_of(positions(span, like)) - slots.start)
        return shown, kept

    def _by_cells(
        self, low: Array, guide: Array, sigma: Any, region: Region, options: dict[str, Any]
    ) -> tuple[Any, list[Any]]:
        """The same means, made only for the guide's pixels: distances in slots become logits."""
        rank, (logits, samples, centers, kept) = len(region), self._cells(low, region)
        found = in_order_of(
            api.pool,
            low,
            select(guide, samples),
            shape_of(logits)[2 : 2 + rank],
            size=shape_of(logits)[2 + rank :],
            center=select(guide, centers),
            logits=logits,
            affinity=Gaussian(sigma),
            **options,
        )
        return found, kept

    @fused
    def _cells(self, like: Array, region: Region) -> tuple[Array, list[Any], list[Any], list[Any]]:
        """The logits, and on each axis the guide's pixels of the cells, of the outputs that the
        cells cover, and which of those outputs are the region's."""
        xp, rank = namespace(like), len(region)
        logits: Any = 0
        samples, centers, kept = [], [], []
        for axis, (grid, span) in enumerate(zip(self.grids, region, strict=True)):
            cells, window = self.windows(axis, span)
            pixels = Extent(grid.low, cells).at(grid.high).span
            slots = positions(cells, like) * grid.stride + grid.offset
            samples.append(grid.pixel_of(slots) - window.start)
            centers.append(within(pixels, window))
            kept.append(within(span, pixels))
            along = self._logits(axis, cells, pixels, like)
            shape = [1] * (2 + 2 * rank)
            shape[2 + axis], shape[2 + rank + axis] = shape_of(along)
            logits = logits + xp.reshape(along, tuple(shape))
        return logits, samples, centers, kept

    def _logits(self, axis: int, cells: slice, pixels: slice, like: Array) -> Array:
        """`(taps, pixels)` on one axis, for windows of cells as `pool` lays them."""
        grid, radius = self.grids[axis], self.radius[axis]
        count, size = cells.stop - cells.start, pixels.stop - pixels.start
        # How many slots a pixel may lie from its window's middle. Part of an axis is a little
        # stretched, since its cells do not end where pixels do.
        off_middle = grid.stride // 2 + 3 * (count < grid.low and not grid.is_whole)
        reach = (radius + off_middle) // grid.stride
        pixel = positions(pixels, like)[None, :]
        middle = (2 * (pixel - pixels.start) + 1) * count // (2 * size) + cells.start
        cell = middle + positions(slice(-reach, reach + 1), like)[:, None]
        distance = cell * grid.stride + grid.offset - grid.slot_of(pixel)
        falloff = -0.5 * (cast(distance, dtype_of(like)) / self.sigma_in_slots[axis]) ** 2
        return table_for(like, namespace(falloff).where(abs(distance) <= radius, falloff, -inf))
