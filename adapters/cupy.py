"""CuPy arrays: on their own device, on CuPy's current stream for it, from CuPy's allocator."""

from __future__ import annotations

import os
from functools import partial
from typing import Any

import cupy
import numpy as np
from numpy.typing import NDArray

from pacx.adapters import device_arrays
from pacx.adapters.base import EagerAdapter, Layout
from pacx.adapters.prepare import Description
from pacx.kernels.contract import Buffer, Context, Device
from pacx.spec.geometry import Shape
from pacx.spec.problem import Array


class CupyAdapter(EagerAdapter):
    kind = "a CuPy array"

    def describe(self, name: str, array: Array) -> Description:
        device_arrays.check_readable(name, array, array.data.ptr)
        return array.shape, array.dtype.name, Device("cuda", array.data.device_id)

    def convert(self, array: Array, dtype: str, layout: Layout) -> Array:
        if array.dtype == dtype and (layout == "any" or array.flags.c_contiguous):
            return array
        with cupy.cuda.Device(array.data.device_id):
            return array.astype(dtype, order="C")

    def empty(self, shape: Shape, dtype: str, device: Device, layout: Layout) -> Array:
        with cupy.cuda.Device(device.ordinal):
            return cupy.empty(shape, dtype)

    def full(self, shape: Shape, value: int, dtype: str, device: Device) -> Array:
        with cupy.cuda.Device(device.ordinal):
            return cupy.full(shape, value, dtype)

    def view(self, array: Array) -> Buffer:
        # The fields of a DLPack capsule, read directly: older CuPy exports a negative stride as a
        # huge positive one, and every export asks the driver about the pointer.
        return device_arrays.view(array, array.data.ptr)

    def context(self, device: Device) -> Context:
        stream = cupy.cuda.get_current_stream(device.ordinal).ptr
        allow_tf32 = os.environ.get("CUPY_TF32", "0") not in ("", "0")
        return Context(device, partial(self.scratch, device), stream=stream, allow_tf32=allow_tf32)

    def to_numpy(self, array: Array) -> NDArray[Any]:
        with cupy.cuda.Device(array.data.device_id):
            values = cupy.asnumpy(array)
        return np.asarray(values, np.float32 if array.dtype.name == "bfloat16" else None)

    def from_numpy(self, values: NDArray[Any], dtype: str, device: Device) -> Array:
        with cupy.cuda.Device(device.ordinal):
            return cupy.asarray(np.array(values, dtype))


ADAPTER = CupyAdapter()
