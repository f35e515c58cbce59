# mypy: allow-untyped-decorators, no-warn-return-any
"""Numbers of the working dtype: constants, parameters, and sums."""

from __future__ import annotations

from typing import Any

import numpy as np

from pacx.kernels.numba_cuda.compiler import device

Flat = Any  # a device array of one axis in a kernel, and a `Memory` in a schedule
Block = Any  # an array in shared memory or in registers
Real = Any  # float32 or float64, like the arrays

# A float32 times a Python float is a float64 in Numba. These take the other operand's type.
ZERO, HALF, ONE, INFINITY = np.float32(0), np.float32(0.5), np.float32(1), np.float32(np.inf)


@device
def entry(parameter: Flat, c: int) -> Real:
    """Of a parameter that has one value for each channel, or one for all."""
    return parameter[np.uint64(min(c, parameter.size - 1))]


@device
def on_axes(parameter: Flat) -> tuple[Real, Real, Real]:
    """Of a parameter that has one value for each of the caller's axes, or one for all."""
    last = parameter.size - 1
    return parameter[max(last - 2, 0)], parameter[max(last - 1, 0)], parameter[last]


@device
def clear(registers: Block) -> None:
    for row in range(registers.shape[0]):
        for column in range(registers.shape[1]):
            registers[row, column] = ZERO


@device
def add_exactly(total: Real, lost: Real, term: Real) -> tuple[Real, Real]:
    """One step of Kahan's sum, whose error does not grow with the number of terms."""
    term += lost
    rounded = total + term
    return rounded, term - (rounded - total) if abs(rounded) < INFINITY else ZERO
