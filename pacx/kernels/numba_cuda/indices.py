# mypy: allow-untyped-decorators, no-warn-return-any
"""Integer arithmetic on indices and positions. Every picture has three spatial axes here.

A launch's integers are all int32 if its arrays allow that, and else all int64. Numba widens the
result of any arithmetic to 64 bits. Where `narrow` takes it back, the machine code needs only 32.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from pacx.kernels.numba_cuda.compiler import device

Point = tuple[int, ...]  # layer, row and column
# The index of an axis that has one entry. Numba would compile a function again for a literal 0.
ONLY: Any = np.int64(0)


@device
def narrow(value: int, like: int) -> Any:
    return type(like)(value)


@device
def unsigned(value: Any) -> Any:
    """Numba then neither tests an index for counting from the end, nor corrects a quotient."""
    return np.uint32(value) if isinstance(value, np.int32) else np.uint64(value)


@device
def split(index: int, size: int) -> tuple[Any, Any]:
    """`divmod` of numbers that are not negative, in the width of `size`."""
    quotient = index = narrow(index, size)
    if size != 1:
        quotient = narrow(unsigned(index) // unsigned(size), size)
    return quotient, narrow(index - quotient * size, size)


@device
def split_point(index: int, space: Point) -> tuple[int, Point]:
    """Takes the last three axes, of sizes `space`, off an index in C order."""
    rest, column = split(index, space[2])
    planes, row = split(rest, space[1])
    items, layer = split(planes, space[0])
    return items, (layer, row, column)


@device
def plus(a: Point, b: Point) -> Point:
    """In the width of `a`, as is `times`."""
    return narrow(a[0] + b[0], a[0]), narrow(a[1] + b[1], a[0]), narrow(a[2] + b[2], a[0])


@device
def times(a: Point, b: Point) -> Point:
    return narrow(a[0] * b[0], a[0]), narrow(a[1] * b[1], a[0]), narrow(a[2] * b[2], a[0])
