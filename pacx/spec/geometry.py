"""Sizes and the index map: which input position each tap of each output reads."""

from __future__ import annotations

from math import prod
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Shape = tuple[int, ...]


class Axis(NamedTuple):
    """One spatial axis. Tap `t` of output `q` reads `(q * stride + t * dilation - pad) / up`.

    The tap is absent where that is fractional or outside the input. An ordinary operator has
    `up = 1` and a transposed one `stride = 1`. `pad` may be negative.
    """

    input: int
    output: int
    window: int
    stride: int
    dilation: int
    pad: int
    up: int = 1

    @classmethod
    def ordinary(cls, size: int, window: int, stride: int, padding: int, dilation: int) -> Axis:
        output = (size + 2 * padding - dilation * (window - 1) - 1) // stride + 1
        return cls(size, output, window, stride, dilation, padding)

    @classmethod
    def transposed(
        cls, size: int, window: int, stride: int, padding: int, dilation: int, output_padding: int
    ) -> Axis:
        reach = dilation * (window - 1)
        output = (size - 1) * stride - 2 * padding + reach + 1 + output_padding
        return cls(size, output, window, 1, dilation, reach - padding, stride)

    @property
    def middle(self) -> int:
        return (self.window - 1) // 2


UNIT_AXIS = Axis(input=1, output=1, window=1, stride=1, dilation=1, pad=0)


class Geometry(NamedTuple):
    """The index map of an operator over one to three spatial axes."""

    axes: tuple[Axis, ...]
    transposed: bool = False

    @property
    def input(self) -> Shape:
        return tuple([axis.input for axis in self.axes])

    @property
    def output(self) -> Shape:
        return tuple([axis.output for axis in self.axes])

    @property
    def window(self) -> Shape:
        return tuple([axis.window for axis in self.axes])

    @property
    def taps(self) -> int:
        return prod(self.window)

    def offsets(self) -> NDArray[np.float64]:
        """`(t - middle) * dilation`, for each axis and each tap of the flattened window."""
        taps = np.indices(self.window, np.float64).reshape(len(self.axes), -1)
        return np.stack([(t - a.middle) * a.dilation for t, a in zip(taps, self.axes, strict=True)])

    def lifted(self) -> Geometry:
        """The same map over three axes, the added ones first and of size one."""
        return Geometry((UNIT_AXIS,) * (3 - len(self.axes)) + self.axes, self.transposed)

    def neighbours(self) -> Geometry:
        """The map from an output and a tap into the guide."""
        if not self.transposed:
            return self
        return Geometry(
            tuple(
                Axis(a.output, a.output, a.window, 1, a.dilation, a.middle * a.dilation)
                for a in self.axes
            )
        )

    def centres(self, smoothing: Shape) -> Geometry:
        """The map from an output and a tap of a smoothing filter of this size into the guide."""
        return Geometry(
            tuple(
                Axis(a.input, a.output, r, a.stride, 1, a.pad - a.middle * a.dilation + r // 2)
                for a, r in zip(self.neighbours().axes, smoothing, strict=True)
            )
        )
