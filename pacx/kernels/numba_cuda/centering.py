# mypy: allow-untyped-decorators, no-warn-return-any
"""What `adapters/wide_guides.py` does with a framework's functions, for Numba's arrays.

Arrays are contiguous `(N, G, pixels)`. With `N = 1` in `nearest`, one offset serves the batch.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from pacx.kernels.numba_cuda.compiler import cuda, device
from pacx.kernels.numba_cuda.reals import INFINITY, Flat


@device
def _size(value: Any) -> Any:
    size = abs(np.float64(value))
    return size if size < INFINITY else INFINITY


@cuda.jit
def find_nearest(values: Flat, pixels: int, nearest: Flat, pairs: int) -> None:
    """One thread writes each pair of `nearest[n,g]`: the two different finite values of its share
    that are nearest to zero, in order. If there is only one, it is both."""
    index, planes = cuda.grid(1), nearest.size // (2 * pairs)
    plane, pair = divmod(index, pairs)
    if plane >= planes:
        return
    first = second = values[plane * pixels + pair]
    for start in range(plane * pixels, values.size, planes * pixels):
        for pixel in range(pair, pixels, pairs):
            value = values[start + pixel]
            if value == first or _size(value) == INFINITY:
                continue
            if _size(value) < _size(first):
                first, second = value, first if _size(first) < INFINITY else value
            elif second == first or _size(value) < _size(second):
                second = value
    nearest[2 * index], nearest[2 * index + 1] = first, second


@cuda.jit
def subtract_offset(
    picture: Flat, pixels: int, fine_steps: Any, nearest: Flat, result: Flat
) -> None:
    """`result = picture - nearest[n,g,1]`; one thread writes each. `fine_steps`, of the picture's
    dtype, splits an integer into two exact floats, and is zero for a float."""
    index = cuda.grid(1)
    if index < result.size:
        value, offset = picture[index], nearest[(2 * (index // pixels) + 1) % nearest.size]
        fine = value % fine_steps if fine_steps else fine_steps
        coarse = np.float64(value - fine) - (np.float64(offset) if _size(offset) < INFINITY else 0)
        result[index] = coarse + np.float64(fine)
