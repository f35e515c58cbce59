"""How far apart a guide's values lie: the scale of the default `sigma_color`."""

from __future__ import annotations

from math import inf, prod

import numpy as np

from pacx.image.holes import valid_pixels
from pacx.image.toolkit import Toolkit, dtype_of, toolkit_of
from pacx.spec.problem import Array

_MOST_SAMPLES = 2**15
_TRIM_ONE_IN = 50


def sample(planes: Array) -> Array:
    """A regular grid of pixels. It depends on the shape alone, so chunks do not change it."""
    space, step = planes.shape[1:], 1
    while prod(-(-size // step) for size in space) > _MOST_SAMPLES:
        step += 2  # odd, so that both fields of a mosaic or an interlaced frame are seen
    return planes[(slice(None), *(slice(min(step, size) // 2, None, step) for size in space))]


def spread(planes: Array, mask: Array) -> Array:
    """The diagonal of the box that holds the valid values of `(G, *space)`, outliers aside.

    Each channel loses 2% at each end, counted among the values that differ from its median, so a
    small object on a blank background keeps its contrast. A constant guide has a spread of 1.
    Nothing here reads a value on the host.
    """
    kit = toolkit_of("guide", planes)
    xp, dtype = kit.xp, "float64" if dtype_of(planes) == "float64" else "float32"
    values = kit.cast(planes, dtype).reshape(planes.shape[0], -1)
    valid = valid_pixels(kit, values, None if mask is None else mask.reshape(1, -1))
    count = values.shape[1] if valid is None else valid.sum()
    ranked = kit.sort_rows(values if valid is None else xp.where(valid, values, inf))
    ranks = kit.constant(np.arange(values.shape[1]), values)
    ranked = xp.where(ranks < count, ranked, 0)

    def at(rank: Array) -> Array:
        return xp.where(ranks == rank, ranked, 0).sum(axis=1, keepdims=True)

    varied = ((ranked != at(count // 2)) & (ranks < count)).sum(axis=1, keepdims=True)
    trim = (varied + _TRIM_ONE_IN - 1) // _TRIM_ONE_IN
    trimmed = xp.clip(at(count - 1 - trim) - at(trim), 0, None)
    sides = xp.where((trimmed > 0).any(), trimmed, at(count - 1) - at(0))
    return _length(kit, xp.where((sides > 0).any(), sides, 1))


def _length(kit: Toolkit, sides: Array) -> Array:
    longest = sides.max()  # divided out first, or a guide in small or large units would overflow
    return longest * kit.xp.sqrt(((sides / longest) ** 2).sum())
