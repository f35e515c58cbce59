"""NumPy arrays."""

from __future__ import annotations

from functools import cache, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pacx.adapters.base import EagerAdapter, Layout
from pacx.adapters.prepare import Description
from pacx.kernels.contract import CPU, Buffer, Context, Device
from pacx.settings import num_threads
from pacx.spec.geometry import Shape
from pacx.spec.problem import Array


@cache
def _dtype_name(dtype: np.dtype[Any]) -> str:
    return dtype.name


class NumpyAdapter(EagerAdapter):
    kind = "a NumPy array"

    def describe(self, name: str, array: Array) -> Description:
        if type(array) is not np.ndarray and isinstance(array, np.ma.MaskedArray):
            raise TypeError(
                f"{name} is a NumPy masked array, whose mask would be ignored; expected a plain "
                "array, with mask= for the missing pixels"
            )
        return array.shape, _dtype_name(array.dtype), CPU

    def convert(self, array: Array, dtype: str, layout: Layout) -> Array:
        if array.dtype != dtype or not array.flags.aligned:
            with np.errstate(over="ignore"):
                return np.array(array, dtype, order="C")
        return np.asarray(array, order=None if layout == "any" else "C")

    def empty(self, shape: Shape, dtype: str, device: Device, layout: Layout) -> Array:
        return np.empty(shape, dtype)

    def full(self, shape: Shape, value: int, dtype: str, device: Device) -> Array:
        return np.full(shape, value, dtype)

    def view(self, array: Array) -> Buffer:
        return Buffer.from_numpy(array)

    def context(self, device: Device) -> Context:
        return Context(device, partial(self.scratch, device), num_threads())

    def to_numpy(self, array: Array) -> NDArray[Any]:
        return np.asarray(array, np.float32 if array.dtype.name == "bfloat16" else None)

    def from_numpy(self, values: NDArray[Any], dtype: str, device: Device) -> Array:
        return np.asarray(values, dtype)


ADAPTER = NumpyAdapter()
