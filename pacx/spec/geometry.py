"""Sizes and the index map: which input position each tap of each output reads."""

from __future__ import annotations

from math import prod
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

Shape = tuple[int, ...]
Border = Literal["absent", "zeros", "edge", "reflect", "shift"]
BORDERS = ("absent", "zeros", "edge", "reflect", "shift")
Integers = Any  # an int64 array of any framework: only operators and `clip` are applied to it


class Axis(NamedTuple):
    """One spatial axis. Tap `t` of output `q` reads `(q * stride + t * dilation - pad) / up`.

    The tap is absent where that is fractional or outside the input. An ordinary operator has
    `up = 1` and a transposed one `stride = 1`. `pad` may be negative. `Geometry.locate` has the
    whole map, with cells and borders.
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
    """The index map of an operator over one to three spatial axes.

    With `cells`, which `size=` asks for, the input cell that holds an output's center takes the
    place of `q * stride`. Then `stride` and `up` are 1, and `pad` is `middle * dilation`.
    """

    axes: tuple[Axis, ...]
    transposed: bool = False
    cells: bool = False
    border: Border = "absent"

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

    def locate(self, axis: Axis, t: Integers, q: Integers) -> tuple[Integers, Any]:
        """`i(q, t)` on one axis, and whether that is a position in the input.

        Where it is not, the tap is absent or, with the border "zeros", present and zero.
        """
        i, last = self._first_tap(axis, q) + t * axis.dilation, axis.input - 1
        if self.border == "edge":
            i = i.clip(0, last)
        elif self.border == "reflect":
            period = (0 * i + 2 * last).clip(1, None)
            i = last - abs(abs(i) % period - last)
        inside = (i >= 0) & (i <= last * axis.up)
        return (i // axis.up, inside & (i % axis.up == 0)) if axis.up > 1 else (i, inside)

    def offset(self, axis: Axis, t: Integers, q: Integers) -> tuple[Integers, int]:
        """A tap's spatial offset on one axis, as a numerator and a denominator."""
        i = self._first_tap(axis, q) + t * axis.dilation
        if self.cells:
            return (2 * i + 1) * axis.output - (2 * q + 1) * axis.input, 2 * axis.output
        return i - (q * axis.stride + axis.middle * axis.dilation - axis.pad), 1

    def _first_tap(self, axis: Axis, q: Integers) -> Integers:
        origin = (2 * q + 1) * axis.input // (2 * axis.output) if self.cells else q * axis.stride
        first, step = origin - axis.pad, axis.dilation
        if self.border != "shift":
            return first
        before = (-first).clip(0, None)
        beyond = (first + (axis.window - 1) * step - (axis.input - 1)).clip(0, None)
        return first + ((before + step - 1) // step - (beyond + step - 1) // step) * step

    def offsets(self) -> NDArray[np.float64]:
        """`(t - middle) * dilation`, for each axis and each tap of the flattened window.

        These are the spatial offsets of every output, but with cells or the border "shift".
        """
        taps = np.indices(self.window, np.float64).reshape(len(self.axes), -1)
        return np.stack([(t - a.middle) * a.dilation for t, a in zip(taps, self.axes, strict=True)])

    def lifted(self) -> Geometry:
        """The same map over three axes, the added ones first and of size one."""
        return self._replace(axes=(UNIT_AXIS,) * (3 - len(self.axes)) + self.axes)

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

    def centers(self, smoothing: Shape) -> Geometry:
        """The map from an output and a tap of a smoothing filter of this size into the guide."""
        return Geometry(
            tuple(
                Axis(a.input, a.output, r, a.stride, 1, a.pad - a.middle * a.dilation + r // 2)
                for a, r in zip(self.neighbours().axes, smoothing, strict=True)
            ),
            cells=self.cells,
        )
