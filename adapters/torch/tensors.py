"""Torch tensors as memory: how to view and allocate them, and where to launch."""

from __future__ import annotations

from functools import cache, partial
from typing import Any

import torch
from numpy.typing import NDArray

from pacx.adapters import dlpack
from pacx.adapters.base import EagerAdapter, Layout
from pacx.adapters.prepare import Description
from pacx.kernels.contract import CPU, Buffer, Context, Device
from pacx.spec.geometry import Shape
from pacx.spec.problem import FLOAT_DTYPES, Array

_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}
_HAS_OPENMP = torch.backends.openmp.is_available()  # type: ignore[no-untyped-call]
_FLOAT_NAMES = {getattr(torch, name): name for name in FLOAT_DTYPES}


def dtype_name(dtype: torch.dtype) -> str:
    return _FLOAT_NAMES.get(dtype) or str(dtype).removeprefix("torch.")


def check_dense(name: str, tensor: torch.Tensor) -> None:
    if tensor.layout != torch.strided or tensor.is_nested:
        raise TypeError(f"{name} is a sparse or nested tensor, expected a dense one")


def memory_format(layout: Layout, rank: int) -> torch.memory_format:
    return _CHANNELS_LAST[rank] if layout == "channels_last" else torch.contiguous_format


@cache
def _torch_device(device: Device) -> torch.device:
    return torch.device(str(device))


def _allows_tf32() -> bool:
    # From PyTorch 2.9, reading allow_tf32 raises once the newer setting has been used.
    convolutions = getattr(torch.backends.cudnn, "conv", None)
    if convolutions is None:
        return bool(torch.backends.cudnn.allow_tf32)
    return bool(convolutions.fp32_precision == "tf32")


class Tensors(EagerAdapter):
    kind = "a torch tensor"

    def describe(self, name: str, array: Array) -> Description:
        check_dense(name, array)
        if array.is_cpu:
            device = CPU
        elif array.is_cuda:
            device = Device("cuda", array.device.index)
        else:
            raise ValueError(f"{name} is on {array.device}, expected a cpu or cuda tensor")
        return tuple(array.shape), dtype_name(array.dtype), device

    def layout(self, array: Array) -> Layout:
        # By strides, as PyTorch's convolutions judge it: a slice or a single channel counts too.
        if array.ndim not in _CHANNELS_LAST or array.stride(1) != 1:
            return "contiguous"
        return "channels_last" if any(size > 1 for size in array.shape[2:]) else "contiguous"

    def convert(self, array: Array, dtype: str, layout: Layout) -> Array:
        if array.is_neg():  # DLPack would export it with the wrong sign
            array = array.resolve_neg()
        if array.dtype is not getattr(torch, dtype):
            array = array.to(getattr(torch, dtype))
        if layout == "any" or (layout == "contiguous" and array.is_contiguous()):
            return array
        return array.contiguous(memory_format=memory_format(layout, array.ndim))

    def empty(self, shape: Shape, dtype: str, device: Device, layout: Layout) -> Array:
        return torch.empty(
            shape,
            dtype=getattr(torch, dtype),
            device=_torch_device(device),
            memory_format=memory_format(layout, len(shape)),
        )

    def full(self, shape: Shape, value: int, dtype: str, device: Device) -> Array:
        return torch.full(shape, value, dtype=getattr(torch, dtype), device=_torch_device(device))

    def view(self, array: Array) -> Buffer:
        # Unlike Tensor.__dlpack__, this orders no streams and takes a tensor on any device.
        return dlpack.view(torch.utils.dlpack.to_dlpack(array))  # type: ignore[attr-defined]

    def context(self, device: Device) -> Context:
        allocate = partial(self.scratch, device)
        if device.kind == "cpu":
            return Context(device, allocate, torch.get_num_threads(), _HAS_OPENMP)
        stream = torch.cuda.current_stream(device.ordinal).cuda_stream
        return Context(device, allocate, stream=stream, allow_tf32=_allows_tf32())

    def to_numpy(self, array: Array) -> NDArray[Any]:
        exportable = array.float() if array.dtype is torch.bfloat16 else array
        values: NDArray[Any] = exportable.numpy(force=True)
        return values

    def from_numpy(self, values: NDArray[Any], dtype: str, device: Device) -> Array:
        native = values.astype(values.dtype.newbyteorder("="))
        return torch.from_numpy(native).to(_torch_device(device), getattr(torch, dtype))


TENSORS = Tensors()
