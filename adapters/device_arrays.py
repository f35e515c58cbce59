"""What CuPy's and Numba's arrays have in common: an address, byte strides and a NumPy dtype."""

from __future__ import annotations

from pacx.spec.geometry import Shape
from pacx.spec.problem import Array


def check_readable(name: str, array: Array, address: int) -> None:
    """Refuses what a kernel would misread, or fault on. The device cannot even copy these."""
    if not array.dtype.isnative:
        raise TypeError(f"{name} has dtype {array.dtype}, expected the machine's own byte order")
    size = array.dtype.itemsize
    steps = [step for step, n in zip(array.strides, array.shape, strict=True) if n > 1]
    if array.dtype.kind in "fiu" and any(offset % size for offset in (address, *steps)):
        raise ValueError(
            f"{name} starts at {address:#x} with strides {array.strides}, expected multiples of "
            f"its {size}-byte elements"
        )


def strides(array: Array) -> Shape:
    return tuple([step // array.dtype.itemsize for step in array.strides])
