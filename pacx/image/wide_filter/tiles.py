"""A picture cut into tiles, which become the items of a batch."""

from __future__ import annotations

from math import prod
from typing import NamedTuple

from pacx.image.arrays import along, namespace, shape_of
from pacx.image.resampling import within
from pacx.spec.geometry import Shape
from pacx.spec.problem import Array

REACH = 2  # a tile's neighbours are all within that many tiles, but for the four corners


def neighbour_count(reach: Shape) -> int:
    return prod([2 * each + 1 for each in reach]) - 4 * all(reach)


class Tiles(NamedTuple):
    """Some of the picture's tiles. Their arrays are `(items * tiles, channels, anything)`."""

    batch: int
    sides: Shape
    spans: list[slice]  # which tiles, on each axis
    reach: Shape  # REACH, or 0 on an axis that is left alone

    @property
    def counts(self) -> list[int]:
        return [span.stop - span.start for span in self.spans]

    def split(self, planes: Array) -> Array:
        xp, (rows, columns), channels = namespace(planes), self.counts, shape_of(planes)[1]
        split = (self.batch, channels, rows, self.sides[0], columns, self.sides[1])
        planes = xp.permute_dims(xp.reshape(planes, split), (0, 2, 4, 1, 3, 5))
        return xp.reshape(planes, (self.batch * rows * columns, channels, prod(self.sides)))

    def joined(self, tiles: Array) -> Array:
        """The inverse of `split`."""
        xp, (rows, columns), channels = namespace(tiles), self.counts, shape_of(tiles)[1]
        tiles = xp.reshape(tiles, (self.batch, rows, columns, channels, *self.sides))
        shape = (self.batch, channels, rows * self.sides[0], columns * self.sides[1])
        return xp.reshape(xp.permute_dims(tiles, (0, 3, 1, 4, 2, 5)), shape)

    def only(self, array: Array, spans: list[slice]) -> Array:
        rows, columns = map(within, spans, self.spans)
        return _flattened(self._unflattened(array)[:, rows, columns, ...])

    def around(self, array: Array, spans: list[slice], outside: float = 0.0) -> Array:
        """For each of these tiles, what its neighbours hold, side by side on the last axis."""
        xp, length, array = namespace(array), shape_of(array)[2], self._unflattened(array)
        blank = xp.full_like(array[:, :1, :1, :1, :1], outside)
        for axis in (2, 1):
            span, reach = within(spans[axis - 1], self.spans[axis - 1]), self.reach[axis - 1]
            shape = (*shape_of(array)[:axis], REACH, *shape_of(array)[axis + 1 :])
            margin = xp.broadcast_to(blank, shape)
            array = xp.concat([margin, array, margin], axis=axis)
            shifts = range(REACH - reach, REACH + reach + 1)
            parts = [along(array, axis, slice(span.start + s, span.stop + s)) for s in shifts]
            if axis == 1 and all(self.reach):
                parts[0], parts[-1] = parts[0][..., length:-length], parts[-1][..., length:-length]
            array = xp.concat(parts, axis=4)
        return _flattened(array)

    def _unflattened(self, array: Array) -> Array:
        return namespace(array).reshape(array, (self.batch, *self.counts, *shape_of(array)[1:]))


def _flattened(array: Array) -> Array:
    return namespace(array).reshape(array, (prod(shape_of(array)[:3]), *shape_of(array)[3:]))
