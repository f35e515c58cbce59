"""Plain changes of size, one axis at a time, for `(N, C, *space)`.

Places are computed in integers, from the sizes of the whole picture, so that a window of it gets
the same weights as the whole.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from math import inf
from typing import NamedTuple

from pacx.image.arrays import (
    along,
    cast,
    clamp,
    dtype_of,
    mean_over,
    namespace,
    positions,
    shape_of,
    table_for,
    take,
)
from pacx.image.fusion import fused
from pacx.spec.problem import Array


class Extent(NamedTuple):
    """One axis at one size: how many pixels the whole picture has, and which are in hand."""

    size: int
    span: slice

    def at(self, size: int) -> Extent:
        """The pixels that cover the same part of the view, on an axis of that size."""
        start, stop = self.span.start * size // self.size, -(-self.span.stop * size // self.size)
        return Extent(size, slice(start, stop))


Level = Sequence[Extent]  # of a pyramid: all the axes at one size


def within(span: slice, window: slice) -> slice:
    """The span, counted from the start of a window that holds it."""
    return slice(span.start - window.start, span.stop - window.start)


def select(planes: Array, indices: Sequence[Array | slice]) -> Array:
    """The pixels at these indices on each axis. Beyond an end, that is the pixel at the end."""
    if planes is None:
        return None
    planes = planes[(..., *[i if isinstance(i, slice) else slice(None) for i in indices])]
    order = [(axis, i) for axis, i in enumerate(indices, 2) if not isinstance(i, slice)]
    return _gathered(planes, order) if order else planes


@fused
def _gathered(planes: Array, order: list[tuple[int, Array]]) -> Array:
    # Gathering along the last axis is the slowest, so it is done where the array is smallest.
    grows = any(shape_of(index)[0] > shape_of(planes)[axis] for axis, index in order)
    for axis, index in reversed(order) if grows else order:
        inside = clamp(index, 0, shape_of(planes)[axis] - 1)
        planes = take(planes, table_for(planes, inside), axis)
    return planes


class _Taps(NamedTuple):
    """One axis of a change of size: the weighted sum of a few pixels."""

    axis: int
    taps: int
    pixels: Array  # (taps * size,), or None for the plain mean of pixels that lie side by side
    weights: Array  # (taps, size), or None with that

    def __call__(self, planes: Array) -> Array:
        xp, shape, axis = namespace(planes), shape_of(planes), self.axis
        if self.pixels is None:
            blocks = (*shape[:axis], shape[axis] // self.taps, self.taps, *shape[axis + 1 :])
            return along(mean_over(xp.reshape(planes, blocks), axis + 1), axis + 1, 0)
        by_tap = (*shape[:axis], *shape_of(self.weights), *shape[axis + 1 :])
        weights = self.weights[(..., *[None] * (len(shape) - 1 - axis))]
        return xp.sum(xp.reshape(take(planes, self.pixels, axis), by_tap) * weights, axis=axis)


class Resampling(NamedTuple):
    """A change of size. Its tables are made once, for arrays of `like`'s kind, device and dtype."""

    axes: list[_Taps]

    @fused
    def __call__(self, planes: Array) -> Array:
        for taps in self.axes:
            planes = taps(planes)
        return planes


@fused
def nearest(source: Level, target: Level, like: Array) -> list[Array | slice]:
    """For `select`: each pixel of `target` gets the one of `source` that holds its centre."""
    return [
        slice(None) if old == new else _centres(old, new, 0, like) // (2 * new.size)
        for old, new in zip(source, target, strict=True)
    ]


@fused
def linear(source: Level, target: Level, like: Array) -> Resampling:
    """Interpolates between the centres of `source`'s pixels."""
    return _interpolation(source, target, like, 1, lambda distance: 1 - distance)


@fused
def cubic(source: Level, target: Level, like: Array) -> Resampling:
    """As `linear`, by Catmull-Rom splines."""
    return _interpolation(source, target, like, 2, _catmull_rom)


