"""An array's memory under another shape, with no address yet."""

from __future__ import annotations

from math import prod
from typing import NamedTuple

from pacx.kernels.contract import Layout, contiguous_strides
from pacx.spec.geometry import Shape


class View(NamedTuple):
    array: int  # its place among the call's arrays, which the scratch arrays follow
    shape: Shape
    strides: Shape  # in elements
    dtype: str
    start: int = 0  # in elements

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def is_contiguous(self) -> bool:
        return Layout(self.shape, self.strides, self.dtype).is_contiguous

    def reshaped(self, *shape: int) -> View:
        """A contiguous view in another shape, where one size may be -1."""
        shape = tuple([self.size // -prod(shape) if size == -1 else size for size in shape])
        return self._replace(shape=shape, strides=contiguous_strides(shape))

    def section(self, start: int, size: int) -> View:
        """`view[start : start + size]` of a contiguous vector."""
        return self._replace(start=self.start + start, shape=(size,), strides=(1,))

    def broadcast(self, *shape: int) -> View:
        """Repeated along its axes of size one, and along new leading axes."""
        kept = [0 if n == 1 else step for n, step in zip(self.shape, self.strides, strict=True)]
        return self._replace(shape=shape, strides=(0,) * (len(shape) - len(kept)) + tuple(kept))

    def swapped(self, a: int, b: int) -> View:
        def swap(values: Shape) -> Shape:
            return tuple([values[{a: b, b: a}.get(axis, axis)] for axis in range(len(values))])

        return self._replace(shape=swap(self.shape), strides=swap(self.strides))

    def lifted(self, rank: int) -> View:
        """`(N, C, *space)` or `(N, H, *window, *output)`, with three axes for each `rank`."""

        def lift(values: Shape, filler: int) -> Shape:
            result = values[:2]
            for start in range(2, len(values), rank):
                result += (filler,) * (3 - rank) + values[start : start + rank]
            return result

        return self._replace(shape=lift(self.shape, 1), strides=lift(self.strides, 0))
