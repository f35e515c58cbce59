"""Numba's device arrays: on their own device and their own stream, from Numba's allocator.

Numba has no current stream. Each array names one instead, and a call runs on the first it finds.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import numpy as np
from cuda.bindings import driver
from numba import cuda
from numpy.typing import NDArray

from pacx.adapters import device_arrays
from pacx.adapters.base import EagerAdapter, Layout
from pacx.adapters.prepare import Description
from pacx.kernels.contract import Buffer, Context, Device
from pacx.kernels.numba_cuda import launch, plan, views
from pacx.spec.geometry import Shape
from pacx.spec.problem import Array, Call


def _address(array: Array) -> int:
    return int(array.__cuda_array_interface__["data"][0])


def _stream_handle(array: Array) -> int:
    return int(array.__cuda_array_interface__["stream"] or 0)


def _device(array: Array) -> Device:
    # The array's own context is only the one that was current when it was made or wrapped.
    attribute = driver.CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
    error, ordinal = driver.cuPointerGetAttribute(attribute, _address(array))
    return Device("cuda", array.gpu_data.context.device.id if error else ordinal)  # error: empty


class NumbaAdapter(EagerAdapter):
    kind = "a Numba device array"

    def __init__(self, stream: Any = 0, handle: int = 0) -> None:
        self._stream, self._handle = stream, handle

    def _on_stream_of(self, arrays: Iterable[Array], device: Device) -> NumbaAdapter:
        """An adapter for the arrays' first stream, which waits, on the device, for their others."""
        streams = {_stream_handle(array): array.stream for array in arrays}
        streams.pop(0, None)
        if not streams:
            return self
        (handle, stream), *others = streams.items()
        for _, other in others:
            with cuda.gpus[device.ordinal]:
                ready = cuda.event(timing=False)
                ready.record(other)
                ready.wait(stream)
        return NumbaAdapter(stream, handle)

    def forward(self, call: Call) -> tuple[Array, ...]:
        device = self.prepare(call).device
        return self._on_stream_of(call.arrays.values(), device).run_forward(call)

    def backward(self, call: Call, grad_y: Array, names: Sequence[str]) -> dict[str, Array]:
        prepared = self.prepare(call)
        self.check_grad_y(prepared, grad_y)
        adapter = self._on_stream_of((*call.arrays.values(), grad_y), prepared.device)
        return adapter.run_backward(call, grad_y, names)

    def describe(self, name: str, array: Array) -> Description:
        if array.dtype.name == "bfloat16":
            raise TypeError(
                f"{name} is a Numba device array of bfloat16, expected float16, float32 or "
                "float64; pass bfloat16 as a CuPy array or a torch tensor"
            )
        device_arrays.check_readable(name, array, _address(array))
        return array.shape, array.dtype.name, _device(array)

    def convert(self, array: Array, dtype: str, layout: Layout) -> Array:
        if array.dtype == dtype and (layout == "any" or views.is_contiguous(self.view(array))):
            return array
        device = _device(array)
        result = self.empty(array.shape, dtype, device, "contiguous")
        if result.size:
            self._run(plan.copy(self.view(array), self.view(result)), device)
        return result

    def empty(self, shape: Shape, dtype: str, device: Device, layout: Layout) -> Array:
        with cuda.gpus[device.ordinal]:
            return cuda.device_array(shape, np.dtype(dtype), stream=self._stream)

    def full(self, shape: Shape, value: int, dtype: str, device: Device) -> Array:
        result = self.empty(shape, dtype, device, "contiguous")
        if result.size:
            self._run(plan.fill(value, self.view(result)), device)
        return result

    def view(self, array: Array) -> Buffer:
        return device_arrays.view(array, _address(array))

    def context(self, device: Device) -> Context:
        return Context(device, partial(self.scratch, device), stream=self._handle)

    def to_numpy(self, array: Array) -> NDArray[Any]:
        device = _device(array)
        packed = self._on_stream_of([array], device).convert(array, array.dtype.name, "contiguous")
        with cuda.gpus[device.ordinal]:
            values: NDArray[Any] = packed.copy_to_host()
            cuda.synchronize()
        return values

    def from_numpy(self, values: NDArray[Any], dtype: str, device: Device) -> Array:
        with cuda.gpus[device.ordinal]:
            return cuda.to_device(np.array(values, dtype, order="C"))

    def _run(self, step: plan.Launch, device: Device) -> None:
        launch.run([step], device.ordinal, self._handle)


ADAPTER = NumbaAdapter()
