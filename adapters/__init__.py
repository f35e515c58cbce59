"""One adapter per framework. None imports a framework that the caller has not."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Mapping

from pacx.adapters.base import Adapter
from pacx.spec.checks.values import type_name
from pacx.spec.problem import Array

# A framework's module, its array class, and the module that holds its ADAPTER.
_FRAMEWORKS = (
    ("numpy", "ndarray", "pacx.adapters.numpy"),
    ("torch", "Tensor", "pacx.adapters.torch.adapter"),
    ("cupy", "ndarray", "pacx.adapters.cupy"),
    ("numba.cuda.cudadrv.devicearray", "DeviceNDArray", "pacx.adapters.numba"),
    ("jax", "Array", "pacx.adapters.jax"),
)
_by_type: dict[type, Adapter] = {}


def adapter_of(name: str, array: Array) -> Adapter:
    adapter = _by_type.get(type(array))
    if adapter is not None:
        return adapter
    for framework, array_class, module in _FRAMEWORKS:
        if isinstance(array, getattr(sys.modules.get(framework), array_class, ())):
            found: Adapter = importlib.import_module(module).ADAPTER
            _by_type[type(array)] = found
            return found
    raise TypeError(
        f"{name} must be an array of NumPy, CuPy, PyTorch, JAX or Numba, got {type_name(array)}"
    )


def common_adapter(arrays: Mapping[str, Array]) -> Adapter:
    """The adapter of all these arrays; mixed kinds are refused."""
    (first, lead), *others = arrays.items()
    adapter = adapter_of(first, lead)
    for name, array in others:
        other = adapter_of(name, array)
        if other is not adapter:
            raise TypeError(f"{name} is {other.kind}, expected {adapter.kind} like {first}")
    return adapter
