"""Missing pixels: finding them, and giving a guide a value where it has none."""

from __future__ import annotations

from pacx import api
from pacx.affinity import Gaussian
from pacx.image.toolkit import Toolkit, is_float
from pacx.spec.geometry import Shape
from pacx.spec.problem import Array

# How far a separate guide's gaps are mended. Deeper inside a gap the guide is flat.
MENDING_RADIUS = 2


def valid_pixels(kit: Toolkit, planes: Array, mask: Array = None) -> Array:
    """`(1, *space)`: true where unmasked and finite in every channel. None: true everywhere."""
    valid = None if mask is None else mask != 0
    if is_float(planes):
        finite = kit.xp.isfinite(planes).all(axis=0, keepdims=True)
        valid = finite if valid is None else valid & finite
    return None if valid is None or kit.surely_all(valid) else valid


def mended_guide(kit: Toolkit, guide: Array, dtype: str, backend: str | None) -> Array:
    """The guide in `dtype`, and finite everywhere."""
    radius = (MENDING_RADIUS,) * (guide.ndim - 1)
    return fill(kit, guide, valid_pixels(kit, guide), radius, dtype, backend)


def fill(
    kit: Toolkit, planes: Array, valid: Array, radius: Shape, dtype: str, backend: str | None
) -> Array:
    """Sets each pixel that is not valid to a Gaussian mean of the valid ones near it, or to 0."""
    xp, planes = kit.xp, kit.cast(planes, dtype)
    if valid is None:
        return planes
    weights = kit.cast(valid, dtype)
    sums = xp.concatenate([xp.where(valid, planes, 0), weights])[None]
    flat = xp.zeros_like(weights)[None]
    for axis, reach in enumerate(radius):
        if reach:
            window = [2 * reach + 1 if other == axis else 1 for other in range(len(radius))]
            falloff = Gaussian(spatial_sigma=reach / 3)
            sums = api.pool(sums, flat, window, padding="same", affinity=falloff, backend=backend)
    totals, weights = sums[0, :-1], sums[0, -1:]
    return xp.where(valid, planes, totals / xp.where(weights > 0, weights, 1))
