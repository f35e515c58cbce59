"""Missing pixels: finding them, and giving them a value to be compared by."""

from __future__ import annotations

from typing import Any

from pacx import api
from pacx.affinity import Gaussian
from pacx.image.arrays import all_over, cast, dtype_of, is_float, namespace, peek_all, shape_of
from pacx.image.fusion import fused
from pacx.spec.geometry import Shape
from pacx.spec.problem import Array

# How far a separate guide's gaps are filled. Deeper inside a gap the guide is flat.
GUIDE_FILL_RADIUS = 2


@fused
def valid_pixels(planes: Array, mask: Array = None) -> Array:
    """`(N or 1, 1, *space)`: true where unmasked and finite in every channel. None: everywhere."""
    xp = namespace(planes)
    valid = None if mask is None else cast(mask, "bool")
    if is_float(planes) and not peek_all(finite := xp.isfinite(planes)):
        finite = all_over(finite, 1)
        valid = finite if valid is None else valid & finite
    return None if valid is None or peek_all(valid) else valid


def fill(planes: Array, valid: Array, radius: Shape, backend: str | None, blank: Any = 0) -> Array:
    """Sets each pixel that is not valid to a Gaussian mean of valid ones near it, or `blank`."""
    if valid is None:
        return planes
    sums, flat = _weighted(planes, valid)
    for axis, reach in enumerate(radius):
        if reach:
            window = [2 * reach + 1 if other == axis else 1 for other in range(len(radius))]
            falloff = Gaussian(spatial_sigma=reach / 3)
            sums = api.pool(sums, flat, window, padding="same", affinity=falloff, backend=backend)
    return _with_means(planes, valid, sums, blank)


@fused
def _weighted(planes: Array, valid: Array) -> tuple[Array, Array]:
    """The valid values with their weights as one more channel, and a flat guide."""
    xp, shape = namespace(planes), (shape_of(planes)[0], *shape_of(valid)[1:])
    weights = xp.broadcast_to(cast(valid, dtype_of(planes)), shape)
    return xp.concat([xp.where(valid, planes, 0), weights], axis=1), xp.zeros_like(weights)


@fused
def _with_means(planes: Array, valid: Array, sums: Array, blank: Any) -> Array:
    xp = namespace(planes)
    totals, weights = sums[:, :-1, ...], sums[:, -1:, ...]
    means = xp.where(weights > 0, totals / xp.where(weights > 0, weights, 1), blank)
    return xp.where(valid, planes, means)
