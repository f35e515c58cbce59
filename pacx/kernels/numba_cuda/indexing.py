# mypy: allow-untyped-decorators
"""Which outputs a thread owns, and which input each of their taps reads.

Every picture has three spatial axes here, so an input position `i`, an output position `q` and a
tap `t` are each a `Point`, and `x[n, c][i]` is one value. All indices have 64 bits.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from numba import cuda

from pacx.spec.geometry import Axis

Array = Any  # a `Buffer` in a plan, a device array inside a kernel
Real = Any  # float32 or float64, like the arrays
Point = tuple[int, int, int]
Axes = tuple[Axis, ...]

# A float32 times a Python float is a float64 in Numba. These take the other operand's type.
ZERO, HALF = np.float32(0), np.float32(0.5)


@cuda.jit(device=True)
def owned(count: int) -> range:
    """This thread's share of `count` items. Neighbouring threads get neighbouring items."""
    return range(cuda.grid(1), count, cuda.gridsize(1))


@cuda.jit(device=True)
def split_point(index: int, space: Point) -> tuple[int, Point]:
    """Takes the last three axes, of sizes `space`, off an index in C order."""
    index, column = divmod(index, space[2])
    index, row = divmod(index, space[1])
    index, layer = divmod(index, space[0])
    return index, (layer, row, column)


@cuda.jit(device=True)
def split_pixel(index: int, shape: tuple[int, int, int, int, int]) -> tuple[int, int, Point]:
    """The batch item, channel and position of an index into `(N, C, *space)`."""
    index, position = split_point(index, shape[2:])
    n, channel = divmod(index, shape[1])
    return n, channel, position


@cuda.jit(device=True)
def window(axes: Axes) -> Point:
    return axes[0].window, axes[1].window, axes[2].window


@cuda.jit(device=True)
def _whole(numerator: int, divisor: int, size: int) -> int:
    """The quotient if it is whole and in `range(size)`, else -1."""
    quotient, fraction = divmod(numerator, divisor)
    return quotient if fraction == 0 and 0 <= quotient < size else -1


@cuda.jit(device=True)
def _input_on(axis: Axis, q: int, t: int) -> Any:
    return _whole(q * axis.stride + t * axis.dilation - axis.pad, axis.up, axis.input)


@cuda.jit(device=True)
def _output_on(axis: Axis, i: int, t: int) -> Any:
    return _whole(i * axis.up - t * axis.dilation + axis.pad, axis.stride, axis.output)


@cuda.jit(device=True)
def input_of(axes: Axes, q: Point, t: Point) -> tuple[bool, Point]:
    """Whether tap `t` of output `q` is present, and the input `i(q, t)` that it reads."""
    i = (
        _input_on(axes[0], q[0], t[0]),
        _input_on(axes[1], q[1], t[1]),
        _input_on(axes[2], q[2], t[2]),
    )
    return i[0] >= 0 and i[1] >= 0 and i[2] >= 0, i


@cuda.jit(device=True)
def output_of(axes: Axes, i: Point, t: Point) -> tuple[bool, Point]:
    """The inverse: whether some output reads input `i` through tap `t`, and which."""
    q = (
        _output_on(axes[0], i[0], t[0]),
        _output_on(axes[1], i[1], t[1]),
        _output_on(axes[2], i[2], t[2]),
    )
    return q[0] >= 0 and q[1] >= 0 and q[2] >= 0, q
