"""The few array operations that this package needs, spelt once for every framework."""

from __future__ import annotations

import sys
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pacx.spec.checks.values import type_name
from pacx.spec.problem import FLOAT_DTYPES, Array

_FRAMEWORKS = (
    ("numpy", "ndarray", "numpy"),
    ("cupy", "ndarray", "cupy"),
    ("jax", "Array", "jax.numpy"),
)


class Toolkit:
    """For NumPy and the frameworks that copy it. What all spell alike is reached through `xp`."""

    def __init__(self, xp: Any) -> None:
        self.xp = xp

    def cast(self, array: Array, dtype: str) -> Array:
        return array.astype(dtype, copy=False)

    def contiguous(self, array: Array) -> Array:
        return getattr(self.xp, "ascontiguousarray", self.xp.asarray)(array)

    def constant(self, values: NDArray[Any], like: Array) -> Array:
        return self.xp.asarray(values)

    def sort_rows(self, array: Array) -> Array:
        return self.xp.sort(array, axis=1)

    def widest_float(self) -> str:
        """float64, unless JAX has it switched off."""
        return str(self.xp.result_type(float).name)

    def surely_all(self, flags: Array) -> bool:
        """False where looking would wait on a device or break a trace. For shortcuts only."""
        return self.xp is np and bool(flags.all())

    def select(self, array: Array, indices: list[NDArray[Any]]) -> Array:
        """The pixels of `(C, *space)` at these indices on each spatial axis."""
        for axis, index in enumerate(indices, 1):
            if not np.array_equal(index, np.arange(array.shape[axis])):
                array = self._take(array, self.constant(index, array), axis)
        return array

    def _take(self, array: Array, index: Array, axis: int) -> Array:
        return self.xp.take(array, index, axis=axis)


class _TorchToolkit(Toolkit):
    def cast(self, array: Array, dtype: str) -> Array:
        return array.to(getattr(self.xp, dtype))

    def contiguous(self, array: Array) -> Array:
        return array.contiguous()

    def constant(self, values: NDArray[Any], like: Array) -> Array:
        return self.xp.as_tensor(values, device=like.device)

    def sort_rows(self, array: Array) -> Array:
        return array.sort(dim=1).values

    def widest_float(self) -> str:
        return "float64"

    def _take(self, array: Array, index: Array, axis: int) -> Array:
        return array.index_select(axis, index)


def toolkit_of(name: str, array: Array) -> Toolkit:
    for framework, array_class, namespace in _FRAMEWORKS:
        if _is_instance(array, framework, array_class):
            return Toolkit(sys.modules[namespace])
    if _is_instance(array, "torch", "Tensor"):
        return _TorchToolkit(sys.modules["torch"])
    raise TypeError(
        f"{name} must be an array of NumPy, CuPy, PyTorch, JAX or Dask, got {type_name(array)}"
    )


def on_device_of(array: Array) -> AbstractContextManager[Any]:
    """CuPy computes on its current device, which need not be the array's."""
    return array.device if _is_instance(array, "cupy", "ndarray") else nullcontext()


def is_lazy(array: Array) -> bool:
    return _is_instance(array, "dask.array", "Array")


def dtype_of(array: Array) -> str:
    return getattr(array.dtype, "name", None) or str(array.dtype).removeprefix("torch.")


def is_float(array: Array) -> bool:
    return dtype_of(array) in FLOAT_DTYPES


def _is_instance(array: Array, module: str, array_class: str) -> bool:
    return isinstance(array, getattr(sys.modules.get(module), array_class, ()))
