"""Torch tensors, with autograd and autocast."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from pacx.adapters.prepare import Description
from pacx.adapters.torch import autograd
from pacx.adapters.torch.tensors import Tensors, dtype_name
from pacx.kernels.contract import Device
from pacx.spec.checks.values import type_name
from pacx.spec.problem import FLOAT_DTYPES, Array, Call

_AUTOCAST_DTYPES = (torch.float32, torch.float16, torch.bfloat16)


class TorchAdapter(Tensors):
    def describe(self, name: str, array: Array) -> Description:
        if array.is_meta:  # no backend has this device, so nothing can be launched on it
            return tuple(array.shape), dtype_name(array.dtype), Device(array.device.type)
        return super().describe(name, array)

    def forward(self, call: Call) -> tuple[Array, ...]:
        if call.options.operator == "conv":
            call = _autocast(call)
        if torch.compiler.is_dynamo_compiling():
            from pacx.adapters.torch import dynamo

            return dynamo.forward(call)
        return autograd.forward(call)

    def backward(self, call: Call, grad_y: Array, names: Sequence[str]) -> dict[str, Array]:
        if torch.compiler.is_dynamo_compiling():
            from pacx.adapters.torch import dynamo

            return dynamo.backward(call, grad_y, names)
        return autograd.backward(call, grad_y, names)


def are_tensors(arrays: Iterable[object]) -> bool:
    return all(isinstance(array, Tensor) for array in arrays)


def check_tensor(name: str, value: object) -> Tensor:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} is {type_name(value)}, expected a torch tensor")
    return value


def check_dtype(dtype: torch.dtype | None) -> torch.dtype | None:
    """The dtype that a module is to be built in."""
    if dtype is not None and dtype is not torch.float64 and dtype not in _AUTOCAST_DTYPES:
        raise TypeError(f"dtype is {dtype!r}, expected torch's {', '.join(FLOAT_DTYPES)} or None")
    return dtype


def _autocast(call: Call) -> Call:
    x = call.arrays["x"]
    device = "cuda" if x.is_cuda else "cpu"
    if not torch.is_autocast_enabled(device) or x.is_meta:
        return call
    dtype, arrays = torch.get_autocast_dtype(device), dict(call.arrays)
    for name in ("x", "weight"):
        if arrays[name].dtype in _AUTOCAST_DTYPES:
            arrays[name] = arrays[name].to(dtype)
    return Call(call.options, arrays, call.backend)


ADAPTER = TorchAdapter()
