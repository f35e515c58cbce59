"""The index map `i(q, t)` as a table."""

from __future__ import annotations

from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pacx.spec.geometry import Geometry

Real = NDArray[Any]
Operands = dict[str, Real]


class Taps:
    def __init__(self, geometry: Geometry) -> None:
        self.geometry, rank = geometry, len(geometry.axes)
        self.t = np.indices(geometry.window, np.int64).reshape(rank, -1, 1)
        self.q = np.indices(geometry.output, np.int64).reshape(rank, 1, -1)
        index, self.inside = np.zeros((1, 1), np.int64), np.ones((1, 1), bool)
        for axis, t, q in zip(geometry.axes, self.t, self.q, strict=True):
            i, inside = geometry.locate(axis, t, q)
            index, self.inside = index * axis.input + i, self.inside & inside
        self.index = np.where(self.inside, index, 0)
        self.present = self.inside | (geometry.border == "zeros")

    def offsets(self) -> Real:
        """Each spatial axis's offsets, `tq`."""
        axes = zip(self.geometry.axes, self.t, self.q, strict=True)
        return np.stack([np.divide(*self.geometry.offset(axis, t, q)) for axis, t, q in axes])

    def gather(self, image: Real, outside: float = 0.0) -> Real:
        """`image[n, c, i(q, t)]` as `nctq`."""
        return np.where(self.inside, image.reshape(*image.shape[:2], -1)[:, :, self.index], outside)

    def scatter(self, taps: Real) -> Real:
        """The adjoint of `gather`."""
        image = np.zeros((*taps.shape[:2], prod(self.geometry.input)))
        positions: Any = (..., self.index[self.inside])
        np.add.at(image, positions, taps[:, :, self.inside])
        return image
