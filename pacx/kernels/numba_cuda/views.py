"""The same memory under another shape. Nothing here touches it."""

from __future__ import annotations

from math import prod

import numpy as np

from pacx.kernels.contract import Buffer
from pacx.spec.geometry import Shape


def reshaped(buffer: Buffer, *shape: int) -> Buffer:
    """A contiguous buffer in another shape, where one size may be -1."""
    shape = tuple([prod(buffer.shape) // -prod(shape) if size == -1 else size for size in shape])
    strides = tuple([prod(shape[axis + 1 :]) for axis in range(len(shape))])
    return buffer._replace(shape=shape, strides=strides)


def is_contiguous(buffer: Buffer) -> bool:
    packed = reshaped(buffer, *buffer.shape).strides
    return all(
        n == 1 or a == b for n, a, b in zip(buffer.shape, buffer.strides, packed, strict=True)
    )


def section(buffer: Buffer, start: int, size: int) -> Buffer:
    """`buffer[start : start + size]` of a contiguous vector."""
    address = buffer.address + start * np.dtype(buffer.dtype).itemsize
    return buffer._replace(address=address, shape=(size,), strides=(1,))


def broadcast(buffer: Buffer, *shape: int) -> Buffer:
    """The buffer repeated along its axes of size one, and along new leading axes."""
    kept = [0 if n == 1 else step for n, step in zip(buffer.shape, buffer.strides, strict=True)]
    return buffer._replace(shape=shape, strides=(0,) * (len(shape) - len(kept)) + tuple(kept))


def swapped(buffer: Buffer, a: int, b: int) -> Buffer:
    def swap(values: Shape) -> Shape:
        return tuple([values[{a: b, b: a}.get(axis, axis)] for axis in range(len(values))])

    return buffer._replace(shape=swap(buffer.shape), strides=swap(buffer.strides))


def lifted(buffer: Buffer, rank: int) -> Buffer:
    """`(N, C, *space)` or `(N, H, *window, *output)`, with three axes in place of each `rank`."""

    def lift(values: Shape, filler: int) -> Shape:
        result = values[:2]
        for start in range(2, len(values), rank):
            result += (filler,) * (3 - rank) + values[start : start + rank]
        return result

    return buffer._replace(shape=lift(buffer.shape, 1), strides=lift(buffer.strides, 0))