@fused
def means(source: Level, target: Level, like: Array) -> Resampling:
    """Each pixel of `target` gets the mean of `source` over the part of the view that it covers."""
    axes = []
    for axis, old, new in _changes(source, target):
        if old.size % new.size == 0 and new.at(old.size) == old:
            axes.append(_Taps(axis, old.size // new.size, None, None))
            continue
        # In units of 1 / (old.size * new.size) of the view, an old pixel is new.size long.
        start = positions(new.span, like)[None, :] * old.size
        taps = old.size // new.size + 2 * (old.size % new.size != 0)
        index = start // new.size + positions(slice(0, taps), like)[:, None]
        left = index * new.size - start
        overlap = clamp(left + new.size, 0, old.size) - clamp(left, 0, old.size)
        weights = cast(overlap, dtype_of(like)) / old.size
        axes.append(_taps(axis, old, index - old.span.start, weights, like))
    return Resampling(axes)


def padded(planes: Array, widths: Sequence[int]) -> Array:
    """With the edge repeated that often on each side of each axis."""
    sizes = zip(shape_of(planes)[2:], widths, strict=True)
    return select(
        planes, [positions(slice(-w, size + w), planes) if w else slice(None) for size, w in sizes]
    )


def extremes(planes: Array, valid: Array, radius: Sequence[int]) -> Array:
    """The least and greatest valid value in the box around each pixel, or 0 with none.

    They come as one array, so that each later step is one operation. `bounds` parts them.
    """
    xp = namespace(planes)
    both = _with_negatives(planes, valid, radius)
    # Runs of any length come from doubling.
    for axis, reach in enumerate(radius, 2):
        run = 1
        while run <= 2 * reach:
            shift = min(run, 2 * reach + 1 - run)
            early, late = along(both, axis, slice(-shift)), along(both, axis, slice(shift, None))
            both, run = xp.maximum(early, late), run + shift
    return both if valid is None else xp.where(both > -inf, both, 0)


@fused
def _with_negatives(planes: Array, valid: Array, radius: Sequence[int]) -> Array:
    """Padded, and after their negatives: the least value is the greatest of those."""
    xp = namespace(planes)
    both = xp.concat([-planes, planes], axis=1)
    return padded(both if valid is None else xp.where(valid, both, -inf), radius)


def bounds(both: Array) -> tuple[Array, Array]:
    """The least and the greatest, from `extremes`."""
    channels = shape_of(both)[1] // 2
    return -both[:, :channels, ...], both[:, channels:, ...]


def _interpolation(
    source: Level, target: Level, like: Array, reach: int, kernel: Callable[[Array], Array]
) -> Resampling:
    axes = []
    # Gathering along the last axis is the slowest, so it is done while the array is small.
    for axis, old, new in reversed(_changes(source, target)):
        place, unit = _centres(old, new, new.size, like)[None, :], 2 * new.size
        index = place // unit + positions(slice(1 - reach, 1 + reach), like)[:, None]
        distance = cast(abs(index * unit - place), dtype_of(like)) / unit
        axes.append(_taps(axis, old, index, kernel(distance), like))
    return Resampling(axes)


def _catmull_rom(distance: Array) -> Array:
    near = 1 + distance**2 * (1.5 * distance - 2.5)
    far = 0.5 * (1 - distance) * (2 - distance) ** 2
    return namespace(distance).where(distance < 1, near, far)


def _centres(old: Extent, new: Extent, less: int, like: Array) -> Array:
    """Those of the new pixels from the start of the old span, in 1 / (2 new.size) old pixels."""
    first = (2 * new.span.start + 1) * old.size - 2 * new.size * old.span.start - less
    count = new.span.stop - new.span.start
    return positions(slice(first, first + 2 * old.size * count, 2 * old.size), like)


def _taps(axis: int, old: Extent, index: Array, weights: Array, like: Array) -> _Taps:
    """From tables of `(taps, pixels)`. Beyond an end of the old span, a tap reads that end."""
    inside = namespace(index).reshape(clamp(index, 0, old.span.stop - old.span.start - 1), (-1,))
    return _Taps(axis, shape_of(index)[0], table_for(like, inside), table_for(like, weights))


def _changes(source: Level, target: Level) -> list[tuple[int, Extent, Extent]]:
    pairs = enumerate(zip(source, target, strict=True), 2)
    return [(axis, old, new) for axis, (old, new) in pairs if old != new]
